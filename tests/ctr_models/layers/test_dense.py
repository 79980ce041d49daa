import pytest
import torch

from ctr_models.layers import dense


@pytest.mark.parametrize("has_bias", [True, False])
@pytest.mark.parametrize("batch_shape", [(0,), (1,), (300,), (7, 3)])
def test_onednn_inference_matches_reference(monkeypatch, batch_shape, has_bias):
    monkeypatch.setattr(dense, "_HAS_AVX512", True)
    torch.manual_seed(0)
    layer, strided_input = dense.Dense(37, 20, has_bias), torch.randn(*batch_shape, 74)[..., ::2]
    with torch.no_grad():
        expected = (strided_input[..., None, :] * layer.weight).sum(-1) + (layer.bias if has_bias else 0)
        torch.testing.assert_close(layer(strided_input), expected)
