"""The keys of aggregate features, and the guard for outcomes and the baseline."""

import pytest

from schemas.errors import UserError
from tests.schemas.specs import load_shop_spec

OUTCOMES = [
    "tables.log.columns.dwell=double",
    "tables.log.columns.seen=double",
    "tables.log.columns.old=double",
    "tables.visits.columns.amount=double",
    "tables.log.derive={minutes: dwell / 60, share: seen / price, old_logit: ln(old)}",
    "impressions.outcomes=[dwell, share]",
    "impressions.baseline=old",
]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["features.x={number: dwell}"], "features.x: a feature cannot read an outcome ('dwell')"),
        (["features.x={cross: [ad, minutes > 1]}"], "cannot read an outcome ('dwell')"),
        (["features.x={number: seen}"], "cannot read an outcome ('seen')"),
        (["features.x={number: share}", "impressions.known_before=[seen, price]"], "cannot read an outcome ('share')"),
        (["features.x={number: dwell}", "impressions.known_before=dwell"], "cannot read an outcome ('dwell')"),
        (["features.x={sum: price, by: [ad, minutes]}"], "cannot read an outcome ('dwell')"),
        (["features.x={sum: dwell, by: hit}"], "cannot read the label ('hit')"),
        (["features.x={feedback: ad, prior_by: dwell}"], "cannot read an outcome ('dwell')"),
        (["impressions.position=minutes"], "impressions.position: features depend on this column, so it cannot"),
        (["impressions.user=dwell"], "impressions.user: features depend on this column, so it cannot"),
        (["impressions.join=[{table: ads, on: minutes}]"], "features.brand: a feature cannot read an outcome"),
        (["features.x={number: old_logit}"], "cannot read the baseline ('old')"),
        (["features.x={mean: old, by: ad}"], "cannot read the baseline ('old')"),
        (["features.x={number: old}", "impressions.baseline=old / 100"], "cannot read the baseline ('old')"),
        (
            ["tables.log.time=at", "events.visited.table=log", "features.x={sum: dwell, by: user, of: visited}"],
            "a value of events cannot read an outcome",
        ),
        (["features.x={sum: prise, by: ad}"], "features.x: 'prise' is not a column"),
        (["features.x={sum: price}"], "features.x.by: this key is required"),
        (["features.x={sum: avg(price) over (), by: ad}"], "window function"),
        (["features.x={sum: amout, by: user, of: visited}"], "'amout' is not a column of table"),
        (["features.x={sum: price, by: user, of: visited}"], "the events of 'visited' do not have 'price'"),
        (["features.x={sum: amount, by: page, of: visited}"], "the events of 'visited' do not have 'page'"),
        (["features.x={sum: amount * length(brand), by: user, of: visited}"], "reads both"),
        (["features.x={sum: amount, by: user, of: visits}"], "features.x.of: 'visits' is not an entry"),
        (["features.x={max: price, by: ad, half_life: 1d}"], "`max` cannot have `half_life`"),
        (["features.x={feedback: ad, window: 1d, recency: true}"], "`recency` reads all history"),
        (["features.x={sum: price, by: ad, window: [1h, 60m]}"], "lists a duration twice"),
        (["features.x={sum: price, by: ad, window: [1h, 0]}"], "features.x.window.1: the duration must be positive"),
        (["features.x={sum: price, by: ad, window: 99999999999d}"], "the limit is 36500d"),
        (["features.x={sum: price, by: ad, refresh: 5rows}"], "features.x.refresh: expected a time duration"),
        (["features.dwell={sum: dwell, by: ad}", "contexts.numbers=dwell"], "both an outcome and a feature"),
    ],
)
def test_invalid_aggregate_or_leak_is_rejected(tmp_path, overrides, message):
    with pytest.raises(UserError) as error:
        load_shop_spec(tmp_path, *OUTCOMES, *overrides)
    assert message in str(error.value)


def test_only_aggregates_of_labels_outcomes_and_events_are_from_labels(tmp_path):
    features = [
        "a={sum: price, by: ad, window: [1h, 7 d]}",
        "b={max: minutes, by: ad, window: 1h, in_page: true}",
        "c={mean: hit, by: brand}",
        "d={min: amount, by: brand, of: visited}",
        "e={sum: 1, by: user}",
        "f={count: user, of: visited, window: 1h}",
    ]
    spec = load_shop_spec(tmp_path, *OUTCOMES, *(f"features.{feature}" for feature in features))
    from_labels = {column.name: column.from_labels for column in spec.columns if len(column.feature) == 1}
    expected = dict.fromkeys(["b_1h", "b_1h_rank", "b_1h_ratio", "c", "d", "f_1h"], True)
    assert from_labels == expected | dict.fromkeys(["a_1h", "a_7d", "e"], False)
