import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from pyarrow import fs

from ctr_models.common import files
from jobs.engines.selection import use_engine
from jobs.feature_table.aggregations.selection import open_index
from jobs.feature_table.builder import build_features
from jobs.serving import exporter, request_features
from jobs.serving.export_record import load_export_record
from jobs.serving.exporter import export_model
from jobs.serving.ranker import Ranker
from jobs.storage.store import Store
from jobs.training.runs import get_latest_bundle
from schemas.errors import UserError
from tests.commands import run_clickmill
from tests.jobs.feature_table.random_logs import SPEC, get_date, make_random_log, make_spec
from tests.jobs.serving.exports import QUICK_TRAINING, assert_same_scores, make_request, train_and_export
from tests.jobs.storage.conftest import s3  # noqa: F401
from tests.release.archive import unpack_release
from tests.shop import ShopProject, make_impressions


def set_position(shop, position):
    """Return another spec for the same model, so that an export is not up to date."""
    return shop.spec.model_copy(update={"features": make_spec(f"features.position.serve_as={position}").features})


def test_command_lists_columns_and_slate_dependencies(shop, tmp_path):
    (tmp_path / "shop.yaml").write_text(SPEC)
    arguments = ["export", tmp_path / "shop.yaml", "--store", shop.store.root, "--output", tmp_path / "export"]
    result = run_clickmill(*arguments, "--json").json
    assert result["valid_until"] == "2024-03-02T00:00:00Z"
    required = {column["name"] for column in result["input_columns"] if column["is_required"]}
    assert required == {"view", "ad", "slot", "viewer", "at", "paid", "query"}
    optional = {column["name"] for column in result["input_columns"]} - required
    assert optional == {"title", "section", "topics", "topic_scores", "price", "embedding"}
    assert {"position", "page_size", "cost_rank", "ad_ctr_ratio", "_context_page"} <= result[
        "slate_dependencies"
    ].keys()
    assert not {"cost", "ad_id", "_context_clicked"} & result["slate_dependencies"].keys()

    record = load_export_record(str(tmp_path / "export"))
    assert "page_size counts the items on the page" in run_clickmill(*arguments).text
    assert load_export_record(str(tmp_path / "export")) == record


def test_export_needs_no_store_and_detects_damage(shop, tmp_path):
    shutil.copytree(shop.directory / "export", tmp_path / "copy")
    (shop.directory / "store").rename(tmp_path / "store")
    try:
        scores = Ranker.load(tmp_path / "copy").score(*make_request())
    finally:
        (tmp_path / "store").rename(shop.directory / "store")
    np.testing.assert_array_equal(scores, shop.ranker.score(*make_request()))

    record = load_export_record(str(tmp_path / "copy"))
    paths = [tmp_path / "copy" / record.generation / record.tables[name][1] for name in ("ad_ctr", "viewer_ctr")]
    content = paths[0].read_bytes()
    paths[0].write_bytes(content[:-20])
    with pytest.raises(UserError, match="damaged"):
        Ranker.load(tmp_path / "copy")
    paths[0].unlink()
    with pytest.raises(UserError, match="damaged"):
        Ranker.load(tmp_path / "copy")
    paths[0].write_bytes(content)
    record.sample_scores = [score and score + 1e-3 for score in record.sample_scores]
    (tmp_path / "copy/export.json").write_bytes(record.to_json())
    with pytest.raises(UserError, match=r"sample requests differ by 0\.001"):
        Ranker.load(tmp_path / "copy")
    with pytest.raises(UserError, match="no export at"):
        Ranker.load(tmp_path)


def test_export_is_replaced_while_it_is_loaded_and_served(shop, tmp_path):
    (tmp_path / "notes.txt").write_text("kept")
    export_model(shop.spec, shop.store, tmp_path)
    first_ranker = Ranker.load(tmp_path)
    expected = first_ranker.score(*make_request())
    assert first_ranker.is_current()
    with ThreadPoolExecutor(1) as pool:
        export = pool.submit(export_model, set_position(shop, 0), shop.store, tmp_path)
        while not export.done():
            assert len(Ranker.load(tmp_path).score(*make_request())) == 4
        export.result()
    assert not first_ranker.is_current()
    np.testing.assert_array_equal(first_ranker.score(*make_request()), expected)
    assert (Ranker.load(tmp_path).score(*make_request()) != expected).any()
    assert (len(list(tmp_path.glob("generation-*"))), (tmp_path / "notes.txt").read_text()) == (1, "kept")


def test_load_starts_again_if_its_generation_is_deleted(shop, tmp_path, monkeypatch):
    export_model(shop.spec, shop.store, tmp_path)

    def export_and_map(*arguments):
        monkeypatch.undo()
        export_model(set_position(shop, 0), shop.store, tmp_path)
        return request_features.MappedTable(*arguments)

    monkeypatch.setattr(request_features, "MappedTable", export_and_map)
    assert Ranker.load(tmp_path).is_current()


def test_export_whose_features_differ_is_refused_and_the_old_one_stays(shop, tmp_path, monkeypatch):
    shutil.copytree(shop.directory / "export", tmp_path, dirs_exist_ok=True)
    paths = sorted(tmp_path.rglob("*"))

    def make_wrong_index(aggregator, totals):
        return open_index(aggregator, totals | {"last": totals["last"] - 10**6} if "last" in totals else totals)

    monkeypatch.setattr(request_features, "open_index", make_wrong_index)
    with pytest.raises(UserError, match=r"for view=\d+, ad=.*different values of 'ad_ctr_since_last'"):
        exporter.export_model(set_position(shop, 0), shop.store, tmp_path)
    assert sorted(tmp_path.rglob("*")) == paths

    (tmp_path / "export.json").write_text('{"format": 999}')
    with pytest.raises(UserError, match="different values"):
        exporter.export_model(shop.spec, shop.store, tmp_path)
    assert sorted(tmp_path.rglob("*")) == paths


def test_export_from_another_store_with_equal_version_numbers_is_not_skipped(shop, tmp_path):
    shutil.copytree(shop.directory / "export", tmp_path / "export")
    store = Store(str(tmp_path / "store"))
    build_features(shop.spec, make_random_log(3).write_files(tmp_path / "data"), store, get_date(3))
    export_model(shop.spec, store, tmp_path / "export", get_latest_bundle(shop.spec, shop.store))
    assert (Ranker.load(tmp_path / "export").score(*make_request()) != shop.ranker.score(*make_request())).all()


def test_export_of_a_release_store_gives_its_stored_scores(tmp_path):
    release = unpack_release(tmp_path)
    assert export_model(release.load_spec(), release.store, tmp_path / "export").version == 2
    rows = pd.read_csv(release.root / "requests.csv")
    scores = Ranker.load(tmp_path / "export").score_pages(rows)
    assert_same_scores(rows, scores, release.read_expected("scores_version_2").to_pandas())


def test_serve_as_makes_the_position_unnecessary(tmp_path):
    shop = ShopProject(tmp_path)
    for day_index in range(2):
        shop.write_day(day_index)
    overrides = ["model={name: fm, features: [advert, position, slot_ctr]}", "features.slot_ctr={feedback: [ad, slot]}"]
    logged = train_and_export(shop.load_spec(*overrides), shop.data_directory, shop.store, tmp_path / "logged")
    result = export_model(shop.load_spec(*overrides, "features.position.serve_as=2"), shop.store, tmp_path / "fixed")
    assert (result.slate_dependencies, "slot" in [column.name for column in result.input_columns]) == ({}, False)
    rows = make_impressions(2, page_count=5)
    expected = logged.score_pages(rows.assign(slot=2))
    assert (logged.score_pages(rows) != expected).any()
    for request in (rows, rows.drop(columns="slot")):
        np.testing.assert_array_equal(Ranker.load(tmp_path / "fixed").score_pages(request), expected)


def test_expression_that_needs_spark_is_precomputed_or_refused_by_name(tmp_path):
    overrides = ["features.title_sound={category: soundex(title)}", "features.query_sound={category: soundex(query)}"]
    store, data_directory = Store(str(tmp_path / "store")), make_random_log(5).write_files(tmp_path / "data")
    spec = make_spec(*overrides, QUICK_TRAINING, "model={name: fm}")
    with pytest.raises(UserError, match=r"features.query_sound: .* on 'query' without Spark: .*soundex"):
        train_and_export(spec, data_directory, store, tmp_path / "export", get_date(3))
    assert not list(tmp_path.glob("export/generation-*"))

    spec = make_spec(*overrides, QUICK_TRAINING, "model={name: fm, features: [title_sound, ad_ctr]}")
    with use_engine("spark"):
        train_and_export(spec, data_directory, store, tmp_path / "export", get_date(3))
    with use_engine("embedded"):
        ranker, (page, candidates) = Ranker.load(tmp_path / "export"), make_request()
        assert pd.Series(ranker.score(page, candidates)).between(0, 1).all()
        with pytest.raises(UserError, match=r"features.title_sound: .* on 'title'"):
            ranker.score(page, candidates | {"title": list("abcd")})


def test_export_to_s3_can_be_downloaded_and_loaded(shop, s3, tmp_path):  # noqa: F811
    for spec in (set_position(shop, 0), shop.spec):
        export_model(spec, shop.store, f"{s3.url}/export")
    with pytest.raises(UserError, match="Download the export"):
        Ranker.load(f"{s3.url}/export")
    filesystem, path = files.resolve_location(f"{s3.url}/export")
    fs.copy_files(path, str(tmp_path), filesystem, use_threads=False)
    assert len(list(tmp_path.glob("generation-*"))) == 1
    np.testing.assert_array_equal(Ranker.load(tmp_path).score(*make_request()), shop.ranker.score(*make_request()))
