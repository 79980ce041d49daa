import math

from pydantic import PositiveInt
from torch import Tensor, nn

from ctr_models.inputs import Embedded, Layout
from ctr_models.layers.factorization import PairAttention
from ctr_models.layers.mlp import DropoutConfig, Logit
from ctr_models.network import Needs, Network


class AFMConfig(DropoutConfig):
    attention_hidden: PositiveInt = 16
    """The hidden width of the attention network over pairs of fields."""


class AFM(Network):
    """Attentional factorization machine: a learned attention weight for each pair of fields.

    logit = b + sum_i w_i + p . sum_{i<j} a_ij e_i * e_j,  a_ij = softmax_ij(MLP(e_i * e_j))
    """

    Config = AFMConfig

    def __init__(self, config: AFMConfig, layout: Layout) -> None:
        super().__init__(config, layout)
        self.pairs = PairAttention(config.size, config.attention_hidden)
        self.dropout = nn.Dropout(config.dropout)
        self.logit = Logit(config.size)
        # The attention weights sum to 1, and a mean over all pairs is too small to learn from. Scaled by the pair
        # count and with p = 1, the model starts as a factorization machine.
        self.pair_count = math.comb(len(layout.fields), 2)
        nn.init.ones_(self.logit.weight)

    @classmethod
    def needs(cls, config: AFMConfig) -> Needs:
        return Needs(size=config.size, linear=True)

    def forward(self, inputs: Embedded) -> Tensor:
        return inputs.linear.sum(1) + self.logit(self.dropout(self.pair_count * self.pairs(inputs.fields)))
