from torch import Tensor

from ctr_models.inputs import Embedded, Layout
from ctr_models.layers.context import ContextAttention, ContextAttentionConfig, ContextPooling
from ctr_models.layers.mlp import Deep, DeepConfig
from ctr_models.network import Needs, Network


class PoolingNetwork(Network):
    """Deep context network: an MLP on the target's fields and each context's mean entry.

    logit = MLP([e_target; e_page; e_clicked; e_unclicked]),  e_context = mean_i e_i
    """

    Config = DeepConfig

    def __init__(self, config: DeepConfig, layout: Layout) -> None:
        super().__init__(config, layout)
        self.interests = ContextPooling(layout)
        self.deep = Deep(self.interests.field_count * config.size, config)

    @classmethod
    def needs(cls, config: DeepConfig) -> Needs:
        return Needs(size=config.size, contexts=True)

    def forward(self, inputs: Embedded) -> Tensor:
        return self.deep(self.interests(inputs))


class AttentionNetworkConfig(ContextAttentionConfig, DeepConfig):
    """The settings of the MLP and of the context attention."""


class AttentionNetwork(PoolingNetwork):
    """Deep context network with attention weights that depend on the target and the context entry.

    logit = MLP([e_target; e_page; e_clicked; e_unclicked]),  e_context = sum_i exp(MLP([e_target; e_i])) e_i
    """

    Config = AttentionNetworkConfig

    def __init__(self, config: AttentionNetworkConfig, layout: Layout) -> None:
        super().__init__(config, layout)
        self.interests = ContextAttention(layout, config)
