from typing import Self

from pydantic import PositiveInt, model_validator
from torch import Tensor, nn

from ctr_models.inputs import Embedded, Layout
from ctr_models.layers.fusion import BilinearFusion, FeatureGate
from ctr_models.layers.mlp import MLP, DeepConfig, Widths, fields_and_numbers
from ctr_models.network import Needs, Network
from schemas.base import NameList
from schemas.errors import UserError, format_suggestion


class FinalMLPConfig(DeepConfig):
    second_hidden: Widths = (256,)
    """The widths of the second MLP stream. `hidden` sets those of the first."""
    heads: PositiveInt = 8
    """The number of heads of the bilinear fusion."""
    first_gate: NameList = []
    """The input features of the first stream's gate."""
    second_gate: NameList = []
    """The input features of the second stream's gate."""

    @model_validator(mode="after")
    def _validate_heads(self) -> Self:
        if self.hidden[-1] % self.heads or self.second_hidden[-1] % self.heads:
            raise ValueError(f"heads ({self.heads}) must divide the last width of hidden and of second_hidden")
        return self


class FinalMLP(Network):
    """Two MLP streams on separately gated inputs, combined by bilinear fusion.

    logit = Fusion(MLP_1(g_1 * x), MLP_2(g_2 * x)),  x = [e_1; ...; e_F; numbers]
    """

    Config = FinalMLPConfig

    def __init__(self, config: FinalMLPConfig, layout: Layout) -> None:
        super().__init__(config, layout)
        input_size = len(layout.fields) * config.size + layout.numbers
        self.gates = nn.ModuleList(
            FeatureGate([_get_field_index(layout, name, key) for name in names], config.size, input_size)
            for key, names in (("first_gate", config.first_gate), ("second_gate", config.second_gate))
        )
        self.streams = nn.ModuleList(
            MLP(input_size, widths, config.dropout) for widths in (config.hidden, config.second_hidden)
        )
        self.fusion = BilinearFusion(config.hidden[-1], config.second_hidden[-1], config.heads)

    @classmethod
    def needs(cls, config: FinalMLPConfig) -> Needs:
        return Needs(size=config.size, numbers=True)

    def forward(self, inputs: Embedded) -> Tensor:
        x = fields_and_numbers(inputs)
        outputs = [stream(gate(inputs.fields) * x) for gate, stream in zip(self.gates, self.streams, strict=True)]
        return self.fusion(*outputs)


def _get_field_index(layout: Layout, name: str, setting: str) -> int:
    if name not in layout.fields:
        raise UserError(f"model.{setting}: the model has no feature '{name}'. {format_suggestion(name, layout.fields)}")
    return layout.fields.index(name)
