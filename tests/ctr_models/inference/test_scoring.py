import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from ctr_models.bundle import load_bundle, read_bundle_info
from ctr_models.common.threads import limit_threads
from ctr_models.inference.batch_prediction import predict_batches
from schemas.errors import UserError
from tests.runs import train_job
from tests.tables import make_rows, make_table, replace_columns

ROWS, ITEMS = make_rows(12, seed=1)
ID_LIST_TYPE, NUMBER_LIST_TYPE = pa.list_(pa.int64()), pa.list_(pa.float32())


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    table = make_table(tmp_path_factory.mktemp("table"), 3000, signals=["ad", "price"])
    models = ["deepfm", "dcin-pooling", "dcin-attention", "tafm"]
    return {
        name: train_job(table, tmp_path_factory.mktemp(name), model={"name": name, "size": 4}).output for name in models
    }


@pytest.mark.parametrize("name", ["deepfm", "dcin-attention", "tafm"])
def test_unseen_ids_and_extreme_numbers_get_finite_scores(bundles, name):
    unseen_ids = [12345, -1, -(2**63), 2**63 - 1, 0, None]
    rows = replace_columns(
        pa.concat_tables([ROWS.slice(0, 1)] * 6).drop_columns("label"),
        ad=unseen_ids,
        user=pa.nulls(6),
        tags=pa.array([[value] for value in unseen_ids], ID_LIST_TYPE),
        title=pa.array([[value] for value in unseen_ids], ID_LIST_TYPE),
    )
    scorer = load_bundle(bundles[name])
    scores = scorer.score(rows, ITEMS)
    assert scores[:5] == pytest.approx(scores[0], rel=1e-5)  # All unseen ids share one embedding.
    assert scores[5] != pytest.approx(scores[0], rel=1e-5)  # A null id has a different one.
    extreme_rows = replace_columns(
        rows, price=[np.nan, np.inf, -np.inf, -5, 1e30, None], title=pa.nulls(6), tags=pa.nulls(6)
    )
    assert (np.abs(np.r_[scores, scorer.score(extreme_rows, ITEMS)] - 0.5) < 0.5).all()


@pytest.mark.parametrize("name", ["dcin-pooling", "dcin-attention", "tafm"])
@pytest.mark.parametrize("max_length", [5, 50])
def test_score_is_independent_of_sequence_lengths_in_the_batch(bundles, name, max_length):
    lengths, version, word = [0, 2, max_length], ITEMS["_version"][0].as_py(), ITEMS["title"][0][0].as_py()
    rows = replace_columns(
        ROWS.slice(0, 3),
        _context_clicked=pa.array([[version] * length for length in lengths], ID_LIST_TYPE),
        _context_clicked_price=pa.array([[9.0] * length for length in lengths], NUMBER_LIST_TYPE),
        title=pa.array([[word] * length for length in lengths], ID_LIST_TYPE),
    )
    scorer = load_bundle(bundles[name])
    single_row_scores = [scorer.score(rows.slice(index, 1), ITEMS)[0] for index in range(3)]
    assert scorer.score(rows, ITEMS) == pytest.approx(single_row_scores, rel=1e-5)


def test_every_stored_row_is_scored_with_its_key(bundles, tmp_path):
    table = make_table(tmp_path, 20_000, days=2, unlabelled=0.5, row_group_size=7000)
    scorer = load_bundle(bundles["dcin-pooling"])
    predictions = pa.concat_tables(predict_batches(scorer, table, None, ["id"])).sort_by("id")
    rows, items = make_rows(20_000, days=2, unlabelled=0.5)
    assert predictions["id"].equals(rows["id"])
    np.testing.assert_allclose(predictions["score"], scorer.score(rows, items), rtol=1e-5)
    assert len(scorer.score(rows.slice(0, 0), items)) == 0


@pytest.mark.parametrize(
    ("rows", "items", "message"),
    [
        (ROWS.drop_columns("site"), ITEMS, "rows lack columns that the model reads: site"),
        (ROWS, ITEMS.drop_columns("title"), "items lack columns that the model reads: title"),
        (ROWS, None, "not among the items"),
        (replace_columns(ROWS, ad=["a"] * 12), ITEMS, "'ad' has type string. Expected int64 hashes"),
        (replace_columns(ROWS, ad=[3.0] * 12), ITEMS, "'ad' has type double. Expected int64 hashes"),
        (replace_columns(ROWS, price=["3"] * 12), ITEMS, "'price' has type string. Expected floats"),
        (replace_columns(ROWS, tags=[["a"]] * 12), ITEMS, "'tags' has type list<item: string>. Expected lists of"),
        (replace_columns(ROWS, ad=[None, *range(10**10, 10**10 + 11)]), ITEMS, "'ad' has raw ids, such as 10000000000"),
        (replace_columns(ROWS[:1], site=[7]), ITEMS, "'site' has raw ids, such as 7"),
        (replace_columns(ROWS, title=[[1, 2]] * 12), ITEMS, "'title' has raw ids"),
        (ROWS, replace_columns(ITEMS, ad=list(range(len(ITEMS)))), "'ad' has raw ids"),
        (ROWS.append_column("ad", ROWS["ad"]), ITEMS, "several columns named 'ad'"),
    ],
)
def test_invalid_rows_or_items_are_rejected(bundles, rows, items, message):
    with pytest.raises(UserError, match=message):
        load_bundle(bundles["dcin-pooling"]).score(rows, items)


def test_rows_with_only_the_models_columns_and_equivalent_types_are_accepted(bundles):
    scorer = load_bundle(bundles["dcin-pooling"])
    rows = replace_columns(
        ROWS.select(scorer.model.columns),
        ad=ROWS["ad"].dictionary_encode(),
        title=ROWS["title"].cast(pa.large_list(pa.int64())),
    )
    np.testing.assert_array_equal(scorer.score(rows, ITEMS), scorer.score(ROWS, ITEMS))


@pytest.mark.parametrize("name", ["deepfm", "dcin-attention", "tafm"])
def test_single_threaded_scorer_matches_the_default(bundles, name):
    rows, items = make_rows(600, seed=2)
    actual = load_bundle(bundles[name], single_threaded=True).score(rows, items)
    np.testing.assert_allclose(actual, load_bundle(bundles[name]).score(rows, items), atol=1e-6, rtol=0)


def test_model_without_ids_rejects_rows_without_the_time_column(tmp_path):
    model = {"name": "gbdt", "trees": 2, "features": ["price"]}
    scorer = load_bundle(train_job(make_table(tmp_path / "table", 600), tmp_path / "bundle", model=model).output)
    np.testing.assert_array_equal(scorer.score(ROWS), scorer.score(ROWS.select(["price"])))
    with pytest.raises(UserError, match="lack the column '_time'"):
        scorer.score(ROWS.select(["id", "price"]))


@pytest.fixture
def bundle_copy(bundles, tmp_path):
    return Path(shutil.copytree(bundles["deepfm"], tmp_path / "bundle_copy"))


def test_copied_bundle_is_data_only_and_scores_without_spark_or_the_trainer(bundles, bundle_copy):
    assert {path.suffix for path in bundle_copy.rglob("*") if path.is_file()} == {".json", ".safetensors"}
    program = """
import sys
sys.modules.update(dict.fromkeys(["pyspark", "deltalake", "mlflow", "horovod", "jobs"]))
sys.modules.update(dict.fromkeys(["ctr_models.training", "ctr_models.distributed", "ctr_models.classic"]))
from ctr_models.bundle import load_bundle
from tests.tables import make_rows
print(load_bundle(sys.argv[1]).score(make_rows(12, seed=1)[0]).tolist())
"""
    output = subprocess.check_output([sys.executable, "-c", program, bundle_copy], cwd=Path(__file__).parents[3])
    assert json.loads(output) == pytest.approx(load_bundle(bundles["deepfm"]).score(ROWS))


@pytest.mark.parametrize("file_name", ["bundle.json", "encoder.json"])
def test_unknown_format_version_is_rejected(bundle_copy, file_name):
    (bundle_copy / "bundle.json").write_bytes(
        read_bundle_info(bundle_copy).model_copy(update={"checksums": {}}).to_json()
    )
    (bundle_copy / file_name).write_text(json.dumps(json.loads((bundle_copy / file_name).read_text()) | {"format": 99}))
    with pytest.raises(UserError, match=f"{file_name} has format 99"):
        load_bundle(bundle_copy)


@pytest.mark.parametrize("pattern", ["weights/*/fields/*", "weights/*/network.*", "vocabularies.*", "encoder.json"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-9])])
def test_incomplete_copy_is_rejected(bundle_copy, pattern, damage):
    damage(next(bundle_copy.glob(pattern)))
    with pytest.raises(UserError, match="Copy the complete bundle"):
        load_bundle(bundle_copy)


@pytest.mark.parametrize("name", ["deepfm", "dcin-attention", "tafm"])
def test_parallel_batches_match_sequential_batches_without_kernels(bundles, name, monkeypatch):
    scorer, (rows, items) = load_bundle(bundles[name]), make_rows(1700, seed=2)
    with limit_threads(3):
        actual = scorer.score(rows, items)
    monkeypatch.setattr("ctr_models.inference.network._MAX_BATCH_THREADS", 0)
    monkeypatch.setattr("ctr_models.kernels.dispatch.CPU_KERNELS_ENABLED", False)
    np.testing.assert_allclose(actual, scorer.score(rows, items), atol=1e-6, rtol=0)
