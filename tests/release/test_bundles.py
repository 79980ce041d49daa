"""Bundles of commit 3492bc0 give the same scores, and training with the same seed gives the same losses."""

import numpy as np
import pytest

from ctr_models.bundle import load_bundle, read_bundle_info
from ctr_models.distributed.launch import run_training
from ctr_models.training.job import TrainingJob
from jobs.feature_table.catalog import load_manifest
from schemas.spec import Spec


def test_every_bundle_gives_the_same_scores(read_only_release):
    release = read_only_release
    expected, items = release.read_expected("bundle_scores"), release.read_expected("items")
    rows = release.read_expected("features")[-len(expected) :]
    bundles = release.get_bundles()
    assert len(bundles) == 26
    for name, bundle in bundles.items():
        scores = load_bundle(bundle).score(rows, items)
        np.testing.assert_allclose(scores, expected[name], rtol=0, atol=1e-5, err_msg=name)


# Rounding differs between instruction sets. If it moves a ReLU's input across zero, the losses diverge: by 3e-4 for
# dcin-attention between AVX2 and SSE4.
@pytest.mark.parametrize(
    ("name", "tolerance"), [("lr", 1e-6), ("fm", 1e-6), ("deepfm", 1e-3), ("dcnv2", 1e-3), ("dcin-attention", 1e-3)]
)
def test_fixed_seed_training_reproduces_the_losses(name, tolerance, read_only_release, tmp_path):
    expected = read_bundle_info(read_only_release.get_bundles()[name])
    spec = Spec.from_dict(expected.spec, name)
    manifest = load_manifest(spec, read_only_release.store, expected.version)
    run_training(TrainingJob(manifest=manifest, spec=spec, splits=expected.splits, output=str(tmp_path)))

    def get_losses(info):
        return [(result.step, result.train_loss, result.valid_logloss) for result in info.curve]

    np.testing.assert_allclose(get_losses(read_bundle_info(tmp_path)), get_losses(expected), rtol=0, atol=tolerance)
