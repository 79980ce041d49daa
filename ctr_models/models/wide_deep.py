from torch import Tensor

from ctr_models.inputs import Embedded, Layout
from ctr_models.layers.mlp import Deep, DeepConfig
from ctr_models.network import Needs, Network


class WideDeep(Network):
    """Wide & Deep: logistic regression plus an MLP. The spec's `cross` features provide the wide part's crosses.

    logit = sum_i w_i + MLP([e_1; ...; e_F])
    """

    Config = DeepConfig

    def __init__(self, config: DeepConfig, layout: Layout) -> None:
        super().__init__(config, layout)
        self.deep = Deep(len(layout.fields) * config.size, config)

    @classmethod
    def needs(cls, config: DeepConfig) -> Needs:
        return Needs(size=config.size, linear=True)

    def forward(self, inputs: Embedded) -> Tensor:
        return inputs.linear.sum(1) + self.deep.on_fields(inputs)
