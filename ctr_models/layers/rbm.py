"""Fuzzy restricted Boltzmann machines (RBMs), in which each parameter is an interval with a left and a right bound.

The leading axis S indexes the bounds, and has size 2, or 1 for an ordinary RBM. A parameter is stored as its center
and spread. Binary units are -1 or 1, so a unit's mean is tanh(x) = 2 sigmoid(2x) - 1. This is equivalent to a 0/1 RBM
with different biases, and learns faster because each layer's input is centered.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ctr_models.inputs import Embedded
from ctr_models.kernels.cpu.sampling import sample_units_by_hash
from ctr_models.kernels.dispatch import should_use_cpu_kernels

# Embeddings are initialized randomly, so comparing this many leading values is enough to distinguish two ids.
_FINGERPRINT_WIDTH = 4


def compute_bounds(parameter: Tensor) -> Tensor:
    """Convert [center, spread] to [center - |spread|, center + |spread|]. With S = 1, the center is the only bound."""
    if len(parameter) == 1:
        return parameter
    center, spread = parameter
    return torch.stack([center - spread.abs(), center + spread.abs()])


def make_interval_parameter(bound_count: int, *shape: int, std: float) -> nn.Parameter:
    """Return a random parameter [S, *shape]. The spread has a tenth of `std`: equal bounds would never separate."""
    values = std * torch.randn(bound_count, *shape)
    values[1:] /= 10
    return nn.Parameter(values)


def sample_binary_units(activation: Tensor) -> Tensor:
    """Return 1 with probability sigmoid(2 * activation), and -1 otherwise."""
    activation = activation.detach().float().contiguous()
    if should_use_cpu_kernels(activation):
        return sample_units_by_hash(activation)
    return torch.where(torch.rand_like(activation) < torch.sigmoid(2 * activation), 1.0, -1.0)


def compute_hidden_energy(activation: Tensor) -> Tensor:
    """Return the hidden units' term of the free energy, -sum_j ln(e^x_j + e^-x_j). [..., hidden] -> [...]."""
    return -torch.logaddexp(activation.float(), -activation.float()).sum(-1)


class FuzzyLinear(nn.Module):
    """A linear layer for each bound s: W_s v_s + c_s. [S, B, input_size] -> [S, B, output_size]."""

    def __init__(self, bound_count: int, input_size: int, output_size: int) -> None:
        super().__init__()
        self.weight = make_interval_parameter(
            bound_count, input_size, output_size, std=(2 / (input_size + output_size)) ** 0.5
        )
        self.bias = make_interval_parameter(bound_count, 1, output_size, std=0.01)

    def forward(self, visible: Tensor) -> Tensor:
        return torch.baddbmm(compute_bounds(self.bias), visible, compute_bounds(self.weight))


class BinaryRBM(nn.Module):
    """An RBM with binary visible units, which returns its hidden means. [S, B, visible_size] -> [S, B, hidden_size].

    The free energy is F_s(v) = -b_s . v - sum_j ln 2cosh(c_s + W_s v)_j.
    """

    def __init__(self, bound_count: int, visible_size: int, hidden_size: int) -> None:
        super().__init__()
        self.activation = FuzzyLinear(bound_count, visible_size, hidden_size)
        self.visible_bias = make_interval_parameter(bound_count, 1, visible_size, std=0.01)

    def forward(self, visible: Tensor) -> Tensor:
        return self.activation(visible).tanh_()

    def compute_free_energy(self, visible: Tensor, activation: Tensor | None = None) -> Tensor:
        """Return F_s(visible), as [S, B]. Pass `activation` if `self.activation(visible)` is already computed."""
        activation = self.activation(visible) if activation is None else activation
        return compute_hidden_energy(activation) - (visible @ compute_bounds(self.visible_bias).mT)[:, :, 0]

    def compute_contrastive_divergence(self, visible: Tensor) -> Tensor:
        """Return the CD-1 loss F(visible) - F(reconstruction), averaged over the bounds, as [B]."""
        activation = self.activation(visible)
        with torch.no_grad():
            bias, weight = compute_bounds(self.visible_bias), compute_bounds(self.activation.weight)
            reconstruction = sample_binary_units(torch.baddbmm(bias, sample_binary_units(activation), weight.mT))
        return (self.compute_free_energy(visible, activation) - self.compute_free_energy(reconstruction)).mean(0)


class SparseGaussianRBM(nn.Module):
    """An RBM on v = [one-hot ids; numbers], which returns its hidden means. `Embedded` -> [S, B, hidden_size].

    The free energy is F_s(v) = |v - b_s|^2 / 2 - sum_j ln 2cosh(c_s + W_s v)_j. Each visible unit has `hidden_size`
    weights followed by a bias, stored as all centers and then all spreads. An id's parameters are its embedding, so
    D = S * (hidden_size + 1). `of_numbers` holds the parameters of the `number_count` numeric inputs.
    """

    def __init__(self, bound_count: int, number_count: int, hidden_size: int) -> None:
        super().__init__()
        self.bound_count, self.unit_width = bound_count, hidden_size + 1
        self.of_numbers = make_interval_parameter(bound_count, number_count, self.unit_width, std=hidden_size**-0.5)
        self.bias = make_interval_parameter(bound_count, 1, hidden_size, std=0.01)

    def forward(self, inputs: Embedded) -> Tensor:
        return self._add_hidden_bias(self._project_visible(inputs)).tanh()

    def compute_contrastive_divergence(self, inputs: Embedded) -> Tensor:
        """Return the CD-1 loss F(v) - F(reconstruction), averaged over the bounds, as [B].

        The reconstruction is the visible mean given sampled hidden units. It covers a row's numbers, its ids and, as
        negative samples, the ids of the previous row in the batch.
        """
        bound_count, fields = self.bound_count, inputs.fields
        projected, number_weight = self._project_visible(inputs), compute_bounds(self.of_numbers)
        with torch.no_grad():
            # Materializing the bounds of all embeddings is too expensive. Once the spreads are non-negative, a bound
            # is a linear combination of center and spread, with these coefficients [S, S].
            signs = fields.sign()
            signs[:, :, : self.unit_width] = 1
            coefficients = compute_bounds(torch.eye(bound_count, device=signs.device))
        id_weights = fields * signs  # [B, F, S * unit_width]
        with torch.no_grad():
            hidden = functional.pad(sample_binary_units(self._add_hidden_bias(projected)), (0, 1), value=1.0)
            number_means = hidden @ number_weight.mT
            # Pair each row's ids with its hidden units and with the next row's, which avoids rolling the embeddings.
            hidden_pairs = torch.einsum("ksbh,sp->bksph", torch.stack([hidden, hidden.roll(-1, 1)]), coefficients)
            id_means = hidden_pairs.flatten(3).flatten(1, 2) @ id_weights.mT  # [B, 2 * S, F]
            # An id that the next row also has is not a negative sample for that row.
            fingerprints = fields[:, :, :_FINGERPRINT_WIDTH]
            id_means[:, bound_count:] *= (fingerprints != fingerprints.roll(-1, 0)).any(2)[:, None]
        id_terms = (id_means @ id_weights).view(len(id_means), 2, bound_count, bound_count, self.unit_width)
        same_row_terms, next_row_terms = (id_terms * coefficients[:, :, None]).sum(3).permute(1, 2, 0, 3)
        projected_reconstruction = same_row_terms + next_row_terms.roll(1, 1) + number_means @ number_weight
        return (self._compute_energy(projected) - self._compute_energy(projected_reconstruction)).mean(0)

    def _project_visible(self, inputs: Embedded) -> Tensor:
        """Return [W v; b . v], as [S, B, hidden_size + 1]."""
        id_sums = inputs.field_sums(self.unit_width).unflatten(1, (self.bound_count, self.unit_width))
        return compute_bounds(id_sums.transpose(0, 1)) + inputs.numbers @ compute_bounds(self.of_numbers)

    def _add_hidden_bias(self, projected: Tensor) -> Tensor:
        return projected[..., :-1] + compute_bounds(self.bias)

    def _compute_energy(self, projected: Tensor) -> Tensor:
        """Return F(v) from [W v; b . v], omitting |v|^2 / 2, which has no gradient, and |b|^2 / 2, which cancels."""
        return compute_hidden_energy(self._add_hidden_bias(projected)) - projected[..., -1]
