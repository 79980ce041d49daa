"""Collated and embedded batches, compared with a lookup of one value at a time."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from ctr_models.common.process_group import ProcessGroup
from ctr_models.data.batch import BatchCollator
from ctr_models.data.encoder_fitting import fit_encoder
from ctr_models.data.row_filter import RowFilter
from ctr_models.embedding.model import Embedder
from ctr_models.embedding.table import ShardedEmbeddingTable, TableShape
from ctr_models.encoding.encoder import FIELD_TABLE, WORD_TABLE
from ctr_models.encoding.numeric import StackedNumberEncoder
from ctr_models.network import Needs
from tests.tables import make_rows, make_spec, write_table

START, END = 20, 50
CPU = torch.device("cpu")


class ReferenceEmbedder:
    def __init__(self, encoder, weights_by_table):
        self.encoder, self.weights_by_table = encoder, weights_by_table

    def embed_id(self, name, value):
        vocabulary = self.encoder.vocabularies[name]
        row_index = vocabulary.values[vocabulary.keys.tolist().index(value)]
        return self.weights_by_table[WORD_TABLE if name == WORD_TABLE else FIELD_TABLE][row_index]

    def embed_number(self, name, value):
        bag, _ = StackedNumberEncoder([self.encoder.config.numbers[name]]).encode_numbers(np.array([[value]], float))
        return torch.from_numpy(bag.weights) @ self.weights_by_table[FIELD_TABLE][bag.indices]

    def embed_field(self, column, row):
        name, value = column.name, row[column.name]
        if column.kind == "number":
            return self.embed_number(name, value)
        if column.kind == "category":
            return self.embed_id(name, value)
        if not value:
            return self.weights_by_table[FIELD_TABLE][self.encoder.config.ids[name].missing]
        weights = row[f"{name}_weights"] if column.weighted else [1] * len(value)
        return sum(weight * self.embed_id(name, tag) for tag, weight in zip(value, weights, strict=True)) / sum(weights)

    def embed_fields(self, columns, rows):
        return torch.stack([torch.stack([self.embed_field(column, row) for column in columns]) for row in rows])


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    """The rows [START, END) of a table, the network's `inputs` for them, and a reference embedder."""
    rows, items = make_rows(300)
    manifest, spec = write_table(tmp_path_factory.mktemp("table"), rows, items), make_spec(encoding={"min_count": 1})
    encoder = fit_encoder(spec, manifest, RowFilter(), 300, Needs(size=3, contexts=True, word_size=3))
    tables = {}
    for name, row_count in encoder.config.table_rows.items():
        tables[name] = ShardedEmbeddingTable(name, TableShape(row_count, 3, False), None, ProcessGroup(), CPU)
        tables[name].data.copy_(torch.randn(row_count, 3, generator=torch.manual_seed(0)))
    embedder = Embedder(encoder.config, tables)
    (batch,) = BatchCollator(encoder, [items]).make_batches(rows, [(START, END)])
    return SimpleNamespace(
        rows=rows[START:END].to_pylist(),
        items_by_version={item["_version"]: item for item in items.to_pylist()},
        features=encoder.config.choice,
        inputs=embedder.embed_batch(batch, embedder.fetch_rows(batch)),
        reference=ReferenceEmbedder(encoder, {name: table.data for name, table in tables.items()}),
    )


def test_fields_match_the_reference(example):
    expected = example.reference.embed_fields(example.features.columns, example.rows)
    torch.testing.assert_close(example.inputs.fields, expected)


@pytest.mark.parametrize("name", ["page", "clicked"])
def test_context_items_share_embeddings_with_the_target_fields(example, name):
    rows, context, reference = example.rows, example.inputs.contexts[name], example.reference
    items = [example.items_by_version[version] for row in rows for version in row[f"_context_{name}"]]
    prices = [reference.embed_number("price", price) for row in rows for price in row[f"_context_{name}_price"]]
    assert context.row.tolist() == [index for index, row in enumerate(rows) for _ in row[f"_context_{name}"]]
    assert context.lengths.tolist() == [len(row[f"_context_{name}"]) for row in rows]
    expected = reference.embed_fields(example.features.item_fields, items)
    torch.testing.assert_close(example.inputs.items[context.item], expected)
    torch.testing.assert_close(context.numbers[:, 0], torch.stack(prices))


def test_texts_are_deduplicated_and_preserve_word_order(example):
    rows, text = example.rows, example.inputs.texts["title"]
    assert len(text.words) == len({tuple(row["title"]) for row in rows}) < len(rows)
    for row, index in zip(rows, text.of_row, strict=True):
        expected = [example.reference.embed_id(WORD_TABLE, word) for word in row["title"]]
        assert text.lengths[index] == len(expected)
        torch.testing.assert_close(text.words[index], torch.stack((expected + [torch.zeros(3)] * 4)[:4]))
