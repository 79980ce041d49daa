"""Infers how a click table labels the impressions, and which other tables contain user events."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from jobs.spec_inference import naming
from jobs.spec_inference.joins import JoinedSample, SampleColumn
from jobs.spec_inference.roles import InferredRoles, check_unambiguous_dates, find_time_column
from jobs.spec_inference.sampling import TableSample
from schemas.errors import UserError
from schemas.timing import is_in_attribution_window, parse_duration

_CANDIDATE_WINDOWS = {
    window: pd.Timedelta(microseconds=parse_duration(window)) for window in ("10m", "30m", "1h", "6h", "24h")
}
_EVENT_CONTEXT_LENGTH = 10


@dataclass(frozen=True)
class InferredAttribution:
    config: dict[str, Any]
    """Keys of the `impressions` section."""
    labels: pd.Series
    """Whether each sampled impression was clicked."""


def infer_attribution(joined: JoinedSample, roles: InferredRoles, clicks: TableSample) -> InferredAttribution:
    """Infer the click key and the attribution window, label the sample, and update the config of `clicks`.

    Raises UserError if no columns of `clicks` identify an impression.
    """
    on = _find_click_key(joined, roles, clicks)
    pairs = _match_clicks(joined, clicks, on)
    impression_indices = joined.main.rows.index.to_series()
    time_column = find_time_column(clicks)
    if not time_column:
        check_unambiguous_dates(clicks, list(clicks.column_types))
    if not (time_column and roles.time):
        # Without timestamps, an impression is clicked if the click table contains its key.
        clicks.config["key"] = list(on)
        clicks.declare_only_columns(*on)
        join = {"table": clicks.name, "on": [joined.get_reference(column) for column in on.values()]}
        label = f"{clicks.name}.{naming.quote_identifier(next(iter(on)))} is not null"
        return InferredAttribution({"join": [join], "label": label}, impression_indices.isin(pairs["impression"]))

    pairs = pairs.join(joined.values[roles.time].rename("impression_time"), on="impression")
    pairs = pairs.join(clicks.rows[time_column].rename("click_time"), on="click")
    window = _choose_window(pairs)
    is_attributed = is_in_attribution_window(pairs["click_time"], pairs["impression_time"], _CANDIDATE_WINDOWS[window])

    clicks.config["time"] = time_column
    clicks.declare_only_columns(*on, time_column)
    for click_column, column in on.items():
        if click_column != column.name:  # `clicks.on` requires the same names in both tables.
            clicks.config.setdefault("derive", {})[column.name] = naming.quote_identifier(click_column)
    config = {"table": clicks.name, "on": [column.name for column in on.values()], "window": window}
    return InferredAttribution({"clicks": config}, impression_indices.isin(pairs["impression"][is_attributed]))


def _match_clicks(joined: JoinedSample, clicks: TableSample, on: dict[str, SampleColumn]) -> pd.DataFrame:
    """Inner-join the samples. Returns the row indices `impression` and `click`, and the keys under numbered names."""
    impression_keys, click_keys = pd.DataFrame(), pd.DataFrame()
    for index, (click_column, column) in enumerate(on.items()):
        impression_keys[index], click_keys[index] = joined.align_join_keys(column, clicks, click_column)
    # pandas would match a null key with a null key, which a SQL join does not.
    return impression_keys.reset_index(names="impression").merge(click_keys.dropna().reset_index(names="click"))


def _choose_window(pairs: pd.DataFrame) -> str:
    """Return the shortest candidate that covers 99% of the delays from a click's latest impression to the click."""
    pairs = pairs[pairs["click_time"] >= pairs["impression_time"]]
    distinct_clicks = [pairs[name] for name in pairs.columns.drop(["impression", "click", "impression_time"])]
    delays = (pairs["click_time"] - pairs["impression_time"]).groupby(distinct_clicks).min()
    return next((name for name, length in _CANDIDATE_WINDOWS.items() if delays.quantile(0.99) <= length), "24h")


def _find_click_key(joined: JoinedSample, roles: InferredRoles, clicks: TableSample) -> dict[str, SampleColumn]:
    """Map the click table's columns that identify an impression to the corresponding joined columns."""
    key = [SampleColumn(joined.main.name, name) for name in roles.key]
    for columns in (key, [roles.page, roles.item], [roles.page, roles.position], [roles.user, roles.item]):
        click_columns = [_find_corresponding_column(joined, column, clicks) for column in columns]
        if all(click_columns) and all(column in joined.values for column in columns):
            return dict(zip(filter(None, click_columns), filter(None, columns), strict=True))
    raise UserError(
        f"Cannot infer the columns that join table '{clicks.name}' to '{joined.main.name}'. "
        "Pass columns that both tables have with --key, or with --user and --item."
    )


def _find_corresponding_column(joined: JoinedSample, column: SampleColumn | None, sample: TableSample) -> str | None:
    """Return the column of `sample` whose name refers to the same entity as `column`."""
    if not column:
        return None
    entity = column.table if column.name.lower() == "id" else column.name
    raw_name = joined.main.config.get("explode", {}).get(column.name, column.name)
    matches = naming.match_keywords(sample.get_columns_of_type("long", "string"), [entity, raw_name])
    return matches[0] if matches else sample.find_column(column.name)


def infer_events_config(joined: JoinedSample, roles: InferredRoles, sample: TableSample) -> dict[str, Any] | None:
    """If `sample` has a user, an item and a time, update its config and return an entry of `events`."""
    user = _find_corresponding_column(joined, roles.user, sample)
    item = _find_corresponding_column(joined, roles.item, sample)
    time = find_time_column(sample)
    if not (user and item and time and roles.time):
        return None
    sample.config["time"] = time
    sample.declare_only_columns(user, item, time)
    return {"table": sample.name, "user": user, "item": item, "length": _EVENT_CONTEXT_LENGTH}
