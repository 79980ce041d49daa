"""The features step of a refresh, from raw files to the quarantined days."""

from pathlib import Path

import numpy as np
import pandas as pd

from jobs.feature_table.builder import build_features
from jobs.refreshing.steps import DailyRefresh
from jobs.storage.quarantine import load_quarantined_days
from schemas.timing import to_epoch_day
from tests.jobs.refreshing.helpers import count_labels
from tests.shop import ShopProject, get_date, make_impressions

# Without history features, a build has the fewest Spark stages.
MINIMAL_OVERRIDES = "features={advert: {category: ad}}", "contexts={}", "model={name: lr}"


def refresh_features(shop, spec, index, accept=False):
    """Run the features step for day `index`, and return the reason codes of each quarantined day by index."""
    DailyRefresh(spec, shop.store, get_date(index), False).run_features_step(shop.data_directory, accept)
    quarantined = load_quarantined_days(shop.store, spec)
    return {day - to_epoch_day(get_date(0)): validation.reasons for day, validation in quarantined.items()}


def get_quarantine_message(shop, spec, index):
    return load_quarantined_days(shop.store, spec)[to_epoch_day(get_date(index))].fault


def make_late_rows(index):
    timestamp = pd.Timestamp(get_date(index)) + pd.Timedelta(hours=23)
    return make_impressions(0).head(3).assign(view=f"late-{index}", at=timestamp)


def test_accepted_day_stays_accepted_after_late_rows_and_other_specs(tmp_path):
    shop = ShopProject(tmp_path)
    spec, other_spec = (
        shop.load_spec(*MINIMAL_OVERRIDES),
        shop.load_spec(*MINIMAL_OVERRIDES, "name=copy", "refresh.least_volume=0"),
    )
    shop.write_day("misdated", pd.concat([make_late_rows(-9), make_late_rows(-2)]))
    for index in range(7):
        shop.write_day(index, make_impressions(index, page_count=600 if index < 4 else 200))
    assert refresh_features(shop, spec, 6) == {index: {"low_volume"} for index in (4, 5, 6)}

    shop.write_day("late-5", make_late_rows(5))
    assert list(refresh_features(shop, other_spec, 6, accept=True)) == [4, 5, 6]
    assert count_labels(shop, spec, 5) == 0

    assert refresh_features(shop, spec, 5, accept=True) == {4: {"low_volume"}}
    assert [count_labels(shop, spec, index) for index in (4, 5, 6)] == [0, 603, 600]

    # Late rows appended to the day's file, which is then read again.
    shop.write_day(5, pd.concat([make_impressions(5, page_count=200), make_late_rows(5).assign(view="later")]))
    assert list(refresh_features(shop, spec, 6)) == [4]

    shop.write_day(5, make_impressions(5, page_count=200).assign(click=0))
    assert "no_clicks" in refresh_features(shop, spec, 6)[5]


def test_feature_failure_names_its_source_and_a_rebuild_releases_the_day(tmp_path):
    shop = ShopProject(tmp_path)
    spec = shop.load_spec(
        *MINIMAL_OVERRIDES,
        "tables.shown.columns.device=string",
        "tables.ads={path: ads.csv, key: ad, columns: {ad: long, price: double}}",
        "impressions.join=[ads]",
        "features={cost: {number: price}, platform: {category: device}}",
    )

    def write_day_with_devices(index, devices=("phone", "tablet", "desktop")):
        shop.write_day(index, make_impressions(index).assign(device=np.repeat(np.resize(devices, 600), 3)))

    ads = pd.DataFrame({"ad": range(30), "price": np.linspace(1, 9, 30)})
    for index in range(3):
        write_day_with_devices(index)
    write_day_with_devices(3, ("PHONE", "TABLET", "DESKTOP"))
    ads.to_csv(f"{shop.data_directory}/ads.csv", index=False)
    assert refresh_features(shop, spec, 3) == {3: {"unseen_ids"}}
    assert "feature 'platform' (from shown.device)" in get_quarantine_message(shop, spec, 3)

    write_day_with_devices(4)
    ads.head(20).to_csv(f"{shop.data_directory}/ads.csv", index=False)
    assert refresh_features(shop, spec, 4)[4] == {"join_misses", "null_rate"}
    assert f"clickmill features --rebuild-from {get_date(4)}" in get_quarantine_message(shop, spec, 4)

    ads.to_csv(f"{shop.data_directory}/ads.csv", index=False)
    build_features(spec, shop.data_directory, shop.store, rebuild_from=get_date(4))
    assert list(refresh_features(shop, spec, 4)) == [3]
    assert count_labels(shop, spec, 4) == 1800


def test_day_is_quarantined_until_its_clicks_arrive_and_match(tmp_path):
    shop = ShopProject(tmp_path)
    spec = shop.load_spec(
        *MINIMAL_OVERRIDES,
        "tables.clicks={path: clicks, time: at, columns: {view: string, ad: long, at: timestamp}}",
        "impressions.label=null",
        "impressions.clicks={table: clicks, on: [view, ad], window: 1d}",
    )

    def write_clicks(index, prefix=""):
        clicks = make_impressions(index).query("click == 1")
        Path(shop.data_directory, "clicks").mkdir(exist_ok=True)
        clicks.assign(view=prefix + clicks["view"]).to_csv(f"{shop.data_directory}/clicks/{index}.csv", index=False)

    for index in range(5):
        shop.write_day(index)
    for index in range(4):
        write_clicks(index)
    assert refresh_features(shop, spec, 4) == {4: {"missing_clicks"}}

    write_clicks(4, prefix="new-")
    assert refresh_features(shop, spec, 4) == {3: {"incomplete_window"}, 4: {"unmatched_clicks"}}

    write_clicks(4)
    assert refresh_features(shop, spec, 4) == {}
