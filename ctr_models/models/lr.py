import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from ctr_models.inputs import Embedded, Layout
from ctr_models.network import Needs, Network
from schemas.base import StrictConfig


class LRConfig(StrictConfig):
    l1: NonNegativeFloat = 0.0
    """The L1 penalty, which makes the weights sparse."""
    l2: NonNegativeFloat = 0.0
    """The L2 penalty."""


class LR(Network):
    """Logistic regression, trained by FTRL-Proximal.

    logit = b + sum_i w_i
    """

    Config = LRConfig

    def __init__(self, config: LRConfig, layout: Layout) -> None:
        super().__init__(config, layout)
        self.bias = nn.Parameter(torch.zeros(1))

    @classmethod
    def needs(cls, config: LRConfig) -> Needs:
        return Needs(size=0, linear=True, ftrl=(config.l1, config.l2))

    def forward(self, inputs: Embedded) -> Tensor:
        return self.bias + inputs.linear.sum(1)
