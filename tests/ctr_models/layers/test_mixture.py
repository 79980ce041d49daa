import pytest
import torch

from ctr_models.layers.mixture import ProbabilityMixture
from tests.ctr_models.random_inputs import assert_values_and_gradients_close


def test_mixture_matches_reference(fields):
    def compute_reference(logits, gates):
        return (gates.softmax(1) * logits.sigmoid()).sum(1).logit()

    assert_values_and_gradients_close(ProbabilityMixture(), compute_reference, fields[:, 0], fields[:, 1])


def test_extreme_logits_do_not_saturate():
    logits = torch.tensor([[200.0, 200.0], [-200.0, -200.0]])
    assert ProbabilityMixture()(logits).tolist() == pytest.approx([200, -200])
