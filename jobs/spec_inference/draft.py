"""Infers a complete spec from a data directory: samples, then label, joins, roles, events and features."""

import re
from typing import Any

from ctr_models.common import files
from jobs.spec_inference import naming
from jobs.spec_inference.clicks import infer_attribution, infer_events_config
from jobs.spec_inference.features import FeatureDraft
from jobs.spec_inference.grouping import group_files
from jobs.spec_inference.joins import JoinedSample, SampleColumn, join_samples
from jobs.spec_inference.labels import find_label
from jobs.spec_inference.rendering import KeyPath, render_yaml
from jobs.spec_inference.roles import InferenceOptions, InferredRoles, infer_roles
from jobs.spec_inference.sampling import FILE_COLUMN, TableSample, sample_table
from schemas.errors import UserError
from schemas.impressions import BUILTIN_CONTEXTS
from schemas.loading import JSON_SCHEMA_PATH
from schemas.spec import Spec

_ROW_INTERVAL_COUNT = 20  # The approximate number of refresh intervals in a log without timestamps.
_MISSING_ROLE_EFFECTS = {
    "time": "row order is used as time",
    "user": "there are no user histories",
    "item": "there are no contexts",
    "page": "there are no page features or page context",
}
_KEY_COMMENTS: dict[KeyPath, str] = {
    ("impressions", "key"): "Uniquely identifies an impression.",
    ("impressions", "clicks"): "Only clicks within `window` are attributed.",
    ("history", "refresh"): "How often your serving system receives new clicks. Too low a value inflates metrics.",
    ("contexts",): "The other items on the page, and the user's item histories.",
}


def infer_spec(data_directory: str, options: InferenceOptions) -> str:
    """Return a valid spec as commented YAML. Raises UserError, naming the option to pass, if inference fails."""
    samples, unused_tables = _sample_tables(files.normalize_location(data_directory), options)
    label = find_label(samples, options)
    main = label.main
    other_samples = [sample for sample in samples if sample is not main and sample is not label.clicks]
    label_columns = {SampleColumn(main.name, name) for name in (label.column, label.input_column) if name}
    joined = join_samples(main, other_samples)
    roles = infer_roles(joined, options, label_columns)
    for name, sample in joined.tables.items():
        if "valid_from" in sample.config and not roles.time:
            raise UserError(f"Table '{name}' is versioned by time, but no impression time was detected. Pass --time.")

    impressions = _make_impressions_config(joined, roles)
    if label.clicks:
        attribution = infer_attribution(joined, roles, label.clicks)
        impressions |= attribution.config | {"join": impressions["join"] + attribution.config.get("join", [])}
        labels = attribution.labels
    else:
        impressions["label"] = label.column
        labels = main.rows[label.column]

    events: dict[str, dict[str, Any]] = {}
    for sample in (sample for sample in other_samples if sample.name not in joined.tables):
        if events_config := infer_events_config(joined, roles, sample):
            events[_make_events_name(sample, list(events))] = events_config
        else:
            unused_tables[sample.config["path"]] = "none of its keys matches a column of the joined tables"

    feature_draft = FeatureDraft(joined, roles)
    feature_draft.add_column_features(labels, label_columns)
    feature_draft.add_role_features(list(events))
    if not feature_draft.features:
        raise UserError(f"Table '{main.name}' has no usable feature column. Choose another main table with --table.")
    contexts = feature_draft.infer_contexts()

    used_samples = [sample for sample in samples if sample.config["path"] not in unused_tables]
    sections = {
        "tables": {sample.name: _make_table_config(sample) for sample in [main, *used_samples]},
        "impressions": {key: value for key, value in impressions.items() if value},
        "history": {"refresh": _choose_refresh_interval(joined, roles)},
        "events": events,
        "features": feature_draft.features,
        "contexts": contexts,
        "model": {"name": "dcin-attention" if contexts else "blend"},
        "train": {"learning_rate": 0.003} if contexts else {},
    }
    raw_spec = {key: section for key, section in sections.items() if section}
    Spec.from_dict(raw_spec, "The draft")

    header = [
        f"yaml-language-server: $schema={JSON_SCHEMA_PATH.as_uri()}",
        f"Drafted by `clickmill init` from {len(main.rows):,} sampled impressions with a CTR of {labels.mean():.2%}.",
        "Check the roles under `impressions`, and that every feature is known before the impression.",
    ]
    footers = {
        "tables": [f"Omitted {path}: {reason}." for path, reason in unused_tables.items()],
        "impressions": [
            f"No {role} column was detected, so {effect}. If there is one, pass --{role} COLUMN."
            for role, effect in _MISSING_ROLE_EFFECTS.items()
            if not getattr(roles, role)
        ],
        "features": [f"Omitted {name}: {reason}." for name, reason in feature_draft.omitted_columns.items()],
    }
    return render_yaml(raw_spec, header, _KEY_COMMENTS, footers)


def _sample_tables(data_directory: str, options: InferenceOptions) -> tuple[list[TableSample], dict[str, str]]:
    """Return the samples of the readable tables, and the error message for each other table by its path."""
    samples, errors = [], {}
    for group in group_files(data_directory):
        try:
            samples.append(sample_table(group, options.time_format))
        except UserError as error:
            errors[group.path] = str(error).replace(f"{data_directory}/", "").rstrip(".")
    if not samples:
        details = "".join(f" {path}: {message}." for path, message in list(errors.items())[:3])
        raise UserError(
            f"{data_directory} is not a directory of CSV, TSV, JSON Lines, Parquet or Delta tables.{details}"
        )
    return samples, errors


def _make_impressions_config(joined: JoinedSample, roles: InferredRoles) -> dict[str, Any]:
    joins = []
    for table, column in joined.joins.items():
        on = joined.get_reference(column)
        joins.append(table if on == joined.tables[table].config["key"] else {"table": table, "on": on})
    columns = {role: getattr(roles, role) for role in ("time", "user", "item", "page", "position")}
    references = {role: joined.get_reference(column) for role, column in columns.items() if column}
    return {"from": joined.main.name, "join": joins, "key": roles.key, **references}


def _make_events_name(sample: TableSample, used_names: list[str]) -> str:
    name = naming.split_words(sample.name)[0]
    if not re.fullmatch("[a-z]+", name) or name in BUILTIN_CONTEXTS:
        name = "events"
    return f"{name}{len(used_names) + 1}" if name in used_names else name


def _make_table_config(sample: TableSample) -> dict[str, Any]:
    """Return the table's non-empty keys, with `columns`, `explode` and `derive` last."""
    order = {"columns": 1, "explode": 2, "derive": 3}
    keys = sorted(sample.config, key=lambda key: order.get(key, 0))
    return {key: sample.config[key] for key in keys if sample.config[key] != {}}


def _choose_refresh_interval(joined: JoinedSample, roles: InferredRoles) -> str:
    """Return `1d`, which a daily job can serve, unless the log is too short to accumulate history at that interval."""
    if not roles.time:
        row_count = max(100, joined.main.estimated_row_count // _ROW_INTERVAL_COUNT)
        return f"{round(row_count, 1 - len(str(row_count)))}rows"  # One significant digit.
    sample = joined.tables[roles.time.table]
    times = sample.rows[roles.time.name]
    hours = (times.max() - times.min()).total_seconds() / 3600
    if sample.rows[FILE_COLUMN].nunique() == 1:  # The sample covers only the start of the file, so extrapolate.
        hours *= max(1, sample.estimated_row_count / len(times))
    return "1d" if hours > 96 else "1h" if hours > 4 else "1m"
