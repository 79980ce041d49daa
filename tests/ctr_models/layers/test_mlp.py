"""Inference that skips inactive units, against the layers applied in turn."""

import pytest
import torch
from torch import nn

from ctr_models.inputs import Embedded
from ctr_models.layers.mlp import Deep, DeepConfig


def assert_inference_matches_layers(deep, fields):
    empty = fields[:, 0, :0]
    with torch.no_grad():
        actual = deep.eval().on_fields(Embedded(fields, empty, empty, empty))
    torch.testing.assert_close(actual, deep(fields), equal_nan=True)


@pytest.mark.parametrize("hidden", [(5,), (37, 20, 9)])
@pytest.mark.parametrize("inactive_fraction", [0, 0.4, 1])
def test_inactive_units_do_not_change_the_logits(hidden, inactive_fraction):
    torch.manual_seed(0)
    deep = Deep(12, DeepConfig(hidden=hidden, dropout=0.5))
    for layer in list(deep[1])[::3]:
        layer.bias.data[torch.rand(layer.out_features) < inactive_fraction] = -100
    assert_inference_matches_layers(deep, torch.randn(600, 3, 4))


def test_nan_input_gives_a_nan_logit():
    fields = torch.ones(600, 3, 4)
    fields[7] = torch.nan
    assert_inference_matches_layers(Deep(12, DeepConfig(hidden=(8, 4))), fields)


def test_replaced_activation_is_applied():
    deep = Deep(12, DeepConfig(hidden=(8, 4)))
    deep[1][1] = nn.Tanh()
    assert_inference_matches_layers(deep, torch.ones(600, 3, 4))
