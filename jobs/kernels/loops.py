"""Compiled loops over the buffers of Arrow arrays. Import this module lazily, because it loads Numba.

Strings are UTF-8 `data` and N + 1 `offsets`, as `get_string_buffers` returns them.
"""

import numpy as np
from numba import njit, types

from ctr_models.common.jit import BYTES, FLAGS, INT64S, compile_kernel
from ctr_models.common.xxh64 import SEED, update_with_bytes
from jobs.kernels.character_classes import SEPARATOR, WORD_CHARACTER

_MAX_INTEGER_LENGTH = len(str(-(2**63)))
_POWERS_OF_TEN = 10 ** np.arange(20, dtype=np.uint64)
_TEN, _MINUS_SIGN, _DIGIT_ZERO, _SPACE = np.uint64(10), ord("-"), np.uint64(ord("0")), ord(" ")


@njit(inline="always")
def _write_integer(data: np.ndarray, start: int, integer: np.int64) -> int:
    """Write `integer` in decimal at `start`, and return the position after it."""
    magnitude, digit_count = np.uint64(0) - np.uint64(integer) if integer < 0 else np.uint64(integer), 1
    while magnitude >= _POWERS_OF_TEN[digit_count]:
        digit_count += 1
    data[start] = _MINUS_SIGN  # The first digit overwrites it unless the integer is negative.
    end = start + int(integer < 0) + digit_count
    for index in range(digit_count):
        data[np.uint64(end - 1 - index)] = _DIGIT_ZERO + magnitude % _TEN
        magnitude //= _TEN
    return end


@compile_kernel((INT64S,))
def format_integers(integers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the data and offsets of the decimal strings of `integers`."""
    data, offsets = np.empty(len(integers) * _MAX_INTEGER_LENGTH, np.uint8), np.zeros(len(integers) + 1, np.int64)
    for row, integer in enumerate(integers):
        offsets[row + 1] = _write_integer(data, offsets[row], integer)
    return data[: offsets[-1]], offsets


@compile_kernel((INT64S, FLAGS, types.int64, types.int64))
def hash_joined_integers(integers: np.ndarray, is_null: np.ndarray, row_count: int, separator: int) -> np.ndarray:
    """Hash each row's decimal strings, joined by the byte `separator`. A null is the empty string.

    `integers` and `is_null` have one column after another.
    """
    data, end = np.empty(len(integers) * (_MAX_INTEGER_LENGTH + 1), np.uint8), 0
    starts, ends = np.empty(row_count, np.int64), np.empty(row_count, np.int64)
    for row in range(row_count):
        starts[row] = end
        for index in range(row, len(integers), row_count):
            ends[row] = end if is_null[index] else _write_integer(data, end, integers[index])
            data[ends[row]], end = separator, ends[row] + 1
    hashes = np.full(row_count, SEED, np.uint64)
    update_with_bytes(hashes, data, starts, ends)
    return hashes.view(np.int64)


@njit(inline="always")
def _decode_character(data: np.ndarray, position: int, end: int) -> tuple[int, int]:
    """Return the code point at `position`, and the next position. An invalid sequence gives some valid code point."""
    code_point: int = np.int64(data[np.uint64(position)]).item()
    if code_point < 0xC0:
        return code_point, position + 1
    length = 2 + (code_point >= 0xE0) + (code_point >= 0xF0)
    code_point &= 0x7F >> length
    next_position, position = min(position + length, end), position + 1
    while position < next_position:
        code_point = code_point << 6 | data[np.uint64(position)] & 0x3F
        position += 1
    return min(code_point, 0x10FFFF), next_position


@njit
def _count_characters(data: np.ndarray, start: int, end: int) -> int:
    count = 0
    for position in range(start, end):
        count += data[np.uint64(position)] & 0xC0 != 0x80
    return count


@njit
def _skip_characters(data: np.ndarray, position: int, end: int, count: int) -> int:
    """Return the position `count` characters after `position`, or `end`."""
    if count >= end - position:
        return end
    while count > 0 and position < end:
        # A character has at least one byte, so this block cannot be too long. LLVM vectorizes the count.
        block_end = min(position + count, end)
        count -= _count_characters(data, position, block_end)
        position = block_end
    while position < end and data[position] & 0xC0 == 0x80:
        position += 1
    return position


@compile_kernel((BYTES, INT64S, INT64S, INT64S))
def slice_strings(
    data: np.ndarray, offsets: np.ndarray, positions: np.ndarray, lengths: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the data and offsets of Spark's `substring`. A position counts characters from 1, or back from -1."""
    result_data, result_offsets = np.empty(len(data), np.uint8), np.zeros(len(offsets), np.int64)
    for row in range(len(offsets) - 1):
        start, end, position = offsets[row], offsets[row + 1], positions[row]
        first = _count_characters(data, start, end) + position if position < 0 else max(position - 1, 0)
        start = _skip_characters(data, start, end, max(first, 0))
        end = _skip_characters(data, start, end, max(lengths[row] + min(first, 0), 0))
        result_start = result_offsets[row]
        for index in range(end - start):
            result_data[np.uint64(result_start + index)] = data[np.uint64(start + index)]
        result_offsets[row + 1] = result_start + end - start
    return result_data[: result_offsets[-1]], result_offsets


@compile_kernel((BYTES, INT64S, FLAGS))
def find_characters(data: np.ndarray, offsets: np.ndarray, is_member: np.ndarray) -> np.ndarray:
    """Return a mask of the strings that have a character of a set. `is_member` has a flag for each code point."""
    is_found = np.zeros(len(offsets) - 1, np.bool_)
    for row in range(len(is_found)):
        position, end = offsets[row], offsets[row + 1]
        while position < end:
            code_point, position = _decode_character(data, position, end)
            if is_member[np.uint64(code_point)]:
                is_found[row] = True
                break
    return is_found


@compile_kernel((BYTES, INT64S, BYTES))
def find_words(data: np.ndarray, offsets: np.ndarray, classes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the start and the end of each word in `data`, and the N + 1 offsets of each string's words.

    `classes` has the class of each code point.
    """
    starts, ends = np.empty(len(data), np.int64), np.empty(len(data), np.int64)
    word_offsets, word_count = np.zeros(len(offsets), np.int64), 0
    for row in range(len(offsets) - 1):
        position, end, previous_class = offsets[row], offsets[row + 1], SEPARATOR
        while position < end:
            code_point, next_position = _decode_character(data, position, end)
            character_class = classes[np.uint64(code_point)]
            if character_class != SEPARATOR:
                if character_class != WORD_CHARACTER or previous_class != WORD_CHARACTER:
                    starts[word_count] = position
                    word_count += 1
                ends[word_count - 1] = next_position
            position, previous_class = next_position, character_class
        word_offsets[row + 1] = word_count
    return starts[:word_count], ends[:word_count], word_offsets


@njit(inline="always")
def _skip_whitespace(data: np.ndarray, position: int, end: int) -> int:
    r"""Skip the characters of Java's `\s`."""
    while position < end and (data[position] == _SPACE or 0x09 <= data[position] <= 0x0D):
        position += 1
    return position


@njit(inline="always")
def _find_last_separator(data: np.ndarray, first: int, last: int, separator: np.ndarray) -> int:
    """Return the last position from `first` to `last` at which `separator` starts, or -1."""
    for position in range(last, first - 1, -1):
        matched_count = 0
        while matched_count < len(separator) and data[position + matched_count] == separator[matched_count]:
            matched_count += 1
        if matched_count == len(separator):
            return position
    return -1


@compile_kernel((BYTES, INT64S, BYTES))
def split_strings(
    data: np.ndarray, offsets: np.ndarray, separator: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    r"""Trim the spaces of each string, and split it as the regular expression `\s*SEPARATOR\s*` would.

    Returns the data and offsets of the parts, and the N + 1 offsets of each string's parts.
    """
    if not len(separator):
        raise ValueError("`separator` is empty.")
    part_data, part_offsets = np.empty(len(data), np.uint8), np.empty(len(data) + len(offsets), np.int64)
    list_offsets, part_count, byte_count = np.zeros(len(offsets), np.int64), 0, 0
    part_offsets[0] = 0
    for row in range(len(offsets) - 1):
        position, end = offsets[row], offsets[row + 1]
        while position < end and data[position] == _SPACE:
            position += 1
        while position < end and data[end - 1] == _SPACE:
            end -= 1
        while position < end:
            # The separator may start with whitespace, and so within the run.
            run_end = _skip_whitespace(data, position, end)
            match = _find_last_separator(data, position, min(run_end, end - len(separator)), separator)
            if match >= 0:
                part_count += 1
                part_offsets[part_count] = byte_count
                position = _skip_whitespace(data, match + len(separator), end)
                continue
            while position <= run_end and position < end:
                part_data[byte_count] = data[position]
                byte_count, position = byte_count + 1, position + 1
        part_count += 1
        part_offsets[part_count], list_offsets[row + 1] = byte_count, part_count
    return part_data[:byte_count], part_offsets[: part_count + 1], list_offsets


@compile_kernel((INT64S, INT64S, types.int64))
def select_non_empty(
    string_offsets: np.ndarray, list_offsets: np.ndarray, max_length: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of each list's first `max_length` non-empty strings, and N + 1 offsets into them."""
    indices, kept_offsets, count = np.empty(list_offsets[-1], np.int64), np.zeros(len(list_offsets), np.int64), 0
    for row in range(len(list_offsets) - 1):
        for index in range(list_offsets[row], list_offsets[row + 1]):
            if string_offsets[index + 1] > string_offsets[index] and count - kept_offsets[row] < max_length:
                indices[count] = index
                count += 1
        kept_offsets[row + 1] = count
    return indices[:count], kept_offsets


@compile_kernel((INT64S, INT64S, INT64S, INT64S))
def compute_shared_fractions(
    queries: np.ndarray, query_offsets: np.ndarray, documents: np.ndarray, document_offsets: np.ndarray
) -> np.ndarray:
    """Return the fraction of each query's distinct hashes that are in its document, or NaN for an empty query."""
    if len(query_offsets) != len(document_offsets):
        raise ValueError("`query_offsets` and `document_offsets` differ in length.")
    fractions = np.full(len(query_offsets) - 1, np.nan)
    slot_count = 64
    for row in range(len(fractions)):
        while slot_count < 4 * (query_offsets[row + 1] - query_offsets[row]):
            slot_count *= 2
    # One linear-probing table serves all rows: a slot is occupied only if it was written for the current row.
    keys, inserted_rows, matched_rows = np.empty(slot_count, np.int64), np.full(slot_count, -1), np.full(slot_count, -1)

    def find_slot(key: int, row: int) -> int:
        slot = key & (slot_count - 1)
        while inserted_rows[slot] == row and keys[slot] != key:
            slot = (slot + 1) & (slot_count - 1)
        return slot

    for row in range(len(fractions)):
        distinct_count = shared_count = 0
        for index in range(query_offsets[row], query_offsets[row + 1]):
            slot = find_slot(queries[index], row)
            distinct_count += inserted_rows[slot] != row
            keys[slot], inserted_rows[slot] = queries[index], row
        if distinct_count:
            for index in range(document_offsets[row], document_offsets[row + 1]):
                slot = find_slot(documents[index], row)
                shared_count += inserted_rows[slot] == row and matched_rows[slot] != row
                matched_rows[slot] = row
            fractions[row] = shared_count / distinct_count
    return fractions
