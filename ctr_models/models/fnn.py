from collections.abc import Sequence

from torch import Tensor

from ctr_models.inputs import Embedded, Layout
from ctr_models.layers.mlp import Deep, DeepConfig
from ctr_models.models.fm import FM
from ctr_models.network import Needs, Network, Objective


class FNN(Network):
    """An MLP on embeddings that are pretrained by a factorization machine.

    logit = MLP([w_1; ...; w_F; e_1; ...; e_F])
    """

    Config = DeepConfig

    def __init__(self, config: DeepConfig, layout: Layout) -> None:
        super().__init__(config, layout)
        self.fm = FM(config, layout)
        self.deep = Deep(len(layout.fields) * (1 + config.size), config)

    @classmethod
    def needs(cls, config: DeepConfig) -> Needs:
        return FM.needs(config)

    def pretraining(self) -> Sequence[Objective]:
        return (self.fm.loss,)

    def forward(self, inputs: Embedded) -> Tensor:
        return self.deep.on_fields(inputs, before=inputs.linear)
