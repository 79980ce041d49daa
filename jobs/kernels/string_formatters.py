"""The text that Spark's CAST to a string gives for each type."""

from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctr_models.common.buffers import wrap_lists
from ctr_models.common.columns import get_null_mask, to_float64
from jobs.kernels.lists import unwrap_lists
from jobs.kernels.scalars import make_scalar
from jobs.kernels.strings import map_python, replace_selected
from jobs.kernels.types import TIMESTAMP_NTZ

# The years 1 to 9999, in days since 1970.
_MIN_DAY, _END_DAY = -719_162, 2_932_897


def format_values(values: pa.Array) -> pa.Array:
    """Return `CAST(values AS string)`. Binary values keep their bytes, even if those are not valid UTF-8."""
    data_type = values.type
    if pa.types.is_floating(data_type):
        return _format_floats(values)
    if pa.types.is_date(data_type):
        return _format_datetimes(values, values.view(pa.int32()), "D")
    if pa.types.is_timestamp(data_type):
        text = _format_datetimes(values.view(TIMESTAMP_NTZ), values.view(pa.int64()), "us")
        return pc.ascii_rtrim(pc.ascii_rtrim(text, "0"), ".")
    if pa.types.is_binary(data_type):
        return values.view(pa.string())
    if pa.types.is_struct(data_type):
        fields = pc.binary_join_element_wise(*map(_format_members, values.flatten()), ", ") if len(data_type) else ""
        return pc.if_else(values.is_valid(), pc.binary_join_element_wise("{", fields, "}", ""), None)
    if pa.types.is_list(data_type) or pa.types.is_map(data_type):
        elements, offsets = unwrap_lists(values)
        if pa.types.is_map(data_type):
            members, brackets = pc.binary_join_element_wise(*map(_format_members, elements.flatten()), " -> "), "{}"
        else:
            members, brackets = _format_members(elements), "[]"
        joined = pc.binary_join(wrap_lists(members, offsets, values), ", ")
        return pc.binary_join_element_wise(brackets[0], joined, brackets[1], "")
    return values.cast(pa.string())


def _format_members(values: pa.Array) -> pa.Array:
    return format_values(values).fill_null("null")


def _format_floats(values: pa.Array) -> pa.Array:
    """Return Java's `Double.toString` or `Float.toString`, which are scientific outside [0.001, 10**7)."""
    text = values.cast(pa.string())
    has_point = pc.match_substring(text, ".")
    if has_point.false_count:
        suffixed = pc.binary_join_element_wise(text, make_scalar(".0", pa.string()), make_scalar("", pa.string()))
        text = pc.if_else(has_point, text, suffixed)
    magnitudes = np.abs(to_float64(values))
    is_plain = ((magnitudes >= 1e-3) & (magnitudes < 1e7)) | (magnitudes == 0)
    float_class = np.float32 if values.type == pa.float32() else np.float64

    def format_scientific(value: float) -> str:
        if not np.isfinite(value):
            return {"inf": "Infinity", "-inf": "-Infinity", "nan": "NaN"}[str(value)]
        mantissa, exponent = np.format_float_scientific(float_class(value), min_digits=1).split("e")
        return f"{mantissa}E{int(exponent)}"

    format_other = partial(map_python, format_scientific, result_type=pa.string())
    return replace_selected(text, pa.array(~(is_plain | get_null_mask(values))), format_other, values)


def _format_datetimes(values: pa.Array, ticks: pa.Array, unit: str) -> pa.Array:
    """Format `values`, which are `ticks` of the NumPy `unit`. Java gives a sign to a year that is not four digits."""
    ticks_per_day = 1 if unit == "D" else 86_400 * 10**6

    def format_extreme(tick_count: int) -> str:
        days, microseconds = divmod(tick_count, ticks_per_day)
        year, month, day = str(np.datetime64(days, "D")).rsplit("-", 2)
        year = f"{int(year):04d}" if 0 <= int(year) <= 9999 else f"{int(year):+05d}"
        time_of_day = "" if unit == "D" else " " + str(np.datetime64(microseconds, "us"))[11:]
        return f"{year}-{month}-{day}{time_of_day}"

    is_extreme = pc.or_(pc.less(ticks, _MIN_DAY * ticks_per_day), pc.greater_equal(ticks, _END_DAY * ticks_per_day))
    format_other = partial(map_python, format_extreme, result_type=pa.string())
    return replace_selected(values.cast(pa.string()), is_extreme, format_other, ticks)
