"""Infers the time, user, item, page, position and key columns of the impressions."""

from dataclasses import dataclass

import pandas as pd

from jobs.spec_inference import naming
from jobs.spec_inference.joins import JoinedSample, SampleColumn
from jobs.spec_inference.sampling import SOURCE_ROW_COLUMN, TableSample
from schemas.errors import UserError, format_suggestion
from schemas.impressions import MAX_PAGE_SIZE

_MAX_PAGE_DURATION = pd.Timedelta(minutes=1)
_IMPRESSION_TIME_KEYWORDS = [
    "timestamp", "ts", "time", "shown", "served", "impression", "event", "request", "view", "datetime",
]  # fmt: skip
_OTHER_TIME_KEYWORDS = [
    "click", "clicked", "created", "published", "signup", "registered", "updated", "next", "last", "birth",
]  # fmt: skip


@dataclass(frozen=True)
class InferenceOptions:
    """The options of `clickmill init`. Each one overrides the corresponding heuristic."""

    label: str | None = None
    table: str | None = None
    clicks: str | None = None
    time: str | None = None
    time_format: str | None = None
    user: str | None = None
    item: str | None = None
    page: str | None = None
    key: tuple[str, ...] = ()


@dataclass(frozen=True)
class InferredRoles:
    time: SampleColumn | None
    user: SampleColumn | None
    item: SampleColumn | None
    page: SampleColumn | None
    position: SampleColumn | None
    key: list[str]
    """Columns of the main table."""


def infer_roles(joined: JoinedSample, options: InferenceOptions, label_columns: set[SampleColumn]) -> InferredRoles:
    """Assign the roles, none of them to `label_columns`. May add a row or element number to the main table.

    Raises UserError if an option names an unknown column, or if the format of the time column is ambiguous.
    """
    main = joined.main
    ids = [column for column in joined.get_columns_of_type("long", "int", "string") if column not in label_columns]
    main_ids = [column for column in ids if column.table == main.name]
    exploded_item = SampleColumn(main.name, main.exploded_item_column) if main.exploded_item_column else None

    time = _infer_time(joined, options)
    user = _resolve_option(joined, "--user", options.user) or _find_by_keywords(ids, naming.USER_KEYWORDS)
    item = _resolve_option(joined, "--item", options.item) or exploded_item
    item = item or _find_by_keywords(ids, naming.ITEM_KEYWORDS)
    page = _resolve_option(joined, "--page", options.page, main)
    page = page or (_infer_exploded_page(joined, main_ids) if exploded_item else _infer_page(joined, main_ids, time))
    position = _find_by_keywords(main_ids, naming.POSITION_KEYWORDS) if page else None
    key = [column.name for name in options.key if (column := _resolve_option(joined, "--key", name, main))]
    return InferredRoles(time, user, item, page, position, key or _infer_key(main, page, item, position))


def _resolve_option(
    joined: JoinedSample, option: str, reference: str | None, table: TableSample | None = None
) -> SampleColumn | None:
    """Resolve an option's value to a column of `table`, or of any joined table. Returns None if it is unset."""
    if reference is None:
        return None
    samples = [table] if table else list(joined.tables.values())
    for sample in samples:
        if name := sample.find_column(reference):
            return SampleColumn(sample.name, name)
    names = [name for sample in samples for name in sample.column_types]
    raise UserError(f"{option}: there is no column '{reference}'. {format_suggestion(reference, names)}")


def _find_by_keywords(columns: list[SampleColumn], keywords: list[str]) -> SampleColumn | None:
    names = naming.match_keywords([column.name for column in columns], keywords)
    return next((column for name in names for column in columns if column.name == name), None)


def find_time_column(sample: TableSample) -> str | None:
    """Return the table's event time: a timestamp column with few nulls, ranked by name and then by cardinality."""
    candidates = [
        name
        for name in sample.get_columns_of_type("timestamp")
        if sample.rows[name].notna().mean() > 0.99 and name != sample.config.get("valid_from")
    ]
    # In a table called `clicks`, `click_time` is the event time.
    unrelated_keywords = [keyword for keyword in _OTHER_TIME_KEYWORDS if keyword not in sample.name]

    def rank_candidate(name: str) -> tuple[bool, bool, int]:
        is_unrelated = naming.contains_keyword(name, unrelated_keywords)
        return not is_unrelated, naming.contains_keyword(name, _IMPRESSION_TIME_KEYWORDS), sample.rows[name].nunique()

    return max(candidates, key=rank_candidate, default=None)


def check_unambiguous_dates(sample: TableSample, names: list[str]) -> None:
    """Raise UserError if one of the columns can be parsed both day-first and month-first."""
    for name in names:
        if name in sample.inferred_types and (formats := sample.inferred_types[name].ambiguous_time_formats):
            raise UserError(
                f"'{name}' contains dates such as '{sample.rows[name].dropna().iloc[0]}', whose day and month order is "
                f"ambiguous. Pass --time-format '{formats[0]}' or --time-format '{formats[1]}'."
            )


def _infer_time(joined: JoinedSample, options: InferenceOptions) -> SampleColumn | None:
    if column := _resolve_option(joined, "--time", options.time):
        check_unambiguous_dates(joined.tables[column.table], [column.name])
        if joined.get_type(column) != "timestamp":
            raise UserError(f"--time: cannot parse '{column.name}' as timestamps. Pass --time-format, such as epoch_s.")
        return column
    # The time is in the main table, or in a table that is joined to it on a page id.
    page_tables = [
        joined.tables[table]
        for table, on in joined.joins.items()
        if on.table == joined.main.name and _find_by_keywords([on], naming.PAGE_KEYWORDS)
    ]
    candidates: list[SampleColumn] = []
    for sample in [joined.main, *page_tables]:
        name = find_time_column(sample)
        if not (candidates or (name and naming.contains_keyword(name, _IMPRESSION_TIME_KEYWORDS))):
            check_unambiguous_dates(sample, list(sample.column_types))
        if name and "valid_from" not in sample.config:
            candidates.append(SampleColumn(sample.name, name))
    # Prefer a column with a time of day to a date, such as that of a partition directory.
    return min(candidates, key=lambda column: joined.tables[column.table].is_date_column(column.name), default=None)


def _infer_page(joined: JoinedSample, id_columns: list[SampleColumn], time: SampleColumn | None) -> SampleColumn | None:
    """Return an id that forms small groups of rows, which are simultaneous or, without `time`, consecutive."""
    for name in naming.match_keywords([column.name for column in id_columns], naming.PAGE_KEYWORDS):
        column = SampleColumn(joined.main.name, name)
        page_ids = joined.values[column]
        page_sizes = page_ids.value_counts()
        if len(page_sizes) < 2 or page_sizes.mean() < 1.2 or page_sizes.max() > MAX_PAGE_SIZE:
            continue
        if time:
            times = joined.values[time].groupby(page_ids)
            durations = (times.max() - times.min()).dropna()
            is_page = (durations > _MAX_PAGE_DURATION).sum() < 0.01 * len(page_sizes)
        else:
            is_page = (page_ids != page_ids.shift()).sum() < 1.01 * len(page_sizes)
        if is_page:
            return column
    return None


def _infer_exploded_page(joined: JoinedSample, id_columns: list[SampleColumn]) -> SampleColumn:
    """Each raw row is a page. Return an id that is unique per raw row, or else add a `row_number`."""
    main = joined.main
    element_columns = (main.exploded_item_column, *main.config["explode"])
    names = [column.name for column in id_columns if column.name not in element_columns]
    generic_ids = [name for name in names if name.lower() == "id" or main.is_row_counter(name)]
    for name in [*naming.match_keywords(names, naming.PAGE_KEYWORDS), *generic_ids]:
        if main.raw_rows[name].is_unique and main.raw_rows[name].notna().all():
            return SampleColumn(main.name, name)
    main.config["row_number"] = main.add_column("page", "long", main.rows[SOURCE_ROW_COLUMN] + 1)
    page = SampleColumn(main.name, main.config["row_number"])
    joined.values[page] = main.rows[page.name]
    return page


def _infer_key(
    main: TableSample, page: SampleColumn | None, item: SampleColumn | None, position: SampleColumn | None
) -> list[str]:
    """Return an impression id, or the page with the item or position. If none is unique, add a generated number."""
    keywords = [*naming.PAGE_KEYWORDS, "event", "row", main.name]
    ids = [name for name in main.get_columns_of_type("long", "string") if naming.is_id_name(name)]
    candidates = [[name] for name in ids if name.lower() in ("id", "uuid") or naming.match_keywords([name], keywords)]
    within_page = [column.name for column in (item, position) if column and column.table == main.name]
    if page and within_page:
        candidates += [[page.name, name] for name in within_page] + [[page.name, *within_page]]
    for key in candidates:
        if main.is_unique_key(key):
            return key
    if page and "explode" in main.config:
        element_numbers = main.rows.groupby(SOURCE_ROW_COLUMN).cumcount() + 1
        main.config["element_number"] = main.add_column("place", "int", element_numbers)
        return [page.name, main.config["element_number"]]
    main.config["row_number"] = main.add_column("row", "long", main.rows.index + 1)
    return [main.config["row_number"]]
