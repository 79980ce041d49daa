from itertools import pairwise

from pydantic import PositiveInt
from torch import Tensor, nn

from ctr_models.inputs import Embedded, Layout
from ctr_models.layers.convolution import KMaxConvolution
from ctr_models.layers.mlp import DropoutConfig, Logit, Widths
from ctr_models.network import Network

_MIN_K = 3


class CCPMConfig(DropoutConfig):
    maps: Widths = (4, 4)
    """The number of feature maps of each convolution."""
    width: PositiveInt = 5
    """The kernel size of each convolution, in fields."""


class CCPM(Network):
    """Convolutional click prediction model: convolutions along the fields, each followed by k-max pooling.

    logit = w . Layer_l(...Layer_1(e_1, ..., e_F)) + b,  Layer_i(x) = tanh(k_i-max(Conv_i(x)))
    k_i = max(3, (1 - (i / l)^(l - i)) F)
    """

    Config = CCPMConfig

    def __init__(self, config: CCPMConfig, layout: Layout) -> None:
        super().__init__(config, layout)
        self.layers = nn.Sequential()
        layer_count, length = len(config.maps), len(layout.fields)
        for i, (in_channels, out_channels) in enumerate(pairwise([1, *config.maps]), 1):
            k = max(_MIN_K, int((1 - (i / layer_count) ** (layer_count - i)) * len(layout.fields)))
            length = min(k, length + config.width - 1)
            self.layers.append(KMaxConvolution(in_channels, out_channels, config.width, length))
        self.head = nn.Sequential(nn.Dropout(config.dropout), Logit(config.size * config.maps[-1] * length))

    def forward(self, inputs: Embedded) -> Tensor:
        feature_maps = self.layers(inputs.fields.mT[:, None])  # [B, maps, D, k]
        return self.head(feature_maps.transpose(1, 2))
