import numpy as np
import pytest
from scipy.special import expit

from ctr_models.common.calibration import Calibrator


def test_fit_recovers_the_slope_and_intercept_of_downsampled_logits():
    rng = np.random.default_rng(0)
    corrected_logits = rng.normal(-2, 1.5, 200_000)
    labels = rng.random(len(corrected_logits)) < expit(0.7 * corrected_logits - 0.5)
    calibrator = Calibrator.fit(corrected_logits - np.log(0.1), labels, negative_rate=0.1)
    assert (calibrator.slope, calibrator.intercept) == pytest.approx((0.7, -0.5), abs=0.03)


@pytest.mark.parametrize("labels", [np.zeros(1000), np.ones(1000), np.arange(1000) < 500])
def test_constant_or_reversed_labels_preserve_the_ranking(labels):
    logits = np.linspace(-10, 10, len(labels))
    scores = Calibrator.fit(logits, labels).predict_probabilities(logits)
    assert (np.diff(scores) > 0).all()
    assert scores[0] > 0
    assert scores[-1] < 1
