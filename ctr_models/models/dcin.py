from torch import Tensor

from ctr_models.inputs import Embedded, Layout
from ctr_models.layers.context import ContextAttention, ContextAttentionConfig, ContextPooling
from ctr_models.layers.self_attention import InteractionConfig, InteractionNetwork
from ctr_models.network import Needs, Network


class DCINPooling(Network):
    """Deep context interaction network: DFIN over the target's fields and each context's mean entry.

    logit = DFIN([e_target; e_page; e_clicked; e_unclicked]),  e_context = mean_i e_i
    """

    Config = InteractionConfig

    def __init__(self, config: InteractionConfig, layout: Layout) -> None:
        super().__init__(config, layout)
        self.interests = ContextPooling(layout)
        self.interaction = InteractionNetwork(self.interests.field_count, config)

    @classmethod
    def needs(cls, config: InteractionConfig) -> Needs:
        return Needs(size=config.size, contexts=True)

    def forward(self, inputs: Embedded) -> Tensor:
        return self.interaction(self.interests(inputs))


class DCINAttentionConfig(ContextAttentionConfig, InteractionConfig):
    """The settings of DFIN and of the context attention."""


class DCINAttention(DCINPooling):
    """Deep context interaction network with attention weights that depend on the target and the context entry.

    logit = DFIN([e_target; e_page; e_clicked; e_unclicked]),  e_context = sum_i exp(MLP([e_target; e_i])) e_i
    """

    Config = DCINAttentionConfig

    def __init__(self, config: DCINAttentionConfig, layout: Layout) -> None:
        super().__init__(config, layout)
        self.interests = ContextAttention(layout, config)
