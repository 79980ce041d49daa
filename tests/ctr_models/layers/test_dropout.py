import pytest
import torch

from ctr_models.layers.dropout import Dropout


@pytest.mark.parametrize("probability", [0, 0.2, 0.9])
def test_elements_are_dropped_independently_and_the_rest_rescaled(probability):
    torch.manual_seed(0)
    ones = torch.ones(20_001, 7, requires_grad=True)
    output = Dropout(probability)(ones)
    is_dropped = output == 0
    assert is_dropped.float().mean(0).tolist() == pytest.approx([probability] * 7, abs=0.01)
    assert (is_dropped[:, 1:] & is_dropped[:, :-1]).float().mean() == pytest.approx(probability**2, abs=0.01)
    assert output[~is_dropped].unique().tolist() == pytest.approx([1 / (1 - probability)], rel=1e-3)
    assert torch.equal(torch.autograd.grad(output.sum(), ones)[0], output)
    assert torch.equal(Dropout(probability).eval()(ones), ones)
