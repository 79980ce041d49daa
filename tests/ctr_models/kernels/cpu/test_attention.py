"""Edge cases of the CPU kernel. `layers/test_self_attention.py` compares it with the reference over many shapes."""

import pytest
import torch

from ctr_models.kernels.cpu.attention import compute_cpu_attention
from tests.ctr_models.kernels.attention_reference import compute_reference_attention, make_operands
from tests.ctr_models.random_inputs import assert_values_and_gradients_close

WEIGHT_SHAPE = (2, 4, 10, 20)


def test_large_scores_do_not_overflow():
    fields, weight = make_operands(4, 19, WEIGHT_SHAPE, std=6)
    assert ((fields @ weight[0, 0].T) @ (fields @ weight[0, 1].T).mT).max() > 200
    assert_values_and_gradients_close(compute_cpu_attention, compute_reference_attention, fields, weight)


@pytest.mark.parametrize("row_count", [2, 10])
def test_rows_are_divided_among_threads(row_count, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    operands = make_operands(row_count, 9, WEIGHT_SHAPE)
    assert_values_and_gradients_close(compute_cpu_attention, compute_reference_attention, *operands)


def test_mismatched_field_size_is_rejected():
    with pytest.raises(ValueError, match="size 20, not 19"):
        compute_cpu_attention(torch.zeros(1, 3, 19), torch.zeros(WEIGHT_SHAPE))
