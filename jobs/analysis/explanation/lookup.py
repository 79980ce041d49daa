"""Finds one impression in a feature table."""

from collections.abc import Mapping, Sequence
from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc

from ctr_models.common import files
from schemas.errors import UserError, format_suggestion
from schemas.manifest import Manifest
from schemas.spec import Spec


def parse_key(spec: Spec, assignments: Sequence[str]) -> dict[str, str]:
    """Parse the command line's `COLUMN=VALUE` assignments."""
    column_names, key = [*spec.impressions.key, *spec.impressions.keep], {}
    for assignment in assignments:
        # A column name may itself contain "=", so the search starts after the longest matching name.
        start = max((len(name) for name in column_names if assignment.startswith(f"{name}=")), default=0)
        separator_index = assignment.find("=", start)
        if separator_index < 0:
            raise UserError(f"Write '{assignment}' as COLUMN=VALUE.")
        key[assignment[:separator_index]] = assignment[separator_index + 1 :]
    return key


def find_row(manifest: Manifest, key: Mapping[str, object]) -> tuple[pa.Table, int]:
    """Return the row that matches `key`, and its day. Raises UserError unless there is exactly one."""
    column_names, key_hint = [*manifest.keys, *manifest.keep], f"Specify all of {', '.join(manifest.keys)}."
    if not key:
        raise UserError(f"The impression's key is empty. {key_hint}")
    for name in key:
        if name not in column_names:
            suggestion = format_suggestion(name, column_names)
            raise UserError(f"'{name}' is not a key column of the feature table. {suggestion}")
    match_count, last_match = 0, None
    for file in manifest.files:
        parquet = files.open_parquet(file.path)
        for row_group in range(parquet.num_row_groups):
            mask = match_key(parquet.read_row_group(row_group, list(key)), key)
            if count := pc.sum(mask).as_py():
                match_count += count
                last_match = parquet, row_group, mask, file.day
    if match_count != 1 or not last_match:
        conditions = " ".join(f"{name}={value}" for name, value in key.items())
        hint = key_hint if match_count else "The table has only prediction rows."
        raise UserError(f"{match_count:,} impressions have {conditions}, and exactly one is needed. {hint}")
    parquet, row_group, mask, day = last_match
    return parquet.read_row_group(row_group).filter(mask), day


def match_key(rows: pa.Table, key: Mapping[str, object]) -> pa.ChunkedArray:
    """Return a mask of the `rows` that have all values of `key`."""
    return reduce(pc.and_, (_match_value(rows[name], name, value) for name, value in key.items()))


def _match_value(values: pa.ChunkedArray, column_name: str, value: object) -> pa.ChunkedArray:
    """Compare `values` with `value`, cast to their type. A timestamp without a time zone is in UTC."""
    if value is None:
        return values.is_null()
    needs_utc_suffix = pa.types.is_timestamp(values.type) and isinstance(value, str) and not value.endswith("Z")
    try:
        return pc.equal(values, pa.scalar(f"{value}Z" if needs_utc_suffix else value).cast(values.type))
    except pa.ArrowException, OverflowError:
        raise UserError(f"'{value}' is not a valid value for {column_name}, which has type {values.type}.") from None
