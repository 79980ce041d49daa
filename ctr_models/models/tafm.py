from dataclasses import replace
from typing import Literal

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from ctr_models.inputs import Embedded, Layout
from ctr_models.layers.convolution import FieldAutoencoder
from ctr_models.layers.factorization import compute_fm_logit
from ctr_models.layers.mlp import MLP, DeepConfig, Logit, Widths
from ctr_models.layers.self_attention import SelfAttention
from ctr_models.layers.text import AttentiveBiLSTMEncoder, LSTMEncoder, NGramEncoder, TextEncoder
from ctr_models.network import Needs, Network
from schemas.errors import UserError


class TAFMConfig(DeepConfig):
    size: PositiveInt = 16
    """The embedding size."""
    hidden: Widths = (256, 128, 64)
    """The widths of the MLP's hidden layers."""
    without: tuple[Literal["autoencoder", "attention", "lstm", "bilstm", "cnn"], ...] = ()
    """The components to disable, for an ablation."""
    heads: PositiveInt = 8
    """The number of attention heads."""
    head_size: PositiveInt = 2
    """The size of a head's queries, keys and values."""
    reconstruction: NonNegativeFloat = 0.1
    """The weight of the autoencoder's mean squared error in the loss."""
    word_size: PositiveInt = 64
    """The size of a word embedding."""
    word_vectors: str | None = None
    """A word2vec text file that initializes the word embeddings."""
    text_size: PositiveInt = 10
    """The hidden size and output size of each text encoder."""
    lstm_layers: PositiveInt = 4
    """The number of layers of the unidirectional LSTM."""
    ngram: PositiveInt = 5
    """The kernel size of the text CNN, in words."""
    filters: PositiveInt = 21
    """The number of filters of the text CNN."""
    mean_words: bool = False
    """Also use each text's mean word embedding as a field, as other models do."""

    @property
    def encoder_names(self) -> list[str]:
        return [name for name in ("lstm", "bilstm", "cnn") if name not in self.without]


class TAFM(Network):
    """Text-attention factorization machine: DeepFM with self-attention, an autoencoder and three text encoders.

    logit = FM(e) + u . Attention(e) + v . Autoencoder(e) + w . [MLP([e; t]); t],  t = [LSTM; BiLSTM; CNN](words)

    e is the fields that are not text, unless `mean_words` is set. The loss includes the reconstruction error.
    """

    Config = TAFMConfig
    field_indices: Tensor

    def __init__(self, config: TAFMConfig, layout: Layout) -> None:
        super().__init__(config, layout)
        field_indices = [i for i, name in enumerate(layout.fields) if config.mean_words or name not in layout.texts]
        if not field_indices:
            raise UserError("tafm needs a feature that is not text. Add one, or set model.mean_words to true.")
        self.register_buffer("field_indices", torch.tensor(field_indices), persistent=False)
        self.text_names = layout.texts if config.encoder_names else ()
        self.encoders = nn.ModuleList(_build_text_encoder(config) for _ in self.text_names)
        field_width = len(field_indices) * config.size
        text_width = len(self.text_names) * len(config.encoder_names) * config.text_size
        self.mlp = MLP(field_width + text_width, config.hidden, config.dropout)
        self.deep_logit = Logit(config.hidden[-1] + text_width)
        self.attention = self.autoencoder = None
        if "attention" not in config.without:
            self.attention = nn.Sequential(
                SelfAttention(config.size, config.heads, config.head_size, residual=False, scaled=True),
                Logit(len(field_indices) * config.heads * config.head_size),
            )
        if "autoencoder" not in config.without:
            self.autoencoder, self.decoded_logit = FieldAutoencoder(config.size), Logit(field_width)
        self.reconstruction_weight = config.reconstruction

    @classmethod
    def needs(cls, config: TAFMConfig) -> Needs:
        # Word sequences are requested even with no text encoder, because `Layout.texts` identifies the text fields.
        return Needs(size=config.size, linear=True, word_size=config.word_size, word_vectors=config.word_vectors)

    def forward(self, inputs: Embedded) -> Tensor:
        return self._compute_outputs(inputs)[0]

    def loss(self, inputs: Embedded, labels: Tensor) -> Tensor:
        logit, fields, decoded = self._compute_outputs(inputs)
        reconstruction_error = 0.0 if decoded is None else (decoded - fields.detach()).square().mean((1, 2))
        cross_entropy = functional.binary_cross_entropy_with_logits(logit, labels, reduction="none")
        return cross_entropy + self.reconstruction_weight * reconstruction_error

    def _compute_outputs(self, inputs: Embedded) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the logits [B], and the autoencoder's input and output [B, F, D]. The output is None if disabled."""
        fields = inputs.fields.index_select(1, self.field_indices)
        linear = inputs.linear.index_select(1, self.field_indices)
        texts = [encoder(inputs.texts[name]) for name, encoder in zip(self.text_names, self.encoders, strict=True)]
        hidden = self.mlp(torch.cat([fields.flatten(1), *texts], 1))
        fm_logit = compute_fm_logit(replace(inputs, fields=fields, linear=linear))
        logit = fm_logit + self.deep_logit(torch.cat([hidden, *texts], 1))
        if self.attention is not None:
            logit = logit + self.attention(fields)
        if self.autoencoder is None:
            return logit, fields, None
        decoded = self.autoencoder(fields).float()
        return logit + self.decoded_logit(decoded), fields, decoded


def _build_text_encoder(config: TAFMConfig) -> TextEncoder:
    sizes = config.word_size, config.text_size
    encoders = {
        "lstm": LSTMEncoder(*sizes, config.lstm_layers),
        "bilstm": AttentiveBiLSTMEncoder(*sizes),
        "cnn": NGramEncoder(*sizes, config.ngram, config.filters),
    }
    return TextEncoder(encoders[name] for name in config.encoder_names)
