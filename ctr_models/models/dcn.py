from pydantic import PositiveInt
from torch import Tensor, nn

from ctr_models.inputs import Embedded, Layout
from ctr_models.layers.cross import VectorCross
from ctr_models.layers.mlp import Deep, DeepConfig, Logit, fields_and_numbers
from ctr_models.network import Needs, Network


class DCNConfig(DeepConfig):
    layers: PositiveInt = 3
    """The number of cross layers."""


class DCN(Network):
    """Deep & Cross network: cross layers with a weight vector each, in parallel with an MLP.

    logit = v . Cross(x) + MLP(x),  x = [e_1; ...; e_F; numbers]
    """

    Config = DCNConfig

    def __init__(self, config: DCNConfig, layout: Layout) -> None:
        super().__init__(config, layout)
        input_size = len(layout.fields) * config.size + layout.numbers
        self.crosses = nn.Sequential(VectorCross(input_size, config.layers), Logit(input_size))
        self.deep = Deep(input_size, config)

    @classmethod
    def needs(cls, config: DCNConfig) -> Needs:
        return Needs(size=config.size, numbers=True)

    def forward(self, inputs: Embedded) -> Tensor:
        return self.crosses(fields_and_numbers(inputs)) + self.deep.on_fields(inputs, after=inputs.numbers)
