"""TAFM's text encoders.

Each sequence encoder maps `words` [U, L, word_size] and `lengths` [U] to encodings [U, output_size], which do not
depend on the amount of padding.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ctr_models.inputs import Text
from ctr_models.kernels.cpu.lstm import compute_lstm_states
from ctr_models.kernels.dispatch import disable_cpu_autocast, should_use_cpu_kernels


class TextEncoder(nn.ModuleList):
    """Concatenates the outputs of several sequence encoders. `Text` -> [B, the sum of their output sizes].

    Each distinct text is encoded once. An empty text's encoding is zero.
    """

    def forward(self, text: Text) -> Tensor:
        words = text.words if text.words.shape[1] else functional.pad(text.words, (0, 0, 0, 1))
        with disable_cpu_autocast():
            encodings = torch.cat([encoder(words, text.lengths).float() for encoder in self], 1)
        return (encodings * (text.lengths > 0)[:, None]).index_select(0, text.of_row)


class LSTMEncoder(nn.Module):
    """The hidden state of a stacked LSTM at the last word."""

    def __init__(self, word_size: int, output_size: int, layer_count: int) -> None:
        super().__init__()
        self.lstm = _make_lstm(word_size, output_size, layer_count)

    def forward(self, words: Tensor, lengths: Tensor) -> Tensor:
        return _gather_positions(_run_lstm(self.lstm, words), lengths[:, None] - 1)[:, 0]


class AttentiveBiLSTMEncoder(nn.Module):
    """Attention pooling of a bidirectional LSTM's states h_t: W sum_t softmax_t(u . tanh(W_a h_t + b_a)) h_t + b."""

    def __init__(self, word_size: int, output_size: int) -> None:
        super().__init__()
        state_size = 2 * output_size
        self.onward = _make_lstm(word_size, output_size)  # The forward direction; `forward` is the method's name.
        self.backward = _make_lstm(word_size, output_size)
        self.score = nn.Sequential(nn.Linear(state_size, state_size), nn.Tanh(), nn.Linear(state_size, 1, bias=False))
        self.output = nn.Linear(state_size, output_size)

    def forward(self, words: Tensor, lengths: Tensor) -> Tensor:
        reversed_positions = lengths[:, None] - 1 - torch.arange(words.shape[1], device=words.device)
        reversed_states = _run_lstm(self.backward, _gather_positions(words, reversed_positions))
        states = torch.cat([_run_lstm(self.onward, words), _gather_positions(reversed_states, reversed_positions)], 2)
        scores = (
            self.score(states).float().masked_fill(~_make_word_mask(words, lengths), torch.finfo(torch.float32).min)
        )
        return self.output((scores.softmax(1) * states).sum(1))


class NGramEncoder(nn.Module):
    """A text CNN with max pooling over time: W max_t ReLU(convolution of the `ngram_size` words around t) + b."""

    def __init__(self, word_size: int, output_size: int, ngram_size: int, filter_count: int) -> None:
        super().__init__()
        self.convolution = nn.Conv1d(word_size, filter_count, ngram_size, padding=ngram_size // 2)
        self.output = nn.Linear(filter_count, output_size)

    def forward(self, words: Tensor, lengths: Tensor) -> Tensor:
        activations = self.convolution(words.mT).mT[:, : words.shape[1]].relu()
        return self.output((activations * _make_word_mask(words, lengths)).max(1).values)


def _make_word_mask(words: Tensor, lengths: Tensor) -> Tensor:
    """Return a mask [U, L, 1] that is false on padding."""
    return (torch.arange(words.shape[1], device=words.device) < lengths[:, None])[:, :, None]


def _gather_positions(sequences: Tensor, positions: Tensor) -> Tensor:
    """Return sequences[u, positions[u, t]] for each u and t. Negative positions are clamped to 0."""
    offsets = sequences.shape[1] * torch.arange(len(sequences), device=sequences.device)[:, None]
    flat_indices = (offsets + positions.clamp(min=0)).flatten()
    return sequences.flatten(0, 1).index_select(0, flat_indices).unflatten(0, positions.shape)


def _make_lstm(input_size: int, hidden_size: int, layer_count: int = 1) -> nn.LSTM:
    """Return an LSTM with positive gate biases. With PyTorch's initialization, small inputs vanish in a deep stack."""
    lstm = nn.LSTM(input_size, hidden_size, layer_count, batch_first=True)
    with torch.no_grad():
        for name, parameter in lstm.named_parameters():
            if name.startswith("weight_ih"):
                nn.init.kaiming_normal_(parameter, nonlinearity="linear")
            elif name.startswith("bias"):
                # The gates are input, forget, candidate and output. The effective bias is bias_ih + bias_hh.
                parameter.view(4, hidden_size)[:] = torch.tensor([0.5, 0.5, 0.0, 0.5])[:, None]
    return lstm


def _run_lstm(lstm: nn.LSTM, words: Tensor) -> Tensor:
    """Return the fp32 hidden states, [U, L, hidden size]. Padding is trailing, so it affects no word's state."""
    with torch.autocast(words.device.type, enabled=False):
        return compute_lstm_states(lstm, words.float()) if should_use_cpu_kernels(words) else lstm(words.float())[0]
