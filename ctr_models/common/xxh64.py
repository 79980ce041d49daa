"""XXH64 of many inputs at once, each with its own seed.

The `update_with_*` functions take a uint64 array of seeds and overwrite it with the hashes, so calls can be chained.
"""

import numpy as np
from numba import njit, types

from ctr_models.common.jit import BYTES, INT64S, UINT32S, UINT64S, compile_kernel

SEED = 42

_HASHES = types.uint64[::1]
_PRIME_1 = np.uint64(0x9E3779B185EBCA87)
_PRIME_2 = np.uint64(0xC2B2AE3D27D4EB4F)
_PRIME_3 = np.uint64(0x165667B19E3779F9)
_PRIME_4 = np.uint64(0x85EBCA77C2B2AE63)
_PRIME_5 = np.uint64(0x27D4EB2F165667C5)
_STRIPE_SIZE = 32


def make_seeds(count: int) -> np.ndarray:
    return np.full(count, SEED, np.uint64)


@njit
def _read_word(data: np.ndarray, position: int, byte_count: int) -> np.uint64:
    """Read a little-endian integer. With unsigned indices, LLVM merges the reads into one load."""
    word = np.uint64(0)
    for index in range(byte_count):
        word |= np.uint64(data[np.uint64(position + index)]) << np.uint64(8 * index)
    return word


@njit
def _rotate_left(value: np.uint64, bit_count: int) -> np.uint64:
    return value << np.uint64(bit_count) | value >> np.uint64(64 - bit_count)


@njit
def _accumulate_word(lane: np.uint64, word: np.uint64) -> np.uint64:
    return _rotate_left(lane + word * _PRIME_2, 31) * _PRIME_1


@njit
def _mix_word(state: np.uint64, word: np.uint64, byte_count: int) -> np.uint64:
    if byte_count == 8:
        return _rotate_left(state ^ _accumulate_word(np.uint64(0), word), 27) * _PRIME_1 + _PRIME_4
    if byte_count == 4:
        return _rotate_left(state ^ word * _PRIME_1, 23) * _PRIME_2 + _PRIME_3
    return _rotate_left(state ^ word * _PRIME_5, 11) * _PRIME_1


@njit
def _avalanche(state: np.uint64) -> np.uint64:
    state = (state ^ state >> np.uint64(33)) * _PRIME_2
    state = (state ^ state >> np.uint64(29)) * _PRIME_3
    return state ^ state >> np.uint64(32)


@njit
def _hash_integer(seed: np.uint64, integer: np.uint64, byte_count: int) -> np.uint64:
    return _avalanche(_mix_word(seed + _PRIME_5 + np.uint64(byte_count), integer, byte_count))


@njit
def _hash_stripes(seed: np.uint64, data: np.ndarray, start: int, end: int) -> np.uint64:
    """Run the four accumulators over the whole stripes from `start` to `end`, and merge them."""
    first, second, third, fourth = seed + _PRIME_1 + _PRIME_2, seed + _PRIME_2, seed, seed - _PRIME_1
    for position in range(start, end, _STRIPE_SIZE):
        first = _accumulate_word(first, _read_word(data, position, 8))
        second = _accumulate_word(second, _read_word(data, position + 8, 8))
        third = _accumulate_word(third, _read_word(data, position + 16, 8))
        fourth = _accumulate_word(fourth, _read_word(data, position + 24, 8))
    state = _rotate_left(first, 1) + _rotate_left(second, 7) + _rotate_left(third, 12) + _rotate_left(fourth, 18)
    for lane in (first, second, third, fourth):
        state = (state ^ _accumulate_word(np.uint64(0), lane)) * _PRIME_1 + _PRIME_4
    return state


@compile_kernel((_HASHES, BYTES, INT64S, INT64S))
def update_with_bytes(hashes: np.ndarray, data: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> None:
    """Hash each `data[start:end]`."""
    for row in range(len(hashes)):
        start, end = starts[row], ends[row]
        position = end - (end - start) % _STRIPE_SIZE
        state = _hash_stripes(hashes[row], data, start, position) if position > start else hashes[row] + _PRIME_5
        state += np.uint64(end - start)
        while position + 8 <= end:
            state = _mix_word(state, _read_word(data, position, 8), 8)
            position += 8
        if position + 4 <= end:
            state = _mix_word(state, _read_word(data, position, 4), 4)
            position += 4
        while position < end:
            state = _mix_word(state, _read_word(data, position, 1), 1)
            position += 1
        hashes[row] = _avalanche(state)


@compile_kernel((_HASHES, UINT32S), (_HASHES, UINT64S))
def update_with_integers(hashes: np.ndarray, integers: np.ndarray) -> None:
    """Hash the little-endian bytes of each of `integers`."""
    for row in range(len(hashes)):
        hashes[row] = _hash_integer(hashes[row], np.uint64(integers[row]), integers.itemsize)


@compile_kernel((_HASHES, UINT32S, INT64S), (_HASHES, UINT64S, INT64S))
def update_with_integer_lists(hashes: np.ndarray, integers: np.ndarray, offsets: np.ndarray) -> None:
    """Hash the elements of each list in turn. The N + 1 `offsets` delimit the lists in `integers`."""
    for row in range(len(hashes)):
        for index in range(offsets[row], offsets[row + 1]):
            hashes[row] = _hash_integer(hashes[row], np.uint64(integers[index]), integers.itemsize)
