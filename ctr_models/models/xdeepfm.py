from torch import Tensor, nn

from ctr_models.inputs import Embedded, Layout
from ctr_models.layers.cross import CompressedInteraction
from ctr_models.layers.mlp import Deep, DeepConfig, Logit, Widths
from ctr_models.network import Needs, Network


class XDeepFMConfig(DeepConfig):
    maps: Widths = (16, 16)
    """The number of feature maps of each compressed interaction layer."""


class XDeepFM(Network):
    """Wide & Deep with a compressed interaction network (CIN), which crosses embeddings vector-wise.

    logit = sum_i w_i + v . CIN(e_1, ..., e_F) + MLP([e_1; ...; e_F])
    """

    Config = XDeepFMConfig

    def __init__(self, config: XDeepFMConfig, layout: Layout) -> None:
        super().__init__(config, layout)
        # The inner Sequential keeps the state_dict keys of stored bundles: `crosses.0.0.*`.
        cin = nn.Sequential(CompressedInteraction(len(layout.fields), config.maps))
        self.crosses = nn.Sequential(cin, Logit(sum(config.maps)))
        self.deep = Deep(len(layout.fields) * config.size, config)

    @classmethod
    def needs(cls, config: XDeepFMConfig) -> Needs:
        return Needs(size=config.size, linear=True)

    def forward(self, inputs: Embedded) -> Tensor:
        return inputs.linear.sum(1) + self.crosses(inputs.fields) + self.deep.on_fields(inputs)
