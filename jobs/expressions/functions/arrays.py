"""Functions of arrays, including those that take a lambda."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctr_models.common.buffers import wrap_lists
from ctr_models.common.columns import flatten_lists, to_int64
from ctr_models.common.ragged import compute_list_indices
from jobs.expressions.coercion import (
    BIGINT,
    BOOLEAN,
    INT,
    INTEGER_TYPES,
    INTERVAL,
    VOID,
    cast_node,
    find_wider_type,
    is_atomic,
    to_int,
    unify_types,
)
from jobs.expressions.functions.logic import compare_values
from jobs.expressions.nodes import Batch, Node, apply_kernel, get_constant, require
from jobs.kernels.casts import copy_nulls, to_numpy
from jobs.kernels.lists import (
    drop_null_elements,
    filter_elements,
    find_first_true,
    get_elements,
    slice_lists,
    unwrap_lists,
)
from jobs.kernels.scalars import fill_nulls


def _get_element_type(array: Node, must_be_atomic: bool = False) -> pa.DataType:
    require(pa.types.is_list(array.type))
    element_type = array.type.value_type
    require(not must_be_atomic or (is_atomic(element_type) and element_type != VOID))
    return element_type


def _bind_array(*elements: Node) -> Node:
    if not elements:
        return Node(pa.list_(VOID), constant=pa.scalar([], pa.list_(VOID)))

    def interleave(*columns: pa.Array) -> pa.Array:
        indices = np.arange(len(columns) * len(columns[0])).reshape(len(columns), -1).T.ravel()
        offsets = pa.array(np.arange(len(columns[0]) + 1, dtype=np.int32) * len(columns))
        return pa.ListArray.from_arrays(offsets, pa.concat_arrays(columns).take(indices))

    unified = unify_types(elements)
    return apply_kernel(interleave, pa.list_(unified[0].type), *unified)


def _bind_size(null_size: int | None, array: Node) -> Node:
    _get_element_type(array)
    sizes = apply_kernel(pc.list_value_length, INT, array)
    return sizes if null_size is None else apply_kernel(partial(fill_nulls, value=null_size), INT, sizes)


def _bind_subscript(array: Node, index: Node) -> Node:
    def get_at(lists: pa.Array, indices: pa.Array) -> pa.Array:
        return get_elements(lists, to_int64(indices, null_value=-1))

    require(index.type in INTEGER_TYPES)
    return apply_kernel(get_at, _get_element_type(array), array, to_int(index))


def get_position(node: Node) -> int:
    """Return a constant position, which counts from 1 or back from -1. Spark raises an error for 0."""
    position = get_constant(node, INT, "position")
    require(position, "the position cannot be 0")
    return position


def to_indices(lists: pa.Array, position: int) -> np.ndarray:
    """Return the zero-based index of `position` in each of `lists`."""
    return flatten_lists(lists)[1] + position if position < 0 else np.full(len(lists), position - 1)


def _bind_element_at(array: Node, position_node: Node) -> Node:
    element_type, position = _get_element_type(array), get_position(position_node)
    return apply_kernel(lambda lists: get_elements(lists, to_indices(lists, position)), element_type, array)


def _bind_slice(array: Node, start: Node, length_node: Node) -> Node:
    _get_element_type(array)
    position, length = get_position(start), get_constant(length_node, INT, "length")
    require(0 <= length < 2**30, "the length must be between 0 and 2**30")

    def slice_values(lists: pa.Array) -> pa.Array:
        starts = to_indices(lists, position)
        return slice_lists(lists, starts, np.where(starts < 0, 0, starts + length))

    return apply_kernel(slice_values, array.type, array)


def _compute_any(flags: pa.Array, offsets: np.ndarray, lists: pa.Array) -> pa.Array:
    """Return the three-valued OR of the `flags` of each list."""
    is_found = find_first_true(flags, offsets) >= 0
    is_unknown = ~is_found & (find_first_true(flags.is_null(), offsets) >= 0) if flags.null_count else None
    return copy_nulls(lists, pa.array(is_found, mask=is_unknown))


def _bind_search(returns_position: bool, array: Node, value: Node) -> Node:
    def search(lists: pa.Array, values: pa.Array) -> pa.Array:
        elements, offsets = unwrap_lists(lists)
        is_match = compare_values("equal", elements, values.take(compute_list_indices(np.diff(offsets))))
        if returns_position:
            results = copy_nulls(lists, pa.array(find_first_true(is_match, offsets) + 1, BIGINT))
        else:
            results = _compute_any(is_match, offsets, lists)
        return copy_nulls(values, results)

    element_type = _get_element_type(array, must_be_atomic=True)
    common_type = find_wider_type(element_type, value.type)
    has_decimal = pa.types.is_decimal(element_type) or pa.types.is_decimal(value.type)
    require(value.type != VOID and (element_type == value.type or not has_decimal))
    arguments = cast_node(array, pa.list_(common_type)), cast_node(value, common_type)
    return apply_kernel(search, BIGINT if returns_position else BOOLEAN, *arguments)


def _bind_extremum(select: np.ufunc, array: Node) -> Node:
    def find_extremum(lists: pa.Array) -> pa.Array:
        elements, offsets = unwrap_lists(lists)
        if elements.null_count == len(elements):
            return pa.nulls(len(lists), elements.type)
        elements, offsets = drop_null_elements(elements, offsets)
        is_integer = elements.type in INTEGER_TYPES
        keys = to_numpy(elements) if is_integer else pc.rank(elements, tiebreaker="dense").to_numpy()
        is_empty = offsets[1:] == offsets[:-1]
        best_keys = np.zeros(len(lists), keys.dtype)
        best_keys[~is_empty] = select.reduceat(keys, offsets[:-1][~is_empty])
        if is_integer:
            return pa.array(best_keys, mask=is_empty)
        indices = find_first_true(pa.array(keys == best_keys[compute_list_indices(np.diff(offsets))]), offsets)
        return elements.take(pa.array(offsets[:-1] + indices, mask=is_empty))

    return apply_kernel(find_extremum, _get_element_type(array, must_be_atomic=True), array)


def _bind_distinct(array: Node) -> Node:
    def deduplicate(lists: pa.Array) -> pa.Array:
        elements, offsets = unwrap_lists(lists)
        codes = elements.dictionary_encode(null_encoding="encode").indices.to_numpy()
        is_first = np.zeros(len(elements), bool)
        is_first[np.unique(compute_list_indices(np.diff(offsets)) << 32 | codes, return_index=True)[1]] = True
        return wrap_lists(*filter_elements(elements, offsets, pa.array(is_first)), lists)

    require(not pa.types.is_floating(_get_element_type(array, must_be_atomic=True)))
    return apply_kernel(deduplicate, array.type, array)


def get_lambda_parameters(function_name: str, array: Node, names: Sequence[str]) -> dict[str, Node]:
    """Return a node for each parameter of a lambda on `array`: the element, and optionally its index."""
    require(len(set(names)) == len(names) <= (2 if function_name in ("transform", "filter") else 1))
    return dict(zip(names, [Node(_get_element_type(array)), Node(INT)], strict=False))


def _bind_lambda(function_name: str, array: Node, parameters: list[Node], body: Node) -> Node:
    def compute(batch: Batch) -> pa.Array:
        lists = batch.evaluate(array)
        elements, offsets = unwrap_lists(lists)
        parent_indices = compute_list_indices(np.diff(offsets))
        parameter_values = {parameters[0]: elements}
        if len(parameters) > 1:
            parameter_values[parameters[1]] = pa.array(np.arange(len(elements)) - offsets[parent_indices], INT)
        results = batch.select_rows(parent_indices, parameter_values).evaluate(body)
        match function_name:
            case "transform":
                return wrap_lists(results, offsets, lists)
            case "filter":
                return wrap_lists(*filter_elements(elements, offsets, results), lists)
            case "exists":
                return _compute_any(results, offsets, lists)
        return pc.invert(_compute_any(pc.invert(results), offsets, lists))

    require(body.type != INTERVAL if function_name == "transform" else body.type == BOOLEAN)
    return Node({"transform": pa.list_(body.type), "filter": array.type}.get(function_name, BOOLEAN), compute)


HIGHER_ORDER_FUNCTIONS = {name: partial(_bind_lambda, name) for name in ("transform", "filter", "exists", "forall")}
FUNCTIONS: dict[str, Callable[..., Node]] = {
    "array": _bind_array,
    "size": partial(_bind_size, -1),
    "array_size": partial(_bind_size, None),
    "[]": _bind_subscript,
    "element_at": _bind_element_at,
    "try_element_at": _bind_element_at,
    "slice": _bind_slice,
    "array_contains": partial(_bind_search, False),
    "array_position": partial(_bind_search, True),
    "array_min": partial(_bind_extremum, np.minimum),
    "array_max": partial(_bind_extremum, np.maximum),
    "array_distinct": _bind_distinct,
}
