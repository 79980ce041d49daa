"""Functions of strings. Positions and lengths count code points."""

import operator
from collections.abc import Callable
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctr_models.common.buffers import get_string_buffers, wrap_lists, wrap_strings
from jobs.expressions.coercion import BOOLEAN, INT, STRING, to_int, to_string
from jobs.expressions.functions.arrays import get_position, to_indices
from jobs.expressions.nodes import Node, apply_kernel, get_constant, make_literal, require
from jobs.kernels.casts import copy_nulls, keep_where, to_numpy
from jobs.kernels.lists import filter_elements, get_elements, slice_lists, unwrap_lists
from jobs.kernels.scalars import fill_nulls
from jobs.kernels.strings import lower_strings, upper_strings
lazy from jobs.kernels import loops


def _bind_unary(kernel: Callable[..., pa.Array], result_type: pa.DataType, value: Node) -> Node:
    return apply_kernel(kernel, result_type, to_string(value))


def _get_delimiter(node: Node) -> str:
    delimiter = get_constant(node, STRING, "search string")
    require(delimiter, "the search string cannot be empty")
    return delimiter


def can_overlap(delimiter: str) -> bool:
    """Whether two occurrences of `delimiter` can share characters, as `::` does in `:::`."""
    return any(delimiter.startswith(delimiter[offset:]) for offset in range(1, len(delimiter)))


def _bind_concat(first: Node, *others: Node) -> Node:
    parts = map(to_string, [first, *others, make_literal("")])
    return apply_kernel(pc.binary_join_element_wise, STRING, *parts, accepts_scalars=True)


def _bind_concat_ws(separator_node: Node, first: Node, *others: Node) -> Node:
    separator = get_constant(separator_node, STRING, "separator")

    def prefix_separator(values: pa.Array) -> pa.Array:
        if values.type != STRING:
            elements, offsets = unwrap_lists(values)
            lists = wrap_lists(*filter_elements(elements, offsets, elements.is_valid()), values)
            values = keep_where(pc.greater(lists.value_lengths(), 0), pc.binary_join(lists, separator))
        return pc.binary_join_element_wise("", values, separator).fill_null("")

    def join(*parts: pa.Array) -> pa.Array:
        return pc.utf8_slice_codeunits(pc.binary_join_element_wise(*map(prefix_separator, parts), ""), len(separator))

    parts = (part if part.type == pa.list_(STRING) else to_string(part) for part in [first, *others])
    return apply_kernel(join, STRING, *parts)


def _bind_trim(kernel: Callable[..., pa.Array], first: Node, second: Node | None = None) -> Node:
    characters = get_constant(first, STRING, "set of characters") if second else " "
    return _bind_unary(partial(kernel, characters=characters), STRING, second or first)


def _slice_strings(strings: pa.Array, position_values: pa.Array, length_values: pa.Array) -> pa.Array:
    positions, lengths = (to_numpy(values).astype(np.int64) for values in (position_values, length_values))
    data, offsets = loops.slice_strings(*get_string_buffers(strings), positions, lengths)
    return copy_nulls(position_values, copy_nulls(length_values, wrap_strings(data, offsets, nulls_from=strings)))


def _bind_substring(value: Node, position: Node, length: Node | None = None) -> Node:
    length = to_int(length) if length else make_literal(2**31 - 1, INT)
    return apply_kernel(_slice_strings, STRING, to_string(value), to_int(position), length)


def _bind_right(value: Node, length: Node) -> Node:
    def slice_end(strings: pa.Array, lengths: pa.Array) -> pa.Array:
        return _slice_strings(strings, pc.negate(lengths), lengths)

    return apply_kernel(slice_end, STRING, to_string(value), to_int(length))


def _bind_substring_index(value: Node, delimiter_node: Node, count_node: Node) -> Node:
    delimiter, count = _get_delimiter(delimiter_node), get_position(count_node)
    require(abs(count) == 1 or not can_overlap(delimiter), "occurrences of the delimiter cannot overlap")

    def select_parts(strings: pa.Array) -> pa.Array:
        parts = pc.split_pattern(strings, delimiter, max_splits=abs(count), reverse=count < 0)
        indices = to_indices(parts, count)
        if abs(count) == 1:
            return get_elements(parts, indices)
        return pc.binary_join(slice_lists(parts, *((0, count) if count > 0 else (indices, indices - count))), delimiter)

    return _bind_unary(select_parts, STRING, value)


def _bind_split_part(value: Node, delimiter_node: Node, position_node: Node) -> Node:
    delimiter, position = _get_delimiter(delimiter_node), get_position(position_node)

    def select_part(strings: pa.Array) -> pa.Array:
        parts = pc.split_pattern(strings, delimiter)
        return copy_nulls(strings, fill_nulls(get_elements(parts, to_indices(parts, position)), ""))

    return _bind_unary(select_part, STRING, value)


def _bind_replace(value: Node, search: Node, replacement_node: Node | None = None) -> Node:
    replacement = get_constant(replacement_node, STRING, "replacement") if replacement_node else ""
    kernel = partial(pc.replace_substring, pattern=_get_delimiter(search), replacement=replacement)
    return _bind_unary(kernel, STRING, value)


def _bind_instr(value: Node, search: Node) -> Node:
    delimiter = _get_delimiter(search)

    def find_position(strings: pa.Array) -> pa.Array:
        parts = pc.split_pattern(strings, delimiter, max_splits=1)
        positions = pc.add(pc.utf8_length(get_elements(parts, to_indices(parts, 1))), 1)
        return pc.if_else(pc.equal(parts.value_lengths(), 2), positions, 0).cast(INT)

    return _bind_unary(find_position, INT, value)


def _bind_search(kernel: Callable[..., pa.Array], test: Callable[[str, str], bool], value: Node, search: Node) -> Node:
    def test_rows(strings: pa.Array, searches: pa.Array) -> pa.Array:
        pairs = zip(strings.to_pylist(), searches.to_pylist(), strict=True)
        return pa.array([None if None in pair else test(*pair) for pair in pairs], BOOLEAN)

    search = to_string(search)
    if search.constant is not None and (pattern := search.constant.as_py()):
        return _bind_unary(partial(kernel, pattern=pattern), BOOLEAN, value)
    return apply_kernel(test_rows, BOOLEAN, to_string(value), search)


def _bind_pad(
    kernel: Callable[..., pa.Array], value: Node, length_node: Node, padding_node: Node | None = None
) -> Node:
    length = get_constant(length_node, INT, "length")
    padding = get_constant(padding_node, STRING, "padding") if padding_node else " "
    require(length > 0 and len(padding) == 1, "the length must be positive, and the padding one character")
    return _bind_unary(
        lambda strings: kernel(pc.utf8_slice_codeunits(strings, 0, length), length, padding), STRING, value
    )


FUNCTIONS: dict[str, Callable[..., Node]] = {
    "||": _bind_concat,
    "concat": _bind_concat,
    "concat_ws": _bind_concat_ws,
    "length": partial(_bind_unary, pc.utf8_length, INT),
    "lower": partial(_bind_unary, lower_strings, STRING),
    "upper": partial(_bind_unary, upper_strings, STRING),
    "trim": partial(_bind_trim, pc.utf8_trim),
    "ltrim": partial(_bind_trim, pc.utf8_ltrim),
    "rtrim": partial(_bind_trim, pc.utf8_rtrim),
    "substring": _bind_substring,
    "left": lambda value, length: _bind_substring(value, make_literal(1, INT), length),
    "right": _bind_right,
    "substring_index": _bind_substring_index,
    "split_part": _bind_split_part,
    "replace": _bind_replace,
    "instr": _bind_instr,
    "contains": partial(_bind_search, pc.match_substring, operator.contains),
    "startswith": partial(_bind_search, pc.starts_with, str.startswith),
    "endswith": partial(_bind_search, pc.ends_with, str.endswith),
    "lpad": partial(_bind_pad, pc.utf8_lpad),
    "rpad": partial(_bind_pad, pc.utf8_rpad),
}
