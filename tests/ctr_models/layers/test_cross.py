import pytest
import torch

from ctr_models.layers.cross import CompressedInteraction, MatrixCross, VectorCross
from tests.ctr_models.random_inputs import assert_values_and_gradients_close


def test_vector_cross_matches_reference(fields):
    network = VectorCross(width=4, layer_count=3)
    torch.nn.init.normal_(network.biases)

    def compute_reference(x_0):
        x = x_0
        for linear, bias in zip(network.weights, network.biases, strict=True):
            x = (x_0[:, :, None] * x[:, None]) @ linear.weight[0] + bias + x
        return x

    assert_values_and_gradients_close(network, compute_reference, fields[:, 0])


@pytest.mark.parametrize("rank", [None, 2])
def test_matrix_cross_matches_reference(fields, rank):
    network = MatrixCross(width=4, layer_count=3, rank=rank)

    def compute_reference(x_0):
        x = x_0
        for layer in network.layers:
            weight, bias = (layer[1].weight @ layer[0].weight, layer[1].bias) if rank else (layer.weight, layer.bias)
            x = x_0 * (x @ weight.T + bias) + x
        return x

    assert_values_and_gradients_close(network, compute_reference, fields[:, 0])


@pytest.mark.parametrize("map_counts", [(3,), (6, 3, 2)])
def test_compressed_interaction_matches_reference(fields, map_counts):
    network = CompressedInteraction(5, map_counts)

    def compute_reference(x_0):
        x, pooled_maps = x_0, []
        for layer in network.layers:
            x = torch.einsum("hij,bid,bjd->bhd", layer.weight.unflatten(1, (-1, 5)), x, x_0)
            pooled_maps.append(x.sum(2))
        return torch.cat(pooled_maps, 1)

    assert_values_and_gradients_close(network, compute_reference, fields)
