import pytest

from schemas.errors import UserError
from tests.jobs.feature_table.random_logs import make_random_log, make_spec, read_table

DERIVE = "tables.impressions.derive={seconds: 'click * view / 8', share: 'if(view % 3 = 0, null, view / 10000)'}"


def test_outcomes_weights_and_baseline_are_stored_for_labelled_rows(build_table, tmp_path):
    log = make_random_log(0, page_count=40)
    log.write_files(tmp_path / "data")
    overrides = ["impressions.outcomes=seconds", "impressions.weight=4 * share", "impressions.baseline=share"]
    manifest = build_table(make_spec(DERIVE, "impressions.known_before=view", *overrides))
    assert (manifest.outcomes, manifest.has_weights, manifest.has_baseline) == (["seconds"], True, True)
    for (view, _), row in read_table(manifest).items():
        actual = [row[name] for name in ("_outcome_seconds", "_weight", "_baseline")]
        share = view / 10_000 if view % 3 else None
        expected = [None] * 3 if row["label"] is None else [row["label"] * view / 8, 4 * share if share else 1, share]
        assert actual == pytest.approx(expected)


@pytest.mark.parametrize("override", ["impressions.weight=-1 - view", "impressions.baseline=2 + view"])
def test_value_out_of_range_is_refused(build_table, tmp_path, override):
    make_random_log(0, page_count=10).write_files(tmp_path / "data")
    with pytest.raises(UserError, match=f"{override.partition('=')[0]}: .* has the value"):
        build_table(make_spec(override))
