from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import cast

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from ctr_models.inputs import Embedded, Layout
from ctr_models.layers.mixture import ProbabilityMixture
from ctr_models.layers.mlp import Share, Widths
from ctr_models.layers.rbm import BinaryRBM, FuzzyLinear, SparseGaussianRBM
from ctr_models.network import Needs, Network, Objective
from schemas.base import StrictConfig


class FDNNConfig(StrictConfig):
    hidden: Widths = (170, 1700, 17)
    """The number of hidden units of each restricted Boltzmann machine (RBM)."""
    buckets: PositiveInt = 8192
    """The maximum number of buckets for the signed hashing of a field's ids."""
    pretrain: bool = True
    """Pretrain each RBM for one epoch by contrastive divergence (CD-1), before fine-tuning."""
    dropout: Share = 0.0
    """The dropout probability of hidden units during fine-tuning."""


class FDNN(Network):
    """Fuzzy deep neural network: a deep belief network in which each parameter has a left and a right bound.

    p = (sigmoid(w_L . h_L + b_L) + sigmoid(w_R . h_R + b_R)) / 2,  h_s = RBM_s(...GaussianRBM_s([ids; numbers]))
    """

    Config = FDNNConfig
    BOUND_COUNT = 2

    def __init__(self, config: FDNNConfig, layout: Layout) -> None:
        super().__init__(config, layout)
        self.first = SparseGaussianRBM(self.BOUND_COUNT, layout.numbers, config.hidden[0])
        self.rest = nn.ModuleList(BinaryRBM(self.BOUND_COUNT, *sizes) for sizes in pairwise(config.hidden))
        self.head = FuzzyLinear(self.BOUND_COUNT, config.hidden[-1], 1)
        self.mixture = ProbabilityMixture()
        self.dropout = nn.Dropout(config.dropout)
        self.pretrained_rbm_count = len(config.hidden) if config.pretrain else 0

    @classmethod
    def needs(cls, config: FDNNConfig) -> Needs:
        return Needs(size=cls.BOUND_COUNT * (config.hidden[0] + 1), numbers=True, signed_buckets=config.buckets)

    def forward(self, inputs: Embedded) -> Tensor:
        hidden = self.first(inputs)
        for rbm in self.rest:
            hidden = rbm(self.dropout(hidden))
        with torch.autocast(hidden.device.type, enabled=False):
            bound_logits = self.head(self.dropout(hidden).float())[:, :, 0].T  # [B, BOUND_COUNT]
            return self.mixture(bound_logits)

    def pretraining(self) -> Sequence[Objective]:
        return [partial(self._compute_pretraining_loss, index) for index in range(self.pretrained_rbm_count)]

    def _compute_pretraining_loss(self, rbm_index: int, inputs: Embedded, labels: Tensor) -> Tensor:
        """Return the CD-1 loss of one RBM, whose input is the hidden means of the frozen RBMs below it."""
        if rbm_index == 0:
            return self.first.compute_contrastive_divergence(inputs)
        *frozen_rbms, rbm = self.rest[:rbm_index]
        with torch.no_grad():
            visible = nn.Sequential(self.first, *frozen_rbms)(inputs)
        return cast(BinaryRBM, rbm).compute_contrastive_divergence(visible)


class DBNLR(FDNN):
    """A deep belief network followed by logistic regression: FDNN with scalar parameters instead of intervals.

    p = sigmoid(w . h + b),  h = RBM(...GaussianRBM([ids; numbers]))
    """

    BOUND_COUNT = 1
