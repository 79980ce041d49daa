"""Evaluation of a LightGBM text model, with the same results as `Booster.predict` and without importing LightGBM.

A node always precedes its children. One pass over a tree's nodes therefore moves a block of rows to their leaves, with
SIMD instructions and no branch that depends on a row. Values are first replaced with their bin among the trees'
thresholds. Bins and nodes usually fit in a byte, so that one AVX2 instruction processes 32 rows.
"""

import re
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ctr_models.common.jit import compile_kernel
from ctr_models.common.ragged import compute_list_indices, compute_offsets

_BLOCK_ROWS = 256
_ZERO_THRESHOLD = float(np.float32(1e-35))  # LightGBM reads a value of at most this magnitude as 0.
# The bits of a node's `decision_type`.
_IS_CATEGORICAL, _DEFAULT_LEFT, _NAN_IS_MISSING = 1, 2, 8


class _Conditions(NamedTuple):
    """Each moves the rows at `node` to `left` if low <= row[column] <= high, and otherwise to `right`.

    Nodes are numbered within their tree, and leaf i is the node ~i. A split on several categories has a condition for
    each, in which `right` is the node itself except in the last.
    """

    node: np.ndarray
    column: np.ndarray
    low: np.ndarray
    high: np.ndarray
    is_nan_left: np.ndarray
    left: np.ndarray
    right: np.ndarray


class _BinnedConditions(NamedTuple):
    """Each moves the rows at `node` to `left` if low <= bin <= low + span, and otherwise to `right`.

    All but `column` have the smallest unsigned type that fits. A tree's leaves are numbered before its other nodes.
    """

    node: np.ndarray
    column: np.ndarray  # Into `_Bins.columns`.
    low: np.ndarray
    span: np.ndarray
    left: np.ndarray
    right: np.ndarray


class _Bins(NamedTuple):
    """A value's bin is 0 for NaN, and otherwise 1 + the number of its column's thresholds that it exceeds."""

    columns: np.ndarray  # The matrix columns that the trees read.
    threshold_offsets: np.ndarray  # [columns + 1]
    thresholds: np.ndarray


class TreeEnsemble:
    """The trees of a binary model with constant leaves and without `zero_as_missing`. Its methods release the GIL."""

    def __init__(self, model_text: str) -> None:
        self._leaf_values, leaf_counts = _parse_arrays(model_text, "leaf_value", np.float64)
        self._leaf_offsets, self.tree_count = compute_offsets(leaf_counts), len(leaf_counts)
        conditions, self._condition_offsets = _parse_conditions(model_text, leaf_counts - 1)
        self._conditions, self._bins = _bin_conditions(conditions, leaf_counts.repeat(np.diff(self._condition_offsets)))
        self._last_column = int(conditions.column.max(initial=-1))

    def predict_logits(self, matrix: np.ndarray) -> np.ndarray:
        """Return the float64 sum [rows] of the leaf values that each row of `matrix` [rows, inputs] reaches."""
        return self._evaluate_trees(matrix, np.empty((0, 0), np.int64))

    def predict_leaves(self, matrix: np.ndarray) -> np.ndarray:
        """Return the index [trees, rows] of the leaf that each row of `matrix` [rows, inputs] reaches."""
        leaves = np.empty((self.tree_count, len(matrix)), np.int64)
        self._evaluate_trees(matrix, leaves)
        return leaves

    def _evaluate_trees(self, matrix: np.ndarray, leaves: np.ndarray) -> np.ndarray:
        if matrix.shape[1] <= self._last_column:
            raise ValueError(f"The trees read column {self._last_column} of a {matrix.shape} matrix.")
        columns = np.ascontiguousarray(matrix.T, np.float64)
        trees = tuple(self._conditions), self._condition_offsets, self._leaf_values, self._leaf_offsets
        return _evaluate_trees(columns, tuple(self._bins), *trees, leaves)


def _parse_arrays(model_text: str, key: str, dtype: type) -> tuple[np.ndarray, np.ndarray]:
    """Return the concatenated values of all lines `key=...`, and each line's value count."""
    lines = [line.split() for line in re.findall(rf"\n{key}=(.*)", model_text)]
    values = [value for line in lines for value in line]
    return np.array(values, dtype), np.array([len(line) for line in lines], np.int64)


def _parse_categories(model_text: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the categories that go left at each categorical node, concatenated, and each node's category count."""
    boundaries, line_lengths = _parse_arrays(model_text, "cat_boundaries", np.int64)
    word_counts = np.delete(np.diff(boundaries), compute_offsets(line_lengths)[1:-1] - 1)
    bitsets, _ = _parse_arrays(model_text, "cat_threshold", np.uint32)
    bits = np.flatnonzero(np.unpackbits(bitsets.view(np.uint8), bitorder="little"))
    nodes = compute_list_indices(word_counts)[bits // 32]
    return bits - 32 * compute_offsets(word_counts)[nodes], np.bincount(nodes, minlength=len(word_counts))


def _parse_conditions(model_text: str, node_counts: np.ndarray) -> tuple[_Conditions, np.ndarray]:
    """Return the conditions of all trees, and the offsets that delimit each tree's."""
    column, decision_type, left, right = (
        _parse_arrays(model_text, key, np.int64)[0]
        for key in ("split_feature", "decision_type", "left_child", "right_child")
    )
    threshold, _ = _parse_arrays(model_text, "threshold", np.float64)
    is_categorical, condition_counts = decision_type & _IS_CATEGORICAL > 0, np.ones(len(column), np.int64)
    categories, condition_counts[is_categorical] = _parse_categories(model_text)
    is_nan_left = np.where(decision_type & _NAN_IS_MISSING, decision_type & _DEFAULT_LEFT > 0, threshold >= 0)

    node_offsets, condition_offsets = compute_offsets(node_counts), compute_offsets(condition_counts)
    sources = compute_list_indices(condition_counts)
    node = sources - np.repeat(node_offsets[:-1], node_counts)[sources]
    low, high = np.full(len(sources), -np.inf), threshold[sources]
    low[is_categorical[sources]] = high[is_categorical[sources]] = categories
    is_last = np.arange(len(sources)) == condition_offsets[sources + 1] - 1
    is_nan_left, right = (is_nan_left & ~is_categorical)[sources], np.where(is_last, right[sources], node)
    conditions = _Conditions(node, column[sources], low, high, is_nan_left, left[sources], right)
    return conditions, condition_offsets[node_offsets]


def _bin_conditions(conditions: _Conditions, leaf_counts: np.ndarray) -> tuple[_BinnedConditions, _Bins]:
    """`leaf_counts` has the leaf count of each condition's tree."""
    columns, column_indices = np.unique(conditions.column, return_inverse=True)
    has_low, exclusive_low = conditions.low > -np.inf, np.nextafter(conditions.low, -np.inf)
    low, high, thresholds = np.empty(len(has_low), np.int64), np.empty(len(has_low), np.int64), []
    order, offsets = np.argsort(column_indices), compute_offsets(np.bincount(column_indices))
    for indices in (order[start:end] for start, end in pairwise(offsets)):
        column_thresholds = np.union1d(conditions.high[indices], exclusive_low[indices][has_low[indices]])
        low[indices] = 1 + column_thresholds.searchsorted(conditions.low[indices])
        high[indices] = 1 + column_thresholds.searchsorted(conditions.high[indices])
        thresholds.append(column_thresholds)
    low[conditions.is_nan_left] = 0  # Only numeric splits, which have no lower bound.
    node, left, right = (
        np.where(nodes < 0, ~nodes, leaf_counts + nodes)
        for nodes in (conditions.node, conditions.left, conditions.right)
    )
    dtype = np.min_scalar_type(max(high.max(initial=0) + 1, node.max(initial=0)))
    node, low, span, left, right = (values.astype(dtype) for values in (node, low, high - low, left, right))
    threshold_offsets = compute_offsets(np.array([len(values) for values in thresholds], np.int64))
    bins = _Bins(columns, threshold_offsets, np.concatenate([np.empty(0), *thresholds]))
    return _BinnedConditions(node, column_indices.astype(np.uint32), low, span, left, right), bins


@compile_kernel()
def _evaluate_trees(
    columns: np.ndarray,
    bins: tuple[np.ndarray, ...],
    conditions: tuple[np.ndarray, ...],
    condition_offsets: np.ndarray,
    leaf_values: np.ndarray,
    leaf_offsets: np.ndarray,
    leaves: np.ndarray,
) -> np.ndarray:
    """Return the logits of `columns` [inputs, rows]. Also fill `leaves` [trees, rows], unless it is empty."""
    logits, dtype = np.zeros(columns.shape[1]), conditions[0].dtype
    block, row_nodes = np.zeros((len(bins[0]), _BLOCK_ROWS), dtype), np.empty(_BLOCK_ROWS, dtype)
    for start in range(0, len(logits), _BLOCK_ROWS):
        block_logits = logits[start : start + _BLOCK_ROWS]
        _find_bins(columns, start, bins, block)
        for tree in range(len(leaf_offsets) - 1):
            first, end = condition_offsets[tree], condition_offsets[tree + 1]
            row_nodes[:] = conditions[0][first] if first < end else 0
            _apply_conditions(block, conditions, first, end, row_nodes)
            tree_values = leaf_values[leaf_offsets[tree] :]
            for row in range(len(block_logits)):
                block_logits[row] += tree_values[row_nodes[row]]
            if len(leaves):
                for row in range(len(block_logits)):
                    leaves[tree, start + row] = row_nodes[row]
    return logits


@compile_kernel()
def _find_bins(columns: np.ndarray, start: int, bins: tuple[np.ndarray, ...], block: np.ndarray) -> None:
    """Fill `block` with the bins of the rows from `start`. With SIMD, a linear search is faster than a binary one."""
    column_indices, threshold_offsets, thresholds = bins
    row_count = min(_BLOCK_ROWS, columns.shape[1] - start)
    values, counts = np.empty(row_count), np.empty(row_count, np.int64)
    for index, column in enumerate(column_indices):
        source = columns[column, start : start + row_count]
        for row in range(row_count):
            values[row] = 0 if abs(source[row]) <= _ZERO_THRESHOLD else source[row]
            counts[row] = not np.isnan(source[row])
        for threshold in thresholds[threshold_offsets[index] : threshold_offsets[index + 1]]:
            for row in range(row_count):
                counts[row] += values[row] > threshold
        for row in range(row_count):
            block[index, row] = counts[row]


@compile_kernel(inline="always")
def _apply_conditions(
    block: np.ndarray, conditions: tuple[np.ndarray, ...], first: int, end: int, row_nodes: np.ndarray
) -> None:
    nodes, columns, lows, spans, lefts, rights = conditions
    narrow = row_nodes.dtype.type  # Numba widens each result to 64 bits. The subtractions must wrap around.
    for index in range(first, end):
        node, column, low, span = nodes[index], columns[index], lows[index], spans[index]
        left_step, right_step = narrow(lefts[index] - node), narrow(rights[index] - node)
        for row in range(_BLOCK_ROWS):
            step = left_step if narrow(block[column, row] - low) <= span else right_step
            row_nodes[row] += step if row_nodes[row] == node else narrow(0)
