"""Convolutions along the field axis."""

from torch import Tensor, nn
from torch.nn import functional

from ctr_models.kernels.cpu.k_max import find_k_max_indices
from ctr_models.kernels.dispatch import should_use_cpu_kernels


def pool_k_max(values: Tensor, k: int) -> Tensor:
    """Return the `k` largest values of the last axis, in their original order. [B, ..., length] -> [B, ..., k]."""
    if should_use_cpu_kernels(values):
        return values.gather(-1, find_k_max_indices(values, k))
    return values.gather(-1, values.detach().topk(k, sorted=False).indices.sort().values)


class KMaxConvolution(nn.Module):
    """A CCPM layer: tanh(k-max pooling(wide convolution)). [B, in_channels, D, F] -> [B, out_channels, D, k].

    All D embedding dimensions share the filters. "Wide" means padded by `kernel_size - 1` on both sides.
    """

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int, k: int) -> None:
        super().__init__()
        self.convolution = nn.Conv1d(in_channels, out_channels, kernel_size, padding=kernel_size - 1)
        self.k = k

    def forward(self, feature_maps: Tensor) -> Tensor:
        # One 2-D convolution of height D is faster than D 1-D convolutions.
        weight, bias = self.convolution.weight[:, :, None], self.convolution.bias
        convolved = functional.conv2d(feature_maps, weight, bias, padding=(0, weight.shape[3] - 1))
        return pool_k_max(convolved, self.k).tanh_()


class FieldAutoencoder(nn.Module):
    """TAFM's autoencoder: two convolutions that each halve F, then two transposed ones. [B, F, D] -> [B, F, D].

    Kernel size and stride are both 2, so each convolution is a linear layer on pairs of adjacent fields.
    """

    def __init__(self, embedding_dim: int) -> None:
        super().__init__()
        self.encoders = nn.ModuleList(nn.Linear(2 * embedding_dim, embedding_dim) for _ in range(2))
        self.decoders = nn.ModuleList(nn.Linear(embedding_dim, 2 * embedding_dim) for _ in range(2))

    def forward(self, fields: Tensor) -> Tensor:
        hidden = functional.pad(fields, (0, 0, 0, -fields.shape[1] % 4))
        for encoder in self.encoders:
            hidden = encoder(hidden.unflatten(1, (-1, 2)).flatten(2)).relu()
        inner_decoder, outer_decoder = self.decoders
        hidden = inner_decoder(hidden).relu().unflatten(2, (2, -1)).flatten(1, 2)
        return outer_decoder(hidden).unflatten(2, (2, -1)).flatten(1, 2)[:, : fields.shape[1]]
