"""The methods of `Project`, compared with the command line."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from datetime import datetime
from html.parser import HTMLParser
from pathlib import Path
from threading import Barrier

import pandas as pd
import pytest

import clickmill
from clickmill import UserError
from jobs.engines.selection import prefers_spark, use_engine
from tests.commands import run_clickmill
from tests.manual import read_code_blocks
from tests.shop import ShopProject, get_date, make_impressions

IMPORT_CHECKS = """
import logging, os, sys
environment = dict(os.environ)
import clickmill
assert not {"numpy", "pyarrow", "pydantic"} & sys.modules.keys()
assert clickmill.Ranker.load
assert not {"pyspark", "delta", "deltalake", "mlflow"} & sys.modules.keys()
assert os.environ == environment, os.environ.items() - environment.items()
assert not logging.getLogger().handlers + logging.getLogger("clickmill").handlers
"""


def parse_tags(html):
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda name, attributes: tags.append((name, dict(attributes)))
    parser.feed(html)
    return tags


def assert_embeds_report(result, report_path):
    [(name, attributes)] = parse_tags(result._repr_html_())
    assert (name, attributes["sandbox"]) == ("iframe", None)
    assert attributes["srcdoc"] == Path(report_path).read_text()


def test_reports_are_displayed_in_an_isolated_frame(trained_project):
    project, evaluation = trained_project
    assert_embeds_report(evaluation, evaluation.report_path)
    assert list(evaluation.metrics.by) == ["position"]
    screening = project.screen(rows=300)
    assert screening.rows == 300
    assert_embeds_report(screening, screening.report)
    comparison = project.compare("lr", vary={"train.epochs": [1, 2]}, seeds=1)
    assert {result.name for result in comparison.ranking} == {"lr train.epochs=1", "lr train.epochs=2"}
    assert_embeds_report(comparison, comparison.report_path)


def test_tuned_settings_are_overrides_that_reproduce_the_best_trial(trained_project):
    project = trained_project[0].with_overrides({"name": "tuned"})
    result = project.tune(2, model="lr", search={"model.l2": {"low": 1e-5, "high": 1.0, "log": True}})
    assert project.with_overrides(result.settings).train().valid.logloss == result.best.logloss


def test_explained_score_is_the_evaluated_one(trained_project):
    project, evaluation = trained_project
    row = pd.read_parquet(evaluation.predictions_path).iloc[0]
    assert project.explain(row[["view", "ad"]].to_dict()).score == pytest.approx(row["score"], abs=1e-6)


def test_registry_methods_and_shadow_scores_match_the_command_line(tmp_path):
    shop = ShopProject(tmp_path)
    for day_index in range(3):
        shop.write_day(day_index, make_impressions(day_index, 200))
    project = clickmill.Project(Path(shop.spec_file), data=tmp_path / "data", store=tmp_path / "store")
    project = project.with_overrides(["refresh.export=false"])
    assert project.check_arrival("2024-03-03")
    assert "no done" in project.check_arrival(get_date(2), marker="done").reason.replace(f"{project.data}/", "")
    result = project.refresh(datetime(2024, 3, 3, 12), model="lr")
    assert (result.promoted, result.champion) == (True, 1)
    bundle = project.with_overrides({"train.epochs": 1}).train(model="lr").bundle
    assert asdict(project.rollback(to=1, hold=True)) == {"champion": 1, "held": True}
    with pytest.raises(UserError, match="pinned"):
        project.promote(Path(bundle))
    assert project.promote(bundle, force=True).champion == 2
    assert (
        asdict(project.get_status()) == run_clickmill("status", shop.spec_file, "--store", project.store, "--json").json
    )

    pages = make_impressions(3, 2)
    pages.to_parquet(tmp_path / "pages.parquet")
    first_bundle, scores = project.get_status().versions[0].bundle, []
    for options, expected in [
        ({}, {"bundle": bundle, "champion": 2, "version": 2}),
        ({"version": 1}, {"bundle": first_bundle, "champion": None, "version": 1}),
        ({"bundle": first_bundle}, {"bundle": first_bundle, "champion": None, "version": None}),
    ]:
        arguments = [f"--input={tmp_path}/pages.parquet", f"--output={tmp_path}/scores.csv", "--json"]
        arguments += [f"--{name}={value}" for name, value in options.items()]
        assert run_clickmill("score", *shop.cli_arguments, *arguments).json.items() >= expected.items()
        scores.append(pages.merge(pd.read_csv(tmp_path / "scores.csv"))["score"].tolist())
        assert project.score(pages, **options)["score"].tolist() == pytest.approx(scores[-1])
    assert scores[0] != scores[1] == scores[2]

    (tmp_path / "data").rename(tmp_path / "moved")
    assert project.rebind(data=tmp_path / "moved").data == project.data == str(tmp_path / "moved")
    assert project.score_file(tmp_path / "pages.parquet", tmp_path / "scores.csv", version=1).rows == 6


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("refresh", {"day": "5 March"}, "day is '5 March'"),
        ("refresh", {"day": "2024-03-04", "step": "gates"}, "Did you mean 'gate'"),
        ("train", {"workers": 0}, "--workers is 0"),
        ("train", {"model": "lrr"}, "lrr"),
        ("evaluate", {"threshold": 2}, "--threshold is 2"),
        ("screen", {"rows": 1}, "--rows is 1"),
        ("compare", {"models": "lr", "seeds": 0}, "--seeds is 0"),
        ("tune", {"trials": 0}, "--trials is 0"),
        ("retract", {"table": "shown"}, "either --file or --day"),
        ("with_overrides", {"overrides": {"train.epoch": 1}}, "Did you mean 'epochs'"),
    ],
)
def test_invalid_arguments_raise_user_error(method, arguments, message, trained_project):
    with pytest.raises(UserError, match=message):
        getattr(trained_project[0], method)(**arguments)


def test_each_thread_has_its_own_engine():
    barrier = Barrier(2)

    def check_engine(name):
        with use_engine(name):
            barrier.wait()
            is_spark = prefers_spark()
            barrier.wait()
        return is_spark

    with ThreadPoolExecutor(2) as executor:
        assert list(executor.map(check_engine, ["spark", "embedded"])) == [True, False]


def test_every_public_name_resolves():
    assert all(callable(getattr(clickmill, name)) for name in clickmill.__all__)


def test_every_name_in_the_manual_is_public():
    repository = Path(__file__).parents[2]
    pages = [repository / "README.md", *repository.glob("docs/*.md")]
    names = {name for page in pages for name in re.findall(r"\bclickmill\.(\w+)", page.read_text())}
    assert "StaleExportError" in names
    assert names <= set(clickmill.__all__)


def test_manual_runs_as_a_script_without_a_main_guard(tmp_path):
    blocks = [block for block in read_code_blocks("python.md", "python") if "spark" not in block]
    (tmp_path / "example.py").write_text(
        "".join([IMPORT_CHECKS, *blocks, "assert 'jobs.engines.spark' not in sys.modules"])
    )
    path = {"PYTHONPATH": str(Path(clickmill.__file__).parents[1]), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "example.py"]
    process = subprocess.run(command, cwd=tmp_path, env=os.environ | path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
