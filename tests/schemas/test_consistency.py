import pytest

from schemas.errors import UserError
from tests.schemas.specs import load_shop_spec

WITHOUT_TIMESTAMPS = ["impressions.time=", "events={}"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["impressions.from=logs"], "impressions.from: 'logs' is not a table. Did you mean 'log'?"),
        (["impressions.key=brand"], "impressions.key: 'brand' is not a column of table 'log'"),
        (["impressions.user=usr"], "impressions.user: 'usr' is not a column of the joined tables"),
        (["impressions.label=hits"], "impressions.label: 'hits' is not a column of the joined tables"),
        (["impressions.position=slot"], "impressions.position: 'slot' is not a column of the joined tables"),
        (["impressions.label="], "set either `label` or `clicks`"),
        (["impressions.join=[ads, ads]"], "Set another with `as`"),
        (["impressions.join=[{table: ads, on: brand}]"], "no earlier table has 'brand'"),
        (["impressions.join=[{table: ads, on: [ad, page]}]"], "`on` requires one column for each"),
        (["tables.ads.key=[]"], "tables.ads.key: a joined table requires a key"),
        (["tables.ads.columns={ad: long, AD: long}"], "'AD' is already in use (names are case-insensitive)"),
        (["tables.ads.explode={one: brand}"], "'brand' is not a list column"),
        (
            ["tables.log.time_format=dd/MM/yyyy"],
            "'dd/MM/yyyy' is invalid. Use a strptime pattern such as '%d/%m/%Y %H:%M'",
        ),
        (["tables.log.time_format='%d/%d %Q'"], "time_format: '%d/%d %Q' is invalid"),
        (["tables.log.time_zone=Berlin"], "'Berlin' is not a time zone"),
        (["tables.log.encoding=hex"], "'hex' is not an encoding"),
        (["tables.log.separator=tab"], "tables.log.separator: expected one ASCII character"),
        (["tables.visits.time="], "tables.visits.time: events.visited requires this timestamp column"),
        (["history.refresh=1000rows"], "history.refresh: expected a time duration"),
        (["history.refresh=0s"], "history.refresh: the duration must be positive"),
        (["history.expiry=36h"], "history.expiry: expected a multiple of 1d"),
        (WITHOUT_TIMESTAMPS, "history.refresh: expected a row count"),
        (
            [*WITHOUT_TIMESTAMPS, "history.refresh=9rows", "features.h={calendar: hour}"],
            "features.h: requires impressions.time",
        ),
        (["impressions.page=", "features.price.in_page=true"], "features.price: requires impressions.page"),
        (["features.x={number: prise}"], "features.x: 'prise' is not a column of the joined tables"),
        (["features.x={category: hit}"], "features.x: a feature cannot read the label"),
        (["features.x={number: 2 * log.HIT}"], "features.x: a feature cannot read the label"),
        (["tables.log.derive={a: hit + 1, b: a}", "features.x={number: b}"], "x: a feature cannot read the label"),
        (
            ["tables.log.derive={y: price > 0}", "impressions.label=y"],
            "features.price: a feature cannot read the label",
        ),
        (["impressions.label=price > 0"], "features.price: a feature cannot read the label"),
        (["features.x={number: avg(price) over ()}"], "a window function could read future rows"),
        (
            ["tables.log.derive={x: avg(price) over ()}"],
            "tables.log.derive.x: a window function could read future rows",
        ),
        (["features.x={count: user, of: visits}"], "features.x.of: 'visits' is not an entry of `events`"),
        (["features.ad_ctr_clicks={number: price}"], "'ad_ctr_clicks' conflicts with"),
        (["features.Label={number: price}"], "'Label' conflicts with the label"),
        (["model.features=[brnd]"], "model.features: 'brnd' is not a feature"),
        (["contexts.fields=ad_ctr"], "list aggregates under contexts.numbers"),
        (["contexts.clicked=1001"], "contexts.clicked: Input should be less than or equal to 1000"),
        (["features.x={text: brand, max_length: 1001}"], "max_length: Input should be less than or equal to 1000"),
        (["split.fractions=[0.5, 0.2, 0.2]"], "must sum to 1"),
        (["split.valid_from=2024-03-01"], "set both `valid_from` and `test_from`"),
    ],
)
def test_inconsistent_spec_is_rejected_with_its_key(tmp_path, overrides, message):
    with pytest.raises(UserError) as error:
        load_shop_spec(tmp_path, *overrides)
    assert message in str(error.value)


@pytest.mark.parametrize(
    "overrides",
    [
        ["features.x={category: brand = 'hit'}"],
        ["features.x={category: ads.brand}"],
        ["impressions.label=hit > price"],
        ["tables.log.derive={price: price / 100}"],
        # The label compares `hit` with the item id, which is not an outcome.
        ["tables.log.derive={y: hit = ad}", "impressions.label=y"],
        ["impressions.label=ads.ad is not null", "features={price: {number: price}, brand: {category: ad}}"],
    ],
)
def test_spec_without_label_leak_is_accepted(tmp_path, overrides):
    assert load_shop_spec(tmp_path, *overrides).features
