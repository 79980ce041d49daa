import torch

from ctr_models.layers.fusion import BilinearFusion, FeatureGate
from tests.ctr_models.random_inputs import assert_values_and_gradients_close


def test_bilinear_fusion_matches_reference(fields):
    layer = BilinearFusion(4, 6, head_count=2)

    def compute_reference(x, y):
        bilinear = torch.einsum("bi,ij,bj->b", x, torch.block_diag(*layer.weight), y)
        return bilinear + torch.cat([x, y], 1) @ layer.linear.weight[0] + layer.linear.bias

    assert_values_and_gradients_close(layer, compute_reference, fields[:, 0], torch.randn(3, 6))


def test_gate_reads_only_the_selected_fields(fields):
    gate = FeatureGate([3, 1], embedding_dim=4, output_size=7)
    assert_values_and_gradients_close(
        gate, lambda fields: 2 * gate.mlp(torch.cat([fields[:, 3], fields[:, 1]], 1)).sigmoid(), fields
    )


def test_gate_without_fields_starts_at_one(fields):
    assert FeatureGate([], embedding_dim=4, output_size=7)(fields).tolist() == [[1] * 7]
