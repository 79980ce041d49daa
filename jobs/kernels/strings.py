"""Java's case mapping, and helpers that restrict a slow function to the distinct values that need it."""

import re
import unicodedata
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctr_models.common.buffers import get_string_buffers, make_contiguous
from jobs.kernels.scalars import fill_nulls
lazy from jobs.kernels import loops

# For a compiled function, finding the distinct values of a smaller array costs more than it saves.
MIN_ENCODED_COUNT = 512
# Letters whose case pairs are newer than Unicode 16, which Java 25 implements. Python or Arrow would map them.
_UNMAPPED_LETTERS = (
    "\u0277\u027c\ua7ce\ua7cf\ua7d2-\ua7d5\ua7dd\ua7e2\uab4b\uab4c\uab6c\uab6d"
    + "\U00016ea0-\U00016ed3\U0001df40-\U0001df7f"
)
_MAPPED_RUN = re.compile(f"[^{_UNMAPPED_LETTERS}]+")
# Arrow's one-to-one mapping equals Java's outside these characters.
_SPECIAL_LOWER_CHARACTERS = f"İΣ{_UNMAPPED_LETTERS}"
_SPECIAL_UPPER_CHARACTERS = f"ßŉǰΐΰևẖ-ẚ\u1f50-\u1ffc\ufb00-\ufb17{_UNMAPPED_LETTERS}"
# The word rule of Java's BreakIterator, on the character classes of `_classify_character`.
_WORD = re.compile(r"(?:[Cl]m*(?:[-.](?=[Cl]))?|dm*(?:[,.](?=d))?)+")
_CJK_CHARACTER = re.compile("[\u3005\u3041-\u3094\u3099-\u309e\u30a1-\u30fe\u4e00-\u9fa5\uf900-\ufa2d]")


def is_ascii(strings: pa.Array) -> bool:
    return bool(get_string_buffers(strings)[0].max(initial=0) < 128)


def map_distinct(
    function: Callable[[pa.Array], pa.Array], values: pa.Array | pa.ChunkedArray, min_encoded_count: int = 2
) -> pa.Array:
    """Apply the elementwise `function` to the distinct non-null `values`. A null value gives null.

    Fewer than `min_encoded_count` values, none of them null, are passed as they are.
    """
    values = make_contiguous(values)
    if len(values) < min_encoded_count and not values.null_count:
        return function(values)
    encoded = values.dictionary_encode()
    return function(encoded.dictionary).take(encoded.indices)


def map_python(function: Callable[[Any], Any], values: pa.Array, result_type: pa.DataType) -> pa.Array:
    """Call `function` on each distinct non-null value, as a Python object."""
    return map_distinct(lambda distinct: pa.array(list(map(function, distinct.to_pylist())), result_type), values)


def replace_selected(
    results: pa.Array, is_selected: pa.Array, function: Callable[[pa.Array], pa.Array], values: pa.Array
) -> pa.Array:
    """Return `results` with `function(values)` on the rows where `is_selected` is true."""
    if not is_selected.true_count:
        return results
    is_selected = fill_nulls(is_selected, False)
    return pc.replace_with_mask(results, is_selected, function(values.filter(is_selected)))


def lower_strings(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return Java's `String.toLowerCase` of each value."""
    return _map_case(make_contiguous(values), "lower", _SPECIAL_LOWER_CHARACTERS, _lower_text)


def upper_strings(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return Java's `String.toUpperCase` of each value."""
    return _map_case(make_contiguous(values), "upper", _SPECIAL_UPPER_CHARACTERS, str.upper)


def _map_case(strings: pa.Array, case: str, special_characters: str, map_text: Callable[[str], str]) -> pa.Array:
    if is_ascii(strings):
        return pc.call_function(f"ascii_{case}", [strings])

    def map_special(special: pa.Array) -> pa.Array:
        return map_python(lambda text: _MAPPED_RUN.sub(lambda run: map_text(run[0]), text), special, pa.string())

    mapped = pc.call_function(f"utf8_{case}", [strings])
    is_special = loops.find_characters(*get_string_buffers(strings), _build_character_set(special_characters))
    return replace_selected(mapped, pa.array(is_special), map_special, strings) if is_special.any() else mapped


@cache
def _build_character_set(members: str) -> np.ndarray:
    """Return a flag for each code point. `members` has characters and ranges, as a class of a regular expression."""
    is_member = np.zeros(0x110000, bool)
    for first, last in re.findall("(.)(?:-(.))?", members):
        is_member[ord(first) : ord(last or first) + 1] = True
    return is_member


def _lower_text(text: str) -> str:
    """Unlike Python, Java uses the final sigma for the last cased letter of a word that has an earlier one."""
    if "Σ" not in text:
        return text.lower()
    characters = list(text)
    offsets = [offset for offset, character in enumerate(text) if unicodedata.category(character) != "Cf"]
    for word in _WORD.finditer("".join(_classify_character(text[offset]) for offset in offsets)):
        last_offset = offsets[word.start() + word[0].rfind("C")]
        if word[0].count("C") > 1 and text[last_offset] == "Σ":
            characters[last_offset] = "ς"
    return "".join(map(str.lower, characters))


def _classify_character(character: str) -> str:
    """Return C (cased letter), l (other letter), d (digit), m (mark), a joining punctuation class, or a space."""
    category = unicodedata.category(character)
    if category in ("Lu", "Ll", "Lt"):
        return "C"
    if character > "\uffff":  # Java finds a boundary after each surrogate pair.
        return " "
    if category in ("Mn", "Me"):
        return "m"
    if category in ("Lm", "Lo", "Mc") and not _CJK_CHARACTER.match(character):
        return "l"
    if category in ("Pd", "Pc") or character == "\u2027":
        return "-"
    if category[0] == "N":
        return "d"
    return {".": ".", "'": ".", '"': ".", ",": ",", "\u066b": ","}.get(character, " ")
