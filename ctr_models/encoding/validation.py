"""Detection of rows that are not from a feature table, but have its column names."""

from collections.abc import Mapping
from typing import Literal

import numpy as np
import pyarrow as pa

from ctr_models.encoding.stacking import StackedIds, split_rows, stack_categories, stack_id_lists
from schemas.errors import UserError
from schemas.manifest import TIME_COLUMN

# What a column of the feature table stores. Each value is also its description in an error message.
type ColumnFormat = Literal["int64 hashes", "lists of int64 hashes", "floats", "lists of floats"]

_REMEDY = "Pass rows of the feature table, or score raw rows with `clickmill score` or `clickmill.Ranker`."
# Hashes are uniform over int64. One falls below the first bound, and two distinct ones both fall below the second, with
# a probability of 2^-40.
_MAX_RAW_ID, _MAX_RAW_ID_OF_SEVERAL = 2**23, 2**43


def validate_columns(table: pa.Table, formats: Mapping[str, ColumnFormat], argument_name: str) -> None:
    """Raise `UserError`, naming the column, unless each column of `formats` has the feature table's type and values."""
    schema, present = table.schema, set(table.column_names)
    if missing := [name for name in formats if name not in present]:
        raise UserError(f"The {argument_name} lack columns that the model reads: {', '.join(missing)}. {_REMEDY}")
    for name, column_format in formats.items():
        if (index := schema.get_field_index(name)) < 0:
            raise UserError(f"The {argument_name} have several columns named '{name}'. Drop all but one.")
        if not _has_format(data_type := schema.field(index).type, column_format):
            raise UserError(
                f"Column '{name}' has type {data_type}. Expected {column_format}, as in the feature table. {_REMEDY}"
            )
    category_names = [name for name in formats if formats[name] == "int64 hashes"]
    list_names = [name for name in formats if formats[name] == "lists of int64 hashes"]
    for chunk in split_rows(table):
        if category_names:
            _reject_raw_ids(category_names, stack_categories(chunk, category_names))
        if list_names:
            _reject_raw_ids(list_names, stack_id_lists(chunk, list_names)[0])
    # Raw numbers look like numeric features, so only the other columns can show where the rows are from.
    if not category_names and not list_names and len(schema) > len(formats) and TIME_COLUMN not in present:
        raise UserError(
            f"The {argument_name} lack the column '{TIME_COLUMN}', which every feature table has. {_REMEDY}"
        )


def _has_format(data_type: pa.DataType, column_format: ColumnFormat) -> bool:
    """Also accept the types that result from a round trip through pandas or Polars without a change of values."""
    if column_format.startswith("lists") and not pa.types.is_null(data_type):
        if not isinstance(data_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
            return False
        data_type = data_type.value_type
    if pa.types.is_dictionary(data_type):
        data_type = data_type.value_type
    has_type = pa.types.is_floating if column_format.endswith("floats") else pa.types.is_int64
    return has_type(data_type) or pa.types.is_null(data_type)


def _reject_raw_ids(names: list[str], ids: StackedIds) -> None:
    is_valid = np.ones(len(ids.values), bool)
    is_valid[ids.null_indices] = False
    is_small = is_valid & (ids.values > -_MAX_RAW_ID_OF_SEVERAL) & (ids.values < _MAX_RAW_ID_OF_SEVERAL)
    if not is_small.any():
        return
    for name, column_slice in zip(names, ids.column_slices, strict=True):
        values = ids.values[column_slice][is_valid[column_slice]]
        if not len(values):
            continue
        low, high = int(values.min()), int(values.max())
        if max(-low, high) < (_MAX_RAW_ID if low == high else _MAX_RAW_ID_OF_SEVERAL):
            raise UserError(
                f"Column '{name}' has raw ids, such as {values[0]}. Expected 64-bit hashes, as in the feature table. "
                f"{_REMEDY}"
            )
