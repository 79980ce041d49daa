import re
from collections import Counter, defaultdict

import numpy as np
import pandas as pd
import pytest

from jobs.samples import avito
from jobs.samples.avito import vocabulary, write_avito
from tests.jobs.samples.helpers import compute_held_out_auc, compute_reference_auc, read_tsv

ROW_COUNT = 80_000
HEADERS = {
    "trainSearchStream": "SearchID AdID Position ObjectType HistCTR IsClick",
    "testSearchStream": "ID SearchID AdID Position ObjectType HistCTR",
    "SearchInfo": "SearchID SearchDate IPID UserID IsUserLoggedOn SearchQuery LocationID CategoryID SearchParams",
    "AdsInfo": "AdID LocationID CategoryID Params Price Title IsContext",
    "UserInfo": "UserID UserAgentID UserAgentOSID UserDeviceID UserAgentFamilyID",
    "Category": "CategoryID Level ParentCategoryID SubcategoryID",
    "Location": "LocationID Level RegionID CityID",
    "VisitsStream": "UserID IPID AdID ViewDate",
    "PhoneRequestsStream": "UserID IPID AdID PhoneRequestDate",
}


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(avito, "BLOCK_ROWS", 30_000)
        return write_avito(tmp_path_factory.mktemp("avito"), ROW_COUNT, seed=1)


@pytest.fixture(scope="module")
def tables(sample):
    return {name: read_tsv(f"{sample.folder}/{name}.tsv") for name in HEADERS}


def sum_word_effects(titles, effects):
    return titles.map(lambda title: sum(effects.get(word, 0) for word in title.strip('"').split()))


@pytest.fixture(scope="module")
def labelled_rows(tables):
    ads = tables["AdsInfo"].merge(tables["Category"], on="CategoryID")
    ads = ads.assign(
        appeal=sum_word_effects(ads.Title, vocabulary.CONDITIONS | vocabulary.OFFERS),
        satisfaction=sum_word_effects(ads.Title, vocabulary.SELLERS),
        log_price=np.log(pd.to_numeric(ads.Price)),
    )
    ads["relative_price"] = ads.log_price - ads.groupby("CategoryID").log_price.transform("mean")
    rows = tables["trainSearchStream"].merge(ads, on="AdID").merge(tables["SearchInfo"], on="SearchID")
    for column in ("appeal", "relative_price"):
        page = rows.groupby("SearchID")[column]
        rows[f"neighbor_{column}"] = (page.transform("sum") - rows[column]) / (page.transform("size") - 1).clip(1)
    rows = rows[rows.ObjectType == "3"].merge(tables["UserInfo"], on="UserID")
    return rows.assign(label=rows.IsClick.astype(int), day=rows.SearchDate.str[:10])


def test_tables_have_the_kaggle_columns_and_unique_keys(sample, tables):
    assert {name: " ".join(table.columns) for name, table in tables.items()} == HEADERS
    assert len(tables["trainSearchStream"]) == sample.rows == ROW_COUNT
    for name in ("testSearchStream", "SearchInfo", "AdsInfo", "UserInfo", "Category", "Location"):
        assert tables[name].iloc[:, 0].is_unique
    assert not tables["trainSearchStream"].duplicated(["SearchID", "Position"]).any()
    assert not tables["trainSearchStream"].duplicated(["SearchID", "AdID"]).any()
    assert tables["SearchInfo"].SearchDate.str.fullmatch(r"2015-0[45]-\d\d \d\d:\d\d:\d\d\.0").all()


def test_only_context_ads_have_labels(sample, tables):
    stream = tables["trainSearchStream"]
    context, other = stream[stream.ObjectType == "3"], stream[stream.ObjectType != "3"]
    assert (set(context.Position), set(other.Position)) == ({"1", "7"}, {"2", "6", "8"})
    assert set(other.IsClick) == set(other.HistCTR) == {""}
    assert context.HistCTR.str.fullmatch(r"0\.\d{6}").all()
    assert (len(context), context.IsClick.astype(int).mean()) == (sample.labelled_rows, pytest.approx(sample.ctr))
    assert sample.ctr == pytest.approx(0.1, rel=0.12)


def test_positions_and_times_are_unsorted_as_in_the_real_data(tables):
    stream = tables["trainSearchStream"][["SearchID", "Position"]].astype(int)
    searches = tables["SearchInfo"]
    assert stream.SearchID.is_monotonic_increasing
    assert (stream.groupby("SearchID").Position.diff() < 0).mean() > 0.2
    assert abs(searches.SearchDate.rank().corr(searches.SearchID.astype(int))) < 0.05
    assert searches.duplicated(["UserID", "SearchDate"]).sum() > 100


def test_users_and_ads_have_heavy_tails(tables):
    for ids in (tables["SearchInfo"].UserID, tables["trainSearchStream"].AdID):
        counts = ids.value_counts()
        assert counts.head(len(counts) // 10).sum() > 0.35 * len(ids)


def test_some_join_keys_are_unmatched_except_search_ids(tables):
    stream, searches, ads = tables["trainSearchStream"], tables["SearchInfo"], tables["AdsInfo"]
    assert stream.SearchID.isin(searches.SearchID).all()
    assert 0.9 < stream.AdID.isin(ads.AdID).mean() < 1
    assert 0.9 < searches.UserID.isin(tables["UserInfo"].UserID).mean() < 1
    assert 0.9 < searches.CategoryID.isin(tables["Category"].CategoryID).mean() < 1


def test_text_has_the_real_quoting_anomalies(tables):
    def has_match(column, pattern):
        return any(re.search(pattern, value) for value in column)

    for pattern in (r'^"[^"]+""\w+""[^"]+"$', r'^[^"]+\d"[^"]+$', r'^"\w+" ', "[а-я]"):
        assert has_match(tables["AdsInfo"].Title, pattern)
    for pattern in (r"1159:0\}", r":'\w+, \w+", r":'\w+'\w+'", "^$"):
        assert has_match(tables["AdsInfo"].Params, pattern)
    for pattern in (r"\{to:\d+, from:\d+\}", r"\['\w+', \w+'"):
        assert has_match(tables["SearchInfo"].SearchParams, pattern)


def test_test_pages_follow_the_training_days(tables):
    dates = tables["SearchInfo"].set_index("SearchID").SearchDate
    train, test = (dates[tables[name].SearchID] for name in ("trainSearchStream", "testSearchStream"))
    assert train.min() > "2015-04-25"
    assert train.max() < "2015-05-21" < test.min()
    assert set(train.index) | set(test.index) == set(dates.index)


def test_titles_and_page_neighbors_predict_the_label(labelled_rows):
    assert compute_reference_auc(labelled_rows.label, labelled_rows.appeal) > 0.56
    assert compute_reference_auc(labelled_rows.label, -labelled_rows.neighbor_appeal) > 0.62
    assert compute_reference_auc(labelled_rows.label, labelled_rows.neighbor_relative_price) > 0.54


def test_feature_interactions_predict_the_label(labelled_rows):
    best_single_auc = max(
        compute_held_out_auc(labelled_rows, [column]) for column in ("UserAgentOSID", "ParentCategoryID")
    )
    assert compute_held_out_auc(labelled_rows, ["UserAgentOSID", "ParentCategoryID"]) > best_single_auc + 0.02
    logged_on, anonymous = (labelled_rows[labelled_rows.IsUserLoggedOn == flag] for flag in "10")
    assert (
        compute_reference_auc(anonymous.label, anonymous.relative_price)
        < 0.47
        < 0.53
        < compute_reference_auc(logged_on.label, logged_on.relative_price)
    )


def compute_history_features(rows, reverse_time):
    """Summarize each row's user over the preceding days or, as a control, over the following days."""
    counts, satisfaction_sum, scores = defaultdict(Counter), Counter(), {}
    for _, day in sorted(rows.groupby("day"), key=lambda group: group[0], reverse=reverse_time):
        today = list(zip(day.index, day.UserID, day.ParentCategoryID, day.label, day.satisfaction, strict=True))
        for index, user, parent, _, _ in today:
            clicks, skips = counts[user, 1], counts[user, 0]
            scores[index] = {
                "affinity": clicks[parent] / (clicks.total() + 1),
                "fatigue": skips[parent] / (skips.total() + 1),
                "satisfaction_sum": satisfaction_sum[user] / (clicks.total() + 1),
            }
        for _, user, parent, label, satisfaction in today:
            counts[user, label][parent] += 1
            satisfaction_sum[user] += label * satisfaction
    return pd.DataFrame.from_dict(scores, orient="index").loc[rows.index]


def test_earlier_clicks_and_skips_affect_later_clicks(labelled_rows):
    past, future = (
        compute_history_features(labelled_rows, reverse_time=False),
        compute_history_features(labelled_rows, reverse_time=True),
    )
    assert compute_reference_auc(labelled_rows.label, past.affinity) > 0.6
    assert compute_reference_auc(labelled_rows.label, past.satisfaction_sum) > max(
        0.58, compute_reference_auc(labelled_rows.label, future.satisfaction_sum) + 0.02
    )
    # Affinity confounds fatigue, since users mostly see the categories they like, so control for it.
    never_clicked = past.affinity == 0
    assert compute_reference_auc(labelled_rows.label[never_clicked], -past.fatigue[never_clicked]) > 0.5


def test_hist_ctr_depends_on_the_ad_but_not_on_the_label(labelled_rows):
    log_hist_ctr = np.log(labelled_rows.HistCTR.astype(float))
    assert compute_reference_auc(labelled_rows.label, log_hist_ctr) > 0.53
    assert compute_reference_auc(
        labelled_rows.label, log_hist_ctr - log_hist_ctr.groupby(labelled_rows.AdID).transform("mean")
    ) == pytest.approx(0.5, abs=0.015)


def test_ctr_can_be_as_low_as_the_real_one(tmp_path):
    assert write_avito(tmp_path, 200_000, ctr=0.006).ctr == pytest.approx(0.006, rel=0.15)


def test_daily_files_contain_the_same_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(avito, "BLOCK_ROWS", 1_000)
    write_avito(tmp_path / "single", 2_500, days=3)
    write_avito(tmp_path / "daily", 2_500, days=3, daily=True)
    for name in HEADERS:
        single_file_lines = (tmp_path / f"single/{name}.tsv").read_text().splitlines()[1:]
        daily_files = [path.read_text().splitlines()[1:] for path in (tmp_path / "daily").glob(f"{name}*.tsv")]
        assert sorted(single_file_lines) == sorted(line for lines in daily_files for line in lines)
    stream, searches, visits = (
        read_tsv(tmp_path / f"daily/{name}-2015-04-26.tsv")
        for name in ("trainSearchStream", "SearchInfo", "VisitsStream")
    )
    assert set(stream.SearchID) == set(searches.SearchID)
    assert set(searches.SearchDate.str[:10]) == set(visits.ViewDate.str[:10]) == {"2015-04-26"}
