import torch
from torch import Tensor, nn

from ctr_models.inputs import Embedded, Layout
from ctr_models.layers.factorization import compute_fm_logit
from ctr_models.network import Needs, Network, NetworkConfig


class FM(Network):
    """A factorization machine.

    logit = b + sum_i w_i + sum_{i<j} <e_i, e_j>
    """

    def __init__(self, config: NetworkConfig, layout: Layout) -> None:
        super().__init__(config, layout)
        self.bias = nn.Parameter(torch.zeros(1))

    @classmethod
    def needs(cls, config: NetworkConfig) -> Needs:
        return Needs(size=config.size, linear=True)

    def forward(self, inputs: Embedded) -> Tensor:
        return self.bias + compute_fm_logit(inputs)
