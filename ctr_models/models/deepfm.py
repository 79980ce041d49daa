from torch import Tensor

from ctr_models.inputs import Embedded, Layout
from ctr_models.layers.factorization import compute_fm_logit
from ctr_models.layers.mlp import Deep, DeepConfig
from ctr_models.network import Needs, Network


class DeepFM(Network):
    """A factorization machine and an MLP that share their embeddings.

    logit = sum_i w_i + sum_{i<j} <e_i, e_j> + MLP([e_1; ...; e_F])
    """

    Config = DeepConfig

    def __init__(self, config: DeepConfig, layout: Layout) -> None:
        super().__init__(config, layout)
        self.deep = Deep(len(layout.fields) * config.size, config)

    @classmethod
    def needs(cls, config: DeepConfig) -> Needs:
        return Needs(size=config.size, linear=True)

    def forward(self, inputs: Embedded) -> Tensor:
        return compute_fm_logit(inputs) + self.deep.on_fields(inputs)
