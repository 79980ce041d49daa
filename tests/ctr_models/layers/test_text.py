"""Each text encoder against a reference that loops over one unpadded text."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from ctr_models.inputs import Text
from ctr_models.layers.text import AttentiveBiLSTMEncoder, LSTMEncoder, NGramEncoder, TextEncoder
from ctr_models.network import Needs
from tests.ctr_models.random_inputs import assert_values_and_gradients_close, make_embedded_batch


def run_reference_lstm(lstm, words):
    for weight_ih, weight_hh, bias_ih, bias_hh in lstm.all_weights:
        state = cell = torch.zeros(lstm.hidden_size)
        states = []
        for word in words:
            gates = weight_ih @ word + bias_ih + weight_hh @ state + bias_hh
            input_gate, forget_gate, candidate, output_gate = gates.chunk(4)
            cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
            state = output_gate.sigmoid() * cell.tanh()
            states.append(state)
        words = torch.stack(states)
    return words


def encode_with_lstm(encoder, words):
    return run_reference_lstm(encoder.lstm, words)[-1]


def encode_with_bilstm(encoder, words):
    backward_states = run_reference_lstm(encoder.backward, words.flip(0)).flip(0)
    states = torch.cat([run_reference_lstm(encoder.onward, words), backward_states], 1)
    return encoder.output(encoder.score(states)[:, 0].softmax(0) @ states)


def encode_with_ngrams(encoder, words):
    weight, bias = encoder.convolution.weight, encoder.convolution.bias
    n = weight.shape[2]
    padded = functional.pad(words, (0, 0, n // 2, n))
    activations = [(weight * padded[t : t + n].T).sum((1, 2)) + bias for t in range(len(words))]
    return encoder.output(torch.stack(activations).relu().amax(0))


# (class, constructor arguments, reference). All have a word size of 5 and an output size of 3.
ENCODERS = [
    (LSTMEncoder, (5, 3, 2), encode_with_lstm),
    (AttentiveBiLSTMEncoder, (5, 3), encode_with_bilstm),
    (NGramEncoder, (5, 3, 5, 4), encode_with_ngrams),
    (NGramEncoder, (5, 3, 2, 4), encode_with_ngrams),
]


@pytest.mark.parametrize("padding", [0, 44])
@pytest.mark.parametrize(("encoder_class", "arguments", "reference"), ENCODERS)
def test_encoder_matches_reference_with_any_padding(encoder_class, arguments, reference, padding):
    torch.manual_seed(0)
    encoder = encoder_class(*arguments)
    text = make_embedded_batch(Needs(size=1, word_size=5), row_count=20, distinct_count=8).texts["title"]
    lengths = text.lengths.tolist()
    assert 0 in text.lengths[text.of_row]

    def encode_batch(words):
        word_mask = (torch.arange(words.shape[1]) < text.lengths[:, None])[:, :, None]
        return TextEncoder([encoder])(replace(text, words=functional.pad(words * word_mask, (0, 0, 0, padding))))

    def encode_row_by_row(words):
        texts = [words[index, : lengths[index]] for index in text.of_row]
        return torch.stack([reference(encoder, row) if len(row) else torch.zeros(3) for row in texts])

    assert_values_and_gradients_close(encode_batch, encode_row_by_row, text.words)


def test_batch_without_words_encodes_to_zeros():
    encoder = TextEncoder(encoder_class(*arguments) for encoder_class, arguments, _ in ENCODERS)
    encodings = encoder(Text(words=torch.zeros(1, 0, 5), lengths=torch.tensor([0]), of_row=torch.tensor([0, 0])))
    assert encodings.tolist() == [[0] * 12] * 2
