from torch import Tensor

from ctr_models.inputs import Embedded, Layout
from ctr_models.layers.mlp import Deep, DeepConfig
from ctr_models.network import Needs, Network


class NFM(Network):
    """Neural factorization machine: an MLP on the bi-interaction pooling of the fields.

    logit = sum_i w_i + MLP(sum_{i<j} e_i * e_j)
    """

    Config = DeepConfig

    def __init__(self, config: DeepConfig, layout: Layout) -> None:
        super().__init__(config, layout)
        self.deep = Deep(config.size, config)

    @classmethod
    def needs(cls, config: DeepConfig) -> Needs:
        return Needs(size=config.size, linear=True)

    def forward(self, inputs: Embedded) -> Tensor:
        return inputs.linear.sum(1) + self.deep(inputs.pair_sums())
