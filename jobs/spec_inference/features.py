"""Infers the `features` and `contexts` sections: one feature per usable column, plus aggregates over the roles."""

from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from jobs.spec_inference import leaks, naming
from jobs.spec_inference.joins import JoinedSample, SampleColumn
from jobs.spec_inference.roles import InferredRoles

_MAX_LOW_CARDINALITY = 24  # An integer column with at most this many distinct values is categorical.
_MAX_CATEGORY_CTR_FEATURES = 8
_MAX_ITEM_FIELDS = 4
_HISTORY_CONTEXT_LENGTH = 20
_PAGE_CONTEXT_LENGTH = 8
# Every suffix that a feature can append to its name to form a column name.
_OUTPUT_SUFFIXES = [
    aggregate_suffix + page_suffix
    for aggregate_suffix in ("", "_impressions", "_clicks", "_since_first", "_since_last")
    for page_suffix in ("", "_rank", "_ratio")
]


@dataclass
class FeatureDraft:
    """Builds the `features` section. Call `add_column_features` before the other methods, which use its results."""

    joined: JoinedSample
    roles: InferredRoles
    features: dict[str, dict[str, Any]] = field(default_factory=dict)
    names_by_column: dict[SampleColumn, str] = field(default_factory=dict)
    """The name of the feature that was created for each column."""
    omitted_columns: dict[str, str] = field(default_factory=dict)
    """The reason for each column that has no feature."""

    def add_column_features(self, labels: pd.Series, label_columns: set[SampleColumn]) -> None:
        """Add a feature for each column that is informative and does not leak, and undeclare unused columns."""
        joined, roles = self.joined, self.roles
        key = {SampleColumn(joined.main.name, name) for name in roles.key}
        skipped_columns = {roles.time, roles.page, *label_columns, *(key if len(key) == 1 else ())}
        for table, sample in joined.tables.items():
            options = ("valid_from", "row_number", "element_number", *(["key"] if table in joined.joins else []))
            skipped_columns |= {SampleColumn(table, sample.config[name]) for name in options if name in sample.config}
        required_columns = {*key, *joined.joins.values(), roles.user, roles.item, roles.position}

        for column in (column for column in joined.values if column not in skipped_columns):
            sample, reference = joined.tables[column.table], joined.get_reference(column)
            feature = self._infer_feature(column)
            if reason := self._detect_unusable_column(column, feature) or self._detect_leak(column, feature, labels):
                self.omitted_columns[reference] = reason
                if column not in required_columns:
                    sample.undeclare_columns(column.name)
            elif feature:
                declared_types = sample.config["columns"]
                if "number" in feature and declared_types.get(column.name) == "long" and column not in required_columns:
                    declared_types[column.name] = "double"  # Rows outside the sample may have fractional values.
                name = f"{column.name} age" if joined.get_type(column) == "timestamp" else column.name
                if reference != column.name:
                    name = f"{naming.get_stem(column.table)} {name}"
                self.names_by_column[column] = self._add_feature(name, feature)

    def add_role_features(self, event_names: list[str]) -> None:
        """Add the calendar, page size, CTR and event count features that the roles allow."""
        joined, roles = self.joined, self.roles
        if roles.time:
            if joined.values[roles.time].dt.hour.nunique() > 1:
                self._add_feature("hour", {"calendar": "hour"})
            self._add_feature("weekday", {"calendar": "weekday"})
        if roles.page:
            self._add_feature("page size", {"page": "size"})
        user, item = (joined.get_reference(column) if column else None for column in (roles.user, roles.item))
        if item:
            in_page = {"in_page": True} if roles.page else {}
            self._add_feature("item ctr", {"feedback": item, "recency": True, **in_page})
        if user:
            self._add_feature("user ctr", {"feedback": user, "recency": True})
        if user and item:
            self._add_feature("user item ctr", {"feedback": [user, item]})
        self._add_category_ctr_features(user)
        for name in event_names:
            self._add_feature(f"user item {name}", {"count": [user, item], "of": name})

    def infer_contexts(self) -> dict[str, Any]:
        """Return the `contexts` section. It is empty without an item feature, or without both a user and a page."""
        roles = self.roles
        if not roles.item or roles.item not in self.names_by_column or not (roles.user or roles.page):
            return {}
        lengths = {"page": _PAGE_CONTEXT_LENGTH} if roles.page else {}
        lengths |= dict.fromkeys(["clicked", "unclicked"], _HISTORY_CONTEXT_LENGTH) if roles.user else {}
        fields = [self.names_by_column[column] for column in [roles.item, *self._get_item_attributes()]]
        return lengths | {"fields": fields[:_MAX_ITEM_FIELDS]}

    def _add_feature(self, preferred_name: str, feature: dict[str, Any]) -> str:
        """Add `feature` under a name whose output columns conflict with no others, and return that name."""
        if naming.make_unique_name(preferred_name, []) in {name.lower() for name in self.roles.key}:
            preferred_name = f"{preferred_name} {next(iter(feature))}"  # Appends the kind, as in `ad_id_category`.
        output_columns = [name + suffix for name in self.features for suffix in _OUTPUT_SUFFIXES]
        used_names = ["label", "score", *self.roles.key, *output_columns]
        name = naming.make_unique_name(preferred_name, used_names, _OUTPUT_SUFFIXES)
        self.features[name] = feature
        return name

    def _add_category_ctr_features(self, user: str | None) -> None:
        """Add the CTR of high-cardinality categories, and the user's CTR on the coarsest item category."""
        joined, names = self.joined, self.names_by_column
        categories = [column for column, name in names.items() if "category" in self.features[name]]
        cardinalities = {column: self._get_unjoined_values(column).nunique() for column in categories}
        # An embedding is sufficient for a low-cardinality category.
        candidates = [
            column
            for column in categories
            if cardinalities[column] > _MAX_LOW_CARDINALITY and column not in (self.roles.user, self.roles.item)
        ]
        for column in sorted(candidates, key=lambda column: -cardinalities[column])[:_MAX_CATEGORY_CTR_FEATURES]:
            self._add_feature(f"{names[column]} ctr", {"feedback": joined.get_reference(column)})
        item_categories = [column for column in self._get_item_attributes() if cardinalities.get(column, 0) > 2]
        if user and item_categories:
            column = min(item_categories, key=cardinalities.__getitem__)
            self._add_feature(f"user {names[column]} ctr", {"feedback": [user, joined.get_reference(column)]})

    def _get_item_attributes(self) -> list[SampleColumn]:
        """Return the non-timestamp feature columns of the tables that are joined on the item."""
        item_tables = [table for table, on in self.joined.joins.items() if on == self.roles.item]
        columns = [column for column in self.names_by_column if column.table in item_tables]
        return [column for column in columns if self.joined.get_type(column) != "timestamp"]

    def _get_unjoined_values(self, column: SampleColumn) -> pd.Series:
        """Return the non-null values before the join, because samples of large tables may have few keys in common."""
        return self.joined.tables[column.table].rows[column.name].dropna()

    def _infer_feature(self, column: SampleColumn) -> dict[str, Any] | None:
        """Return the feature config for `column`, or None if no feature kind supports it."""
        joined, roles = self.joined, self.roles
        column_type, source = joined.get_type(column), joined.get_reference(column)
        inferred = joined.tables[column.table].inferred_types.get(column.name)
        if column_type == "timestamp":
            if not roles.time:
                return None
            impression_time, time = joined.get_sql_reference(roles.time), joined.get_sql_reference(column)
            return {"number": f"unix_seconds({impression_time}) - unix_seconds({time})"}
        if column_type == "array<double>" or (inferred and inferred.ambiguous_time_formats):
            return None
        if column_type.startswith("array"):
            return {"tags": source}
        if inferred and (separator := inferred.reader_options.get("list_separator")):
            return {"tags": source, "separator": separator}
        values = self._get_unjoined_values(column)
        is_id = naming.is_id_name(column.name) or column in (roles.user, roles.item, *joined.joins.values())
        is_categorical = is_id or values.nunique() <= _MAX_LOW_CARDINALITY
        if column_type == "string":
            is_text = not is_categorical and values.str.contains(" ").mean() > 0.3
            return {"text" if is_text else "category": source}
        if column_type == "double" or not is_categorical:
            return {"number": source} | ({"in_page": True} if self._has_variation_within_page(column) else {})
        return {"category": source}

    def _has_variation_within_page(self, column: SampleColumn) -> bool:
        page, values = self.roles.page, self.joined.values
        return bool(page and values[column].groupby(values[page]).nunique().max() > 1)

    def _detect_unusable_column(self, column: SampleColumn, feature: dict[str, Any] | None) -> str | None:
        """Return the reason if `column` is unsupported or uninformative."""
        joined, roles = self.joined, self.roles
        values, sample = self._get_unjoined_values(column), joined.tables[column.table]
        if not len(values):
            return "it is always null in the sample"
        if not feature:
            return "no feature kind supports its values"
        if "tags" in feature or column in (roles.user, roles.item):
            return None
        if values.nunique() == 1 and len(values) == len(sample.rows):
            return "it is constant in the sample"
        if sample is joined.main and sample.is_row_counter(column.name):
            return "it is a row counter"
        if roles.time and joined.get_type(column) == "timestamp":
            impression_dates = joined.values[roles.time].dt.floor("D")
            if (joined.values[column] == impression_dates).mean() > 0.98:
                return "it duplicates the impression's date"
        joined_values = joined.values[column].dropna()
        if "category" in feature and len(joined_values) > 100 and joined_values.nunique() > 0.98 * len(joined_values):
            return "nearly every value is unique"
        return None

    def _detect_leak(self, column: SampleColumn, feature: dict[str, Any] | None, labels: pd.Series) -> str | None:
        """Return the reason if `column` probably leaks the label."""
        joined, roles = self.joined, self.roles
        if column in (roles.user, roles.item) or not feature:
            return None
        values, column_type = joined.values[column], joined.get_type(column)
        reason = leaks.detect_leak_by_name(column.name, is_in_joined_table=column.table != joined.main.name)
        if column_type == "timestamp" and roles.time:
            reason = reason or leaks.detect_future_timestamps(values, joined.values[roles.time])
            values = (joined.values[roles.time] - values).dt.total_seconds()
        elif column_type.startswith("array"):
            values = values.map(len, na_action="ignore")
        reason = leaks.detect_leak_by_values(values, labels, is_numeric="number" in feature) or reason
        return reason and f"possible label leak: {reason}"
