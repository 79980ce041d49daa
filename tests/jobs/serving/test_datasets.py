"""The Ranker's scores for the next day's pages equal those of `clickmill score`. The rows are generated."""

from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from jobs.samples.avito import write_avito
from jobs.samples.zhihu import write_zhihu
from jobs.storage.store import Store
from schemas.loading import load_spec
from tests.jobs.feature_table.random_logs import CLICK_TABLE_OVERRIDES, SPEC, START, make_random_log
from tests.jobs.serving.exports import (
    QUICK_TRAINING,
    assert_same_scores,
    score_in_batch,
    score_page,
    train_and_export,
)


@dataclass
class Dataset:
    spec_name: str
    overrides: list
    input_path: Path
    rows: pd.DataFrame
    page_columns: list
    shared_columns: list


def write_avito_dataset(directory):
    """A request brings its row of `searches`, as a live one must."""
    write_avito(str(directory / "data"), rows=4_000, days=4)
    input_path = directory / "data/testSearchStream.tsv"
    searches = pd.read_csv(directory / "data/SearchInfo.tsv", sep="\t")
    rows = pd.read_csv(input_path, sep="\t").merge(searches, on="SearchID")
    return Dataset("avito", [], input_path, rows, ["SearchID"], list(searches))


def write_zhihu_dataset(directory):
    write_zhihu(str(directory / "data"), rows=2_000, days=12)
    log_path, input_path = directory / "data/invite_info_0926.txt", directory / "input.txt"
    log = pd.read_csv(log_path, sep="\t", names=["question_id", "member_id", "invited", "answered"])
    is_last_day = log["invited"].str[:5] == log["invited"].str[:5].max()
    log[~is_last_day].to_csv(log_path, sep="\t", header=False, index=False)
    log[is_last_day].to_csv(input_path, sep="\t", header=False, index=False)
    page_columns = ["member_id", "invited"]
    return Dataset("zhihu", [], input_path, log[is_last_day], page_columns, page_columns)


def write_kuairand_dataset(directory):
    rng, row_count, first_time = np.random.default_rng(0), 2_000, 1_650_412_800_000
    log = pd.DataFrame(
        {name: rng.integers(count, size=row_count) for name, count in [("user_id", 22), ("video_id", 45)]}
    )
    log["time_ms"] = first_time + 3_600_000 * np.sort(rng.integers(7 * 24, size=row_count))
    log = log.assign(tab=rng.integers(3, size=row_count), duration_ms=1_000 * (5 + log["video_id"]))
    log["long_view"] = (rng.random(row_count) < (log["video_id"] % 5 + 1) / 7).astype(int)
    outcomes = {name: rng.integers(2, size=row_count) for name in ("is_click", "is_like", "is_profile_enter")}
    outcomes |= {name: rng.integers(30_000, size=row_count) for name in ("play_time_ms", "comment_stay_time")}
    (directory / "data").mkdir()
    is_last_day = log["time_ms"] >= first_time + 6 * 86_400_000
    log.assign(**outcomes)[~is_last_day].to_csv(directory / "data/log_standard_4.csv", index=False)
    log[is_last_day].to_csv(directory / "input.csv", index=False)
    tables = load_spec("kuairand").tables
    for name, key, key_count in [("users", "user_id", 20), ("videos", "video_id", 40)]:
        rows = pd.DataFrame({column: rng.integers(4, size=key_count) for column in tables[name].columns})
        rows = rows.assign(**{key: range(key_count)}, tag=rng.choice(["39,68", "7", None], key_count))
        rows.to_csv(directory / "data" / tables[name].path, index=False)
    rows = log[is_last_day].assign(row=np.arange(1, is_last_day.sum() + 1))
    return Dataset("kuairand", [], directory / "input.csv", rows, ["user_id", "time_ms"], ["user_id", "time_ms"])


def write_click_table_dataset(directory):
    """The last day's pages see the clicks of windows that were open at midnight."""
    log = make_random_log(3, page_count=300)
    # These clicks show that the click table is complete until midnight.
    log.clicks += [{"view": -index, "ad": 7, "at": START + timedelta(days=4, seconds=-index)} for index in range(1, 6)]
    log.write_files(directory / "data", day_indices=range(4))
    log.write_files(directory / "input", day_indices=[4])
    (directory / "shop.yaml").write_text(SPEC)
    input_path = directory / "input/impressions-4.parquet"
    rows = pd.read_parquet(input_path)
    return Dataset(
        str(directory / "shop.yaml"), [*CLICK_TABLE_OVERRIDES], input_path, rows, ["view"], ["viewer", "query"]
    )


@pytest.fixture(
    scope="module", params=[write_avito_dataset, write_zhihu_dataset, write_kuairand_dataset, write_click_table_dataset]
)
def dataset(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("dataset")
    return directory, request.param(directory)


@pytest.mark.parametrize("model", ["blend", "dcin-attention", "tafm"])
def test_ranker_matches_batch_scores(dataset, model, tmp_path):
    directory, dataset = dataset
    overrides = [*dataset.overrides, f"model={{name: {model}}}", QUICK_TRAINING]
    if model == "tafm" and dataset.spec_name == "kuairand":
        overrides.append("features.tag_words={text: tag}")  # TAFM needs a text.
    spec, store = load_spec(dataset.spec_name, overrides), Store(str(directory / "store"))
    ranker = train_and_export(spec, directory / "data", store, tmp_path / "export")
    arguments = [dataset.spec_name, "--data", directory / "data", "--store", store.root]
    expected = score_in_batch([*arguments, *(f"--set={text}" for text in overrides)], dataset.input_path, tmp_path)

    scores = ranker.score_pages(dataset.rows)
    assert_same_scores(dataset.rows, scores, expected)
    pages = sorted(dataset.rows.groupby(dataset.page_columns).indices.values(), key=len, reverse=True)
    for indices in pages[:15]:
        page_scores = score_page(ranker, dataset.rows.iloc[indices], dataset.shared_columns)
        np.testing.assert_allclose(page_scores, scores[indices], rtol=0, atol=1e-6)
