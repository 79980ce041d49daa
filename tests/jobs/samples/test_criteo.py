import pandas as pd
import pytest

from jobs.samples import criteo
from tests.jobs.samples.helpers import compute_held_out_auc, compute_reference_auc, read_tsv

NUMERIC_COLUMNS, TOKEN_COLUMNS = [f"I{n}" for n in range(1, 14)], [f"C{n}" for n in range(1, 27)]


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(criteo, "BLOCK_ROWS", 7_000)
        sample = criteo.write_criteo(tmp_path_factory.mktemp("criteo"), 20_000)
    return read_tsv(f"{sample.folder}/train.txt", ["label", *NUMERIC_COLUMNS, *TOKEN_COLUMNS]).astype({"label": int})


def test_fields_match_the_real_formats_and_missing_rates(rows):
    assert len(rows) == 20_000
    assert rows.label.mean() == pytest.approx(0.256, abs=0.015)
    assert all(rows[name].str.fullmatch(r"(-?\d+)?").all() for name in NUMERIC_COLUMNS)
    assert all(rows[name].str.fullmatch("([0-9a-f]{8})?").all() for name in TOKEN_COLUMNS)
    assert list((rows[["I1", "I2", "I12", "C1", "C22"]] == "").mean()) == pytest.approx(
        [0.45, 0, 0.77, 0, 0.76], abs=0.02
    )
    assert rows.I2.astype(int).min() == -2
    assert rows.C9.nunique() == 3
    assert rows.C3.nunique() > 5_000


def test_numbers_tokens_and_token_pairs_predict_the_label(rows):
    assert compute_reference_auc(rows.label, pd.to_numeric(rows.I7)) > 0.55
    assert compute_held_out_auc(rows, ["C14"]) > 0.55
    assert (
        compute_held_out_auc(rows, ["C9", "C6"])
        > max(compute_held_out_auc(rows, [name]) for name in ("C9", "C6")) + 0.04
    )
