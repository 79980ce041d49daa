from torch import Tensor

from ctr_models.inputs import Embedded, Layout
from ctr_models.layers.self_attention import InteractionConfig, InteractionNetwork
from ctr_models.network import Network


class DFIN(Network):
    """Deep feature interaction network: stacked self-attention over the fields.

    logit = w . Layer(...Layer(e_1, ..., e_F)) + b,  Layer(e) = ReLU(SelfAttention(e))
    """

    Config = InteractionConfig

    def __init__(self, config: InteractionConfig, layout: Layout) -> None:
        super().__init__(config, layout)
        self.interaction = InteractionNetwork(len(layout.fields), config)

    def forward(self, inputs: Embedded) -> Tensor:
        return self.interaction(inputs.fields)
