"""The definition of a neural model, and the embedding of a batch for its network."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import safetensors.torch
import torch
from torch import Tensor

from ctr_models.common import files
from ctr_models.data.batch import Batch
from ctr_models.embedding.lazy_pooling import LazyEmbedded
from ctr_models.embedding.pooling import pool_bags
from ctr_models.embedding.table import LookupResult, ShardedEmbeddingTable, TableShape
from ctr_models.encoding.encoder import FIELD_TABLE, WORD_TABLE, EncoderConfig
from ctr_models.inputs import Context, Embedded, Layout, Text
from ctr_models.kernels.dispatch import should_use_cpu_kernels
from ctr_models.models import MODELS, load_model_class
from ctr_models.network import Needs, Network
from schemas.training import ModelConfig


@dataclass(frozen=True)
class ModelDefinition:
    """A network class with its validated config. Building the network also needs a fitted encoder."""

    network_class: type[Network]
    config: Any
    needs: Needs
    supports_cuda_graphs: bool

    @classmethod
    def from_spec(cls, model: ModelConfig) -> Self:
        """Resolve a spec's `model` section. Raises UserError for an unknown model or an invalid setting."""
        network_class = load_model_class(model.name)
        config = network_class.Config.from_dict(model.hyperparameters, "model")
        return cls(network_class, config, network_class.needs(config), network_class.replayable or model.name in MODELS)

    def build_network(self, encoder_config: EncoderConfig, target_count: int = 0) -> Network:
        return self.network_class(self.config, replace(make_layout(encoder_config), targets=target_count))

    def get_table_shapes(self, encoder_config: EncoderConfig) -> dict[str, TableShape]:
        row_counts = encoder_config.table_rows
        shapes = {FIELD_TABLE: TableShape(row_counts[FIELD_TABLE], self.needs.size, self.needs.linear)}
        if encoder_config.sequences:
            shapes[WORD_TABLE] = TableShape(row_counts[WORD_TABLE], self.needs.word_size, has_linear_weight=False)
        return shapes


def make_layout(encoder_config: EncoderConfig) -> Layout:
    features = encoder_config.choice
    return Layout(
        fields=tuple(column.name for column in features.columns),
        numbers=len(encoder_config.plain_numbers),
        texts=tuple(encoder_config.sequences),
        contexts=tuple(features.contexts),
        item_fields=len(features.item_fields),
        item_field_indices=tuple(map(features.columns.index, features.item_fields)),
        context_numbers=len(features.context_numbers),
    )


class Embedder:
    """Converts a `Batch` to `Embedded` in two steps: fetch its distinct rows from `tables`, then pool them."""

    def __init__(self, encoder_config: EncoderConfig, tables: dict[str, ShardedEmbeddingTable]) -> None:
        self.tables, self._features = tables, encoder_config.choice

    def fetch_rows(self, batch: Batch) -> dict[str, LookupResult]:
        """Fetch the batch's rows of each table. Every worker must call this collective, even with an empty batch."""
        return {name: table.fetch_rows(batch.lookups[name]) for name, table in self.tables.items()}

    def embed_batch(self, batch: Batch, fetched_rows: dict[str, LookupResult], pool_eagerly: bool = False) -> Embedded:
        """Pool `fetched_rows`. On a CPU the result may be a `LazyEmbedded`; `torch.compile` needs `pool_eagerly`."""
        shape, vectors = self.tables[FIELD_TABLE].shape, fetched_rows[FIELD_TABLE].weights
        if shape.has_linear_weight:
            vectors, linear_weights = vectors.split([shape.embedding_dim, 1], 1)
            linear = self._pool_rows(batch, FIELD_TABLE, linear_weights)[0][:, :, 0]
        else:
            linear = vectors.new_empty(batch.row_count, 0)
        if pool_eagerly or batch.contexts or not should_use_cpu_kernels(vectors):
            return self._pool_batch(batch, fetched_rows, vectors, linear)
        # Copy once here, because each layer that reads the vectors would otherwise make a contiguous copy.
        vectors = vectors.contiguous()
        pool_batch = partial(self._pool_batch, batch, fetched_rows, vectors, linear)
        return LazyEmbedded.from_rows(vectors, linear, batch, pool_batch)

    @torch.no_grad()
    def compute_outputs(self, network: Network, batch: Batch, target_count: int) -> Tensor:
        """Return the click logits and the first heads' outputs, as fp32 [B, 1 + target_count]. This is a collective."""
        fetched_rows = self.fetch_rows(batch)
        if not batch.row_count:
            return batch.numbers.new_empty(0, 1 + target_count)
        inputs = self.embed_batch(batch, fetched_rows)
        return (network.forward_targets(inputs, target_count) if target_count else network(inputs)[:, None]).float()

    def _pool_rows(self, batch: Batch, table_name: str, weights: Tensor) -> list[Tensor]:
        return pool_bags(weights, batch.lookups[table_name], batch.get_bag_shapes(self._features)[table_name])

    def _pool_batch(
        self, batch: Batch, fetched_rows: dict[str, LookupResult], vectors: Tensor, linear: Tensor
    ) -> Embedded:
        fields, items, *context_numbers = self._pool_rows(batch, FIELD_TABLE, vectors)
        contexts = {
            name: Context(index.row_indices, index.item_indices, index.lengths, numbers)
            for (name, index), numbers in zip(batch.contexts.items(), context_numbers, strict=True)
        }
        text_words = self._pool_rows(batch, WORD_TABLE, fetched_rows[WORD_TABLE].weights) if batch.texts else []
        texts = {
            name: Text(words, index.lengths, index.text_indices)
            for (name, index), words in zip(batch.texts.items(), text_words, strict=True)
        }
        return Embedded(fields, linear, batch.numbers, items, contexts, texts)


def save_tensors(location: str, tensors: dict[str, Tensor]) -> None:
    # safetensors rejects tensors that share memory, so save copies.
    copies = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    files.write_bytes(location, safetensors.torch.save(copies))


def load_tensors(location: str) -> dict[str, Tensor]:
    return safetensors.torch.load(files.read_bytes(location))
