import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from ctr_models.inputs import Embedded, Layout
from ctr_models.layers.mixture import ProbabilityMixture
from ctr_models.network import Needs, Network
from schemas.base import StrictConfig


class MLRConfig(StrictConfig):
    regions: PositiveInt = 12
    """The number of logistic regressions in the mixture."""


class MLR(Network):
    """A piecewise-linear mixture of logistic regressions.

    p = sum_k softmax_k(u_k . x) sigmoid(w_k . x)

    x is the one-hot input. An id's embedding holds its weights u_k and w_k for every region k.
    """

    Config = MLRConfig

    def __init__(self, config: MLRConfig, layout: Layout) -> None:
        super().__init__(config, layout)
        self.bias = nn.Parameter(torch.zeros(2 * config.regions))
        self.mixture = ProbabilityMixture()

    @classmethod
    def needs(cls, config: MLRConfig) -> Needs:
        return Needs(size=2 * config.regions)

    def forward(self, inputs: Embedded) -> Tensor:
        gates, logits = (self.bias + inputs.fields.sum(1)).chunk(2, 1)
        return self.mixture(logits, gates)
