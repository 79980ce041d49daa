import pytest

from ctr_models.data.row_filter import RowFilter
from ctr_models.data.splits import Splits
from ctr_models.training.job import TrainingJob
from schemas.loading import load_spec

SPEC = """
tables:
  log: {path: log.csv, columns: {id: long, ad: long, at: timestamp, click: int}}
  ads: {path: ads.csv, key: ad, columns: {ad: long, price: double}}
impressions: {from: log, join: [ads], key: id, time: at, label: click}
history: {refresh: 1d}
features: {price: {number: price}}
"""
SPLITS = Splits(train=RowFilter(end=1), valid=RowFilter(start=1, end=2), test=RowFilter(start=2))


@pytest.mark.parametrize(
    ("override", "needs_retraining"),
    [
        ("refresh.keep_days=3", False),
        ("submission={id: ID, score: Clicked}", False),
        ("tables.log.max_unreadable=0.5", False),
        ("impressions.join=[{table: ads, may_miss: true}]", False),
        ("train.threads=3", False),
        ("train.seed=1", True),
        ("model.name=fm", True),
        ("features.price.encode={bins: 4}", True),
    ],
)
def test_config_hash_depends_only_on_settings_that_affect_the_model(table, tmp_path, override, needs_retraining):
    spec_file = tmp_path / "shop.yaml"
    spec_file.write_text(SPEC)
    config_hashes = {
        TrainingJob(manifest=table, spec=load_spec(str(spec_file), overrides), splits=SPLITS, output="run").config_hash
        for overrides in ([], [override])
    }
    assert (len(config_hashes) == 2) == needs_retraining
