import pytest
import torch
from torch.nn import functional

from ctr_models.layers.convolution import FieldAutoencoder, KMaxConvolution, pool_k_max
from tests.ctr_models.random_inputs import assert_values_and_gradients_close


def test_k_max_preserves_order():
    assert pool_k_max(torch.tensor([[4, 1, 9, 2, 7], [5, 6, 0, 1, 3]]), 3).tolist() == [[4, 9, 7], [5, 6, 3]]


@pytest.mark.usefixtures("each_kernel_backend")
@pytest.mark.parametrize(("row_count", "length", "k"), [(1, 1, 1), (150, 50, 23), (64, 7, 7)])
def test_k_max_matches_sorting(row_count, length, k):
    assert_values_and_gradients_close(
        lambda values: pool_k_max(values, k),
        lambda values: torch.stack([row[row >= sorted(row.tolist())[-k]] for row in values]),
        torch.randn(row_count, length, generator=torch.manual_seed(0)),
    )


def test_k_max_handles_ties_and_non_finite_values():
    assert pool_k_max(torch.tensor([[2.0, 2, -torch.inf, 2, torch.inf]]), 3).tolist() == [[2, 2, torch.inf]]
    assert pool_k_max(torch.full((1, 5), torch.nan), 3).isnan().all()


def test_convolution_pads_both_sides():
    layer = KMaxConvolution(1, 1, kernel_size=2, k=3)
    layer.convolution.load_state_dict({"weight": torch.tensor([[[1.0, 2.0]]]), "bias": torch.zeros(1)})
    # The four windows give 0.6, -0.7, 0.3 and 0.4.
    torch.testing.assert_close(layer(torch.tensor([[[[0.3, -0.5, 0.4]]]])), torch.tensor([[[[0.6, 0.3, 0.4]]]]).tanh())


@pytest.mark.parametrize("field_count", [1, 7, 8])
def test_autoencoder_matches_strided_convolutions(field_count):
    torch.manual_seed(0)
    layer = FieldAutoencoder(6)

    def encode(feature_maps, linear):
        return functional.conv1d(feature_maps, linear.weight.view(6, 2, 6).mT, linear.bias, stride=2).relu()

    def decode(feature_maps, linear):
        bias = linear.bias.view(2, 6).T.repeat(1, feature_maps.shape[2])
        return functional.conv_transpose1d(feature_maps, linear.weight.view(2, 6, 6).permute(2, 1, 0), stride=2) + bias

    def compute_reference(fields):
        padded = functional.pad(fields.mT, (0, 8 - field_count))
        latent = encode(encode(padded, layer.encoders[0]), layer.encoders[1])
        return decode(decode(latent, layer.decoders[0]).relu(), layer.decoders[1]).mT[:, :field_count]

    assert_values_and_gradients_close(layer, compute_reference, torch.randn(3, field_count, 6))
