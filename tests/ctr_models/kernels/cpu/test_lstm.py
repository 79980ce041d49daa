import pytest
import torch
from torch import nn

from ctr_models.kernels.cpu.lstm import compute_lstm_states
from tests.ctr_models.random_inputs import assert_values_and_gradients_close


@pytest.mark.parametrize(
    ("text_count", "length", "hidden_size", "layer_count"), [(1, 1, 1, 1), (16, 12, 10, 4), (37, 5, 7, 2)]
)
@pytest.mark.parametrize("std", [1, 300])
def test_states_and_gradients_match_pytorch(text_count, length, hidden_size, layer_count, std):
    torch.manual_seed(0)
    lstm = nn.LSTM(6, hidden_size, layer_count, batch_first=True)
    words = std * torch.randn(text_count, length, 6)
    assert_values_and_gradients_close(
        lambda words: compute_lstm_states(lstm, words), lambda words: lstm(words)[0], words
    )
    actual, expected = (
        torch.autograd.grad(states.sin().sum(), list(lstm.parameters()))
        for states in (compute_lstm_states(lstm, words), lstm(words)[0])
    )
    torch.testing.assert_close(actual, expected, atol=1e-4 * std, rtol=1e-3)
