"""Infers the main table and the source of its label: a scalar column, a list column or a click table."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa

from jobs.ingestion.formats.parsing import explode_lists
from jobs.spec_inference import naming
from jobs.spec_inference.naming import quote_identifier
from jobs.spec_inference.roles import InferenceOptions
from jobs.spec_inference.sampling import SOURCE_ROW_COLUMN, TableSample
from schemas.errors import UserError, format_suggestion

_MAX_EXPLODED_ROWS = 300_000
_PROBE_ROW_COUNT = 2_000
_LABEL_SUFFIX_PATTERN = "[-:][01]$"  # As in `N3-1`: item N3 was clicked.
_HISTORY_KEYWORDS = ["prev", "previous", "past", "hist", "history", "last", "recent", "before"]


@dataclass(frozen=True)
class LabelSource:
    """The main table and its label. Exactly one of `column` and `clicks` is set."""

    main: TableSample
    column: str | None = None
    """A binary column of the main table."""
    input_column: str | None = None
    """The column that `column` is derived from, which would leak the label."""
    clicks: TableSample | None = None


def find_label(samples: list[TableSample], options: InferenceOptions) -> LabelSource:
    """Choose the main table and its label. A table with a list of items in each row is exploded in place.

    Raises UserError if an option is invalid, or if the label is missing or ambiguous.
    """
    samples_by_name = {sample.name: sample for sample in samples}
    for option, name in {"--table": options.table, "--clicks": options.clicks}.items():
        if name and name not in samples_by_name:
            raise UserError(f"{option}: there is no table '{name}'. {format_suggestion(name, samples_by_name)}")
    largest_first = sorted(samples, key=lambda sample: -sample.estimated_row_count)
    candidates = [samples_by_name[options.table]] if options.table else largest_first
    candidates = [sample for sample in candidates if sample.name != options.clicks]

    if options.label:
        for sample in candidates:
            if column := sample.find_column(options.label):
                return _make_label_source(sample, column)
        names = [name for sample in candidates for name in sample.column_types]
        raise UserError(f"--label: there is no column '{options.label}'. {format_suggestion(options.label, names)}")
    for sample in candidates:
        if not options.clicks and (column := _find_label_column(sample)):
            return _make_label_source(sample, column)

    click_tables = [options.clicks] if options.clicks else [name for name in samples_by_name if "click" in name]
    impression_tables = [sample for sample in candidates if sample.name not in click_tables]
    if len(click_tables) == 1 and impression_tables:
        clicks = samples_by_name[click_tables[0]]
        return LabelSource(_choose_impression_table(impression_tables, clicks), clicks=clicks)
    binary_columns = [
        f"{sample.name}.{name}" if len(candidates) > 1 else name
        for sample in candidates
        for name in sample.column_types
        if _is_binary(sample, name)
    ]
    hint = f" Binary columns: {', '.join(binary_columns[:20])}." if binary_columns else ""
    raise UserError(f"Cannot infer the label. Pass its column with --label, or a click table with --clicks.{hint}")


def _choose_impression_table(samples: list[TableSample], clicks: TableSample) -> TableSample:
    """Prefer a table named like impressions, then one that has an id in common with `clicks`, then the first."""
    click_entities = {naming.get_stem(name) for name in clicks.column_types}

    def rank_table(sample: TableSample) -> tuple[bool, bool]:
        ids = [sample.name if name.lower() == "id" else name for name in sample.column_types if naming.is_id_name(name)]
        has_common_id = not click_entities.isdisjoint(map(naming.get_stem, ids))
        return naming.contains_keyword(sample.name, ["impressions", "imps"]), has_common_id

    return max(samples, key=rank_table)


def _find_label_column(sample: TableSample) -> str | None:
    """Return the column whose name and values fit a label. Raises UserError if there are several."""
    has_item_lists = any(not _is_click_name(name) for name in sample.list_columns)
    eligible_columns = [
        name
        for name in sample.column_types
        if _is_binary(sample, name) or (has_item_lists and _find_item_list(sample, name))
    ]
    matches = naming.match_keywords(eligible_columns, naming.LABEL_KEYWORDS)
    click_matches = [name for name in matches if _is_click_name(name) and "click" in name.lower()]
    matches = click_matches or matches or [name for name in eligible_columns if _is_click_name(name)]
    if len(matches) > 1:
        raise UserError(f"The label could be any of {', '.join(matches)}. Choose one with --label.")
    matches = matches or [name for name in sample.list_columns if _has_label_suffixes(sample, name)]
    return matches[0] if matches else None


def _is_click_name(name: str) -> bool:
    """Whether the name refers to the impression's click, as opposed to a history of clicks."""
    refers_to_click = "click" in name.lower() or naming.contains_keyword(name, ["label", "labels"])
    return refers_to_click and not naming.contains_keyword(name, _HISTORY_KEYWORDS)


def _is_binary(sample: TableSample, name: str) -> bool:
    return sample.column_types[name] in ("long", "int", "boolean") and set(sample.rows[name].dropna()) == {0, 1}


def _is_binary_list(sample: TableSample, name: str) -> bool:
    return name in sample.list_columns and set().union(*map(_to_set, sample.rows[name])) == {0, 1}


def _has_label_suffixes(sample: TableSample, name: str) -> bool:
    """Whether each element of the list column is an item id followed by its label, as in `N3-1 N8-0`."""
    if sample.column_types[name] != "array<string>":
        return False
    entries = sample.rows[name].head(_PROBE_ROW_COUNT).explode().dropna()
    return bool(entries.str.fullmatch(f".+{_LABEL_SUFFIX_PATTERN}").all()) and entries.str[-1].nunique() == 2


def _to_set(value: object) -> set:
    """Convert a list, a scalar or a null to the set of its elements."""
    if isinstance(value, np.ndarray):
        return set(value)
    return set() if pd.isna(value) else {value}


def _get_list_lengths(sample: TableSample, name: str) -> np.ndarray:
    return np.array([0 if value is None else len(value) for value in sample.rows[name]])


def _has_equal_lengths(sample: TableSample, first_list: str, second_list: str) -> bool:
    return bool(np.mean(_get_list_lengths(sample, first_list) == _get_list_lengths(sample, second_list)) > 0.995)


def _find_item_list(sample: TableSample, label: str) -> str | None:
    """Return the list of displayed items, if `label` has one flag per item or contains the ids of the clicked ones."""
    candidates = [
        name for name in sample.list_columns if name != label and sample.column_types[name] != "array<double>"
    ]
    ids_first = sorted(candidates, key=lambda name: not naming.is_id_name(name))
    candidates = naming.match_keywords(candidates, naming.ITEM_KEYWORDS) + ids_first
    if _is_binary_list(sample, label):
        return next((name for name in candidates if _has_equal_lengths(sample, name, label)), None)
    rows = sample.rows.head(_PROBE_ROW_COUNT)
    for name in candidates:
        pairs = zip(map(_to_set, rows[label]), map(_to_set, rows[name]), strict=True)
        is_subset = [clicked < displayed or len(displayed & clicked) == 1 for clicked, displayed in pairs if clicked]
        if is_subset and np.mean(is_subset) > 0.9:
            return name
    return None


def _make_label_source(sample: TableSample, name: str) -> LabelSource:
    """Use the column `name` as the label, deriving a binary column from it if necessary."""
    values, column_type = sample.rows[name], sample.column_types[name]
    if _has_label_suffixes(sample, name):
        return _explode_suffixed_items(sample, name)
    if not _is_binary(sample, name) and (item_list := _find_item_list(sample, name)):
        return _explode_item_list(sample, name, item_list)
    if column_type in ("long", "double", "boolean"):
        if values.dropna().astype(float).isin([0, 1]).all():
            return LabelSource(sample, name)
        is_positive = (values > 0).astype("boolean").mask(values.isna())
        return _derive_label(sample, name, f"{quote_identifier(name)} > 0", is_positive)
    if column_type == "string":
        matches = [value for value in values.dropna().unique() if value.lower() in ("click", "clicked")]
        if len(matches) == 1:
            return _derive_label(sample, name, f"{quote_identifier(name)} = '{matches[0]}'", values == matches[0])
    raise UserError(f"--label: '{name}' must contain 0 and 1, true and false, or the ids of the clicked items.")


def _derive_label(sample: TableSample, input_column: str, expression: str, values: object) -> LabelSource:
    return LabelSource(sample, sample.derive_column("clicked", "boolean", expression, values), input_column)


def _explode_item_list(sample: TableSample, label: str, item_list: str) -> LabelSource:
    """Explode `item_list`. `label` is a parallel list of flags, or the id or list of ids that were clicked."""
    is_flag_list = _is_binary_list(sample, label)
    element_columns = _explode_sample(sample, item_list, "item", excluded_list=None if is_flag_list else label)
    sample.exploded_item_column = item = element_columns[item_list]
    if is_flag_list:
        return LabelSource(sample, element_columns[label])
    template = "array_contains({}, {})" if label in sample.list_columns else "{} = {}"
    condition = template.format(quote_identifier(label), item)
    pairs = zip(sample.rows[item], sample.rows[label], strict=True)
    is_clicked = [item_id in _to_set(clicked_ids) for item_id, clicked_ids in pairs]
    return _derive_label(sample, label, f"coalesce({condition}, false)", is_clicked)


def _explode_suffixed_items(sample: TableSample, name: str) -> LabelSource:
    """Explode a list such as `N3-1 N8-0`, and split each element into the item and the label."""
    entry = _explode_sample(sample, name, "entry")[name]
    entries = sample.rows[entry]
    item_expression = f"regexp_replace({entry}, '{_LABEL_SUFFIX_PATTERN}', '')"
    sample.exploded_item_column = sample.derive_column("item", "string", item_expression, entries.str[:-2])
    label = _derive_label(sample, entry, f"endswith({entry}, '1')", entries.str.endswith("1"))
    del sample.column_types[entry]
    return label


def _explode_sample(
    sample: TableSample, item_list: str, element_name: str, excluded_list: str | None = None
) -> dict[str, str]:
    """Explode `sample` in place to one row per element of `item_list`. Returns each list's element column.

    Other lists of the same length, except `excluded_list`, are assumed to describe the items and are exploded too.
    """
    other_lists = [name for name in sample.list_columns if name not in (item_list, excluded_list)]
    lists = [item_list, *(name for name in other_lists if _has_equal_lengths(sample, name, item_list))]
    lengths = np.array([_get_list_lengths(sample, name) for name in lists])
    valid_rows = sample.rows[(lengths == lengths[0]).all(axis=0) & (lengths[0] > 0)]
    rows = valid_rows.iloc[:: 1 + lengths[0].sum() // _MAX_EXPLODED_ROWS]
    exploded = explode_lists({name: pa.array(rows[name]) for name in lists})

    sample.estimated_row_count = int(sample.estimated_row_count * lengths[0].mean())
    sample.rows = rows.drop(columns=lists).iloc[exploded.row_indices].reset_index(names=SOURCE_ROW_COLUMN)
    element_columns = {}
    for name in lists:
        element_type = sample.column_types.pop(name).removeprefix("array<").removesuffix(">")
        values = exploded.elements[name].to_pandas().astype({"string": str, "double": float}.get(element_type, "Int64"))
        preferred_name = element_name if name == item_list else f"{name} each"
        element_columns[name] = sample.add_column(preferred_name, element_type, values)
    sample.config["explode"] = {column: name for name, column in element_columns.items()}
    return element_columns
