"""Checks that a peer's feature table equals Clickmill's."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from schemas.manifest import Manifest


def find_differing_columns(manifest: Manifest, peer_directory: str, has_same_hashes: bool) -> list[str]:
    """Compare the first, middle and last day. Without the same hashes, compare only numbers and list lengths."""
    days, order = sorted({file.day for file in manifest.files}), [(key, "ascending") for key in manifest.keys]
    differing = set()
    for day in (days[0], days[len(days) // 2], days[-1]):
        actual = pa.concat_tables(pq.read_table(file.path) for file in manifest.files if file.day == day).sort_by(order)
        expected = pq.read_table(f"{peer_directory}/features/day={day}").sort_by(order)
        if len(actual) != len(expected):
            return actual.column_names
        differing |= {
            name for name in actual.column_names if not _are_equal(actual[name], expected[name], has_same_hashes)
        }
    return sorted(differing)


def _are_equal(actual: pa.ChunkedArray, expected: pa.ChunkedArray, has_same_hashes: bool) -> bool:
    if pa.types.is_floating(actual.type):
        return np.allclose(actual.to_numpy(), expected.cast(pa.float64()).to_numpy(), rtol=1e-6, equal_nan=True)
    if pa.types.is_list(actual.type):
        lengths = [pc.list_value_length(lists).fill_null(0).to_numpy() for lists in (actual, expected)]
        return np.array_equal(*lengths) and _are_equal(
            pc.list_flatten(actual), pc.list_flatten(expected), has_same_hashes
        )
    if pa.types.is_int64(actual.type) and not has_same_hashes:
        return actual.is_null().equals(expected.is_null())
    return actual.equals(expected.cast(actual.type))
