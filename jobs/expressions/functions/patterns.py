"""Functions that take a LIKE pattern or a regular expression. RE2 runs them where it can, and Python otherwise."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctr_models.common.buffers import wrap_lists
from jobs.expressions.coercion import BOOLEAN, INT, STRING, to_string
from jobs.expressions.functions.strings import can_overlap
from jobs.expressions.java_regex import JavaRegex, escape_character, parse_literal, translate_regex
from jobs.expressions.nodes import Node, apply_kernel, get_constant, require
from jobs.kernels.lists import unwrap_lists
from jobs.kernels.scalars import fill_nulls
from jobs.kernels.strings import lower_strings, map_distinct

_STRING_ARRAY = pa.list_(STRING)
# Arrow compiles an RE2 pattern on every call, which takes longer than Python's compiled pattern on this much text.
_MAX_PYTHON_BYTES = 256

type _ArrowKernel = Callable[[pa.Array], pa.Array | None]
"""Returns None if RE2 cannot match these strings as Java does."""


def _bind_like(value: Node, pattern: Node) -> Node:
    tokens = re.findall(r"\\.?|.", get_constant(pattern, STRING, "pattern"), re.DOTALL)
    require(all(token[0] != "\\" or token[1:] in ("%", "_", "\\") for token in tokens), "an escape is invalid")
    regex = "".join({"%": ".*", "_": "."}.get(token) or escape_character(token[-1]) for token in tokens)
    return apply_kernel(partial(pc.match_substring_regex, pattern=rf"(?s)\A{regex}\z"), BOOLEAN, to_string(value))


def _bind_ilike(value: Node, pattern: Node) -> Node:
    return _bind_like(*(apply_kernel(lower_strings, STRING, to_string(node)) for node in (value, pattern)))


def _apply_regex(
    regex: JavaRegex,
    run_arrow: _ArrowKernel | None,
    run_python: Callable[[str], Any],
    result_type: pa.DataType,
    value: Node,
) -> Node:
    def compute_in_python(strings: pa.Array) -> pa.Array:
        return pa.array(list(map(run_python, strings.to_pylist())), result_type)

    def compute(strings: pa.Array) -> pa.Array:
        if strings.nbytes <= _MAX_PYTHON_BYTES and not regex.can_backtrack_deeply:
            with suppress(UnicodeDecodeError):
                return compute_in_python(strings)
        results = run_arrow(strings) if run_arrow else None
        return compute_in_python(strings) if results is None else results

    return apply_kernel(partial(map_distinct, compute), result_type, to_string(value))


def _bind_re2(regex: JavaRegex, run_re2: Callable[[pa.Array, str], pa.Array]) -> _ArrowKernel:
    return lambda strings: run_re2(strings, re2) if (re2 := regex.get_re2(strings)) else None


def _get_regex(pattern: Node, must_consume: bool = False) -> JavaRegex:
    regex = translate_regex(get_constant(pattern, STRING, "pattern"))
    # The engines resume at different offsets after an empty match.
    require(not (must_consume and regex.can_match_empty), "the pattern cannot match the empty string")
    return regex


def _bind_rlike(value: Node, pattern: Node) -> Node:
    regex = _get_regex(pattern)
    match_with_re2 = _bind_re2(regex, pc.match_substring_regex)
    return _apply_regex(regex, match_with_re2, lambda text: bool(regex.python.search(text)), BOOLEAN, value)


def _bind_extract(value: Node, pattern: Node, group_node: Node | None = None) -> Node:
    regex, group = _get_regex(pattern), get_constant(group_node, INT, "group") if group_node else 1
    require(0 <= group <= regex.python.groups, f"the pattern has no group {group}")

    def extract_with_re2(strings: pa.Array, re2: str) -> pa.Array:
        groups = pc.extract_regex(strings, re2 if group else f"(?P<g0>{re2})")
        return fill_nulls(pc.struct_field(groups, f"g{group}"), "")

    def extract_with_python(text: str) -> str:
        match = regex.python.search(text)
        return (match and match[group]) or ""

    return _apply_regex(regex, _bind_re2(regex, extract_with_re2), extract_with_python, STRING, value)


def _bind_replace(value: Node, pattern: Node, replacement_node: Node) -> Node:
    regex, replacement = _get_regex(pattern, must_consume=True), get_constant(replacement_node, STRING, "replacement")
    is_supported = re.fullmatch(rf"(?:[^\\$]|\$[0-{min(regex.python.groups, 9)}](?![0-9]))*", replacement)
    require(is_supported, "the replacement cannot have a backslash, or a $ without the digit of a group")
    python_template = re.sub(r"\$(.)", r"\\g<\1>", replacement)

    def replace_with_re2(strings: pa.Array, re2: str) -> pa.Array:
        return pc.replace_substring_regex(strings, re2, replacement.replace("$", "\\"))

    replace_with_python = partial(regex.python.sub, python_template)
    return _apply_regex(regex, _bind_re2(regex, replace_with_re2), replace_with_python, STRING, value)


def _bind_split(value: Node, pattern_node: Node) -> Node:
    regex, pattern = _get_regex(pattern_node, must_consume=True), get_constant(pattern_node, STRING, "pattern")
    if delimiter := parse_literal(pattern):
        return apply_kernel(partial(pc.split_pattern, pattern=delimiter), _STRING_ARRAY, to_string(value))

    def split_with_python(text: str) -> list[str]:
        return regex.python.split(text)[:: regex.python.groups + 1]

    # Arrow matches each remainder of a string separately, which would move an anchor.
    split_with_re2 = None if regex.has_anchor else _bind_re2(regex, pc.split_pattern_regex)
    split_with_arrow = _find_lookahead_splitter(pattern) or split_with_re2
    return _apply_regex(regex, split_with_arrow, split_with_python, _STRING_ARRAY, value)


def _find_lookahead_splitter(pattern: str) -> Callable[[pa.Array], pa.Array] | None:
    """Return a kernel for a pattern such as `, (?=[0-9]+:)`, whose lookahead cannot reach the next delimiter."""
    match = re.fullmatch(r"([^(]+)\(\?=([^()]+)\)", pattern)
    delimiter = match and parse_literal(match[1])
    if not match or not delimiter or can_overlap(delimiter):
        return None
    lookahead = translate_regex(match[2])
    if not lookahead.re2 or lookahead.has_anchor:
        return None
    atoms = re.findall(r"\[[^\]]*\]|\\x..|[^*+?{}|]", lookahead.re2)
    if any(re.fullmatch(atom, delimiter[0]) for atom in atoms):
        return None

    def split(strings: pa.Array) -> pa.Array:
        """Split at every delimiter, and then rejoin the pieces that do not start with the lookahead."""
        pieces, offsets = unwrap_lists(pc.split_pattern(strings, delimiter))
        is_start = pc.match_substring_regex(pieces, rf"\A(?:{lookahead.re2})").to_numpy(zero_copy_only=False)
        is_start[offsets[:-1]] = True
        starts = np.append(np.flatnonzero(is_start), len(pieces))
        parts = pc.binary_join(pa.ListArray.from_arrays(pa.array(starts, INT), pieces), delimiter)
        return wrap_lists(parts, np.searchsorted(starts, offsets), strings)

    return split


FUNCTIONS: dict[str, Callable[..., Node]] = {
    "like": _bind_like,
    "ilike": _bind_ilike,
    "rlike": _bind_rlike,
    "regexp_like": _bind_rlike,
    "regexp_extract": _bind_extract,
    "regexp_replace": _bind_replace,
    "split": _bind_split,
}
