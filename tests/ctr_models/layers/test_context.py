from dataclasses import replace

import pytest
import torch

from ctr_models.layers.context import (
    MAX_ENTRY_WEIGHT,
    ContextAttention,
    ContextAttentionConfig,
    ContextMatching,
    ContextPooling,
)
from ctr_models.network import Needs
from tests.ctr_models.random_inputs import INPUT_SCHEMA, assert_values_and_gradients_close, make_embedded_batch

NEEDS = Needs(size=4, contexts=True)


@pytest.fixture(params=[2, 0], ids=["with numbers", "without numbers"])
def layout(request):
    return replace(INPUT_SCHEMA, context_numbers=request.param)


def build_attention(layout=INPUT_SCHEMA):
    torch.manual_seed(0)
    return ContextAttention(layout, ContextAttentionConfig(size=4))


def pool_row_by_row(inputs, compute_weight):
    """The reference. `compute_weight(context_index, target, entry, entry_count)` returns one entry's weight."""
    outputs = []
    for row, target in enumerate(inputs.fields):
        interests = []
        for context_index, context in enumerate(inputs.contexts.values()):
            entries = torch.cat([inputs.items[context.item], context.numbers], 1)[context.row == row]
            terms = (compute_weight(context_index, target, entry, len(entries)) * entry for entry in entries)
            interests.append(sum(terms, torch.zeros(entries.shape[1:])))
        outputs.append(torch.cat([target, *interests]))
    return torch.stack(outputs)


def assert_matches_reference(layer, compute_weight, layout):
    inputs = make_embedded_batch(NEEDS, layout)
    assert_values_and_gradients_close(
        lambda fields, items: layer(replace(inputs, fields=fields, items=items)),
        lambda fields, items: pool_row_by_row(replace(inputs, fields=fields, items=items), compute_weight),
        inputs.fields,
        inputs.items,
    )


def test_pooling_is_the_mean_of_the_entries(layout):
    def compute_weight(context_index, target, entry, entry_count):
        return 1 / entry_count

    assert_matches_reference(ContextPooling(layout), compute_weight, layout)


def test_attention_matches_reference(layout):
    layer = build_attention(layout)

    def compute_weight(context_index, target, entry, entry_count):
        mlp = layer.similarities[context_index]
        weight = mlp.output(mlp.hidden(torch.cat([target, entry]).flatten()).relu()).exp()
        return weight / (1 + weight / MAX_ENTRY_WEIGHT)

    assert_matches_reference(layer, compute_weight, layout)


def test_attention_weights_are_bounded():
    weights = torch.cat(build_attention().compute_entry_weights(make_embedded_batch(NEEDS, std=1e4)))
    assert weights.max().item() == pytest.approx(MAX_ENTRY_WEIGHT)


def test_attention_weights_start_near_one():
    weights = torch.cat(build_attention().compute_entry_weights(make_embedded_batch(NEEDS, std=0.01)))
    assert weights.tolist() == pytest.approx([1] * len(weights), abs=0.1)


def test_context_matching_appends_products_of_each_mean_item_with_the_target():
    inputs = make_embedded_batch(NEEDS)
    pooled, fields = ContextPooling(INPUT_SCHEMA)(inputs), ContextMatching(INPUT_SCHEMA)(inputs)
    torch.testing.assert_close(fields[:, : pooled.shape[1]], pooled)
    for row, products in enumerate(fields[:, pooled.shape[1] :]):
        for context, actual in zip(inputs.contexts.values(), products.split(3), strict=True):
            items = inputs.items[context.item[context.row == row]]
            torch.testing.assert_close(actual, 8 * items.sum(0) / max(len(items), 1) * inputs.fields[row, [1, 2, 4]])
