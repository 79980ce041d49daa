"""The names of internal columns, which a spec's columns must not use. Matching is case-insensitive, as in Spark."""

import re

# Ingestion adds these to the rows of every table.
INGESTION_COLUMNS = ("_at", "_day", "_time", "_file", "_source", "_row", "_reason", "_detail", "_text", "_hash")
DERIVE_FAILURE_COLUMN = "_derive_failure"

# These occur in the same table as the raw tables' columns and the join aliases.
_RESERVED_RAW_PATTERN = (
    rf"_at|_time|_day|_submission_id|_at_key\d+|_c\d+_\d+|_is_click|_at_day|_at_page|{DERIVE_FAILURE_COLUMN}"
)
# These occur in the same table as the `key` and `keep` columns.
_RESERVED_OUTPUT_PATTERN = (
    "_user|_page|_item|_version|_owner|_position|_target|_outcome|_known|_arrival|_page_index|_rank_of_key"
    "|_missed|_score|_impression_key|_impression_content|_context_.*|_outcome_.*|_weight|_baseline"
)
_FEATURE_PREFIXES = ("_key_", "_group_", "_question_", "_value_")


def is_reserved_raw_name(name: str) -> bool:
    """Whether `name` is unavailable for a raw column or a join alias."""
    return bool(re.fullmatch(_RESERVED_RAW_PATTERN, name.lower()))


def is_reserved_output_name(name: str, features: list[str]) -> bool:
    """Whether `name` is unavailable for a `key` or `keep` column in a spec with these feature names."""
    per_feature_names = (f"{prefix}{feature}".lower() for prefix in _FEATURE_PREFIXES for feature in features)
    return bool(re.fullmatch(_RESERVED_OUTPUT_PATTERN, name.lower())) or name.lower() in per_feature_names
