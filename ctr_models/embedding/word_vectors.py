"""Pretrained word vectors from a word2vec text file."""

import io
import re
from collections.abc import Iterator
from itertools import batched

import numpy as np
import pyarrow as pa

from ctr_models.common import files
from ctr_models.common.hashing import hash_strings
from ctr_models.encoding.encoder import WORD_TABLE, FeatureEncoder
from schemas.errors import UserError

_LINES_PER_BATCH = 256


def require_word_vectors_file(location: str) -> None:
    if not files.exists(files.normalize_location(location)):
        raise UserError(f"model.word_vectors: there is no file {location}.")


def read_word_vectors(location: str, word_size: int, encoder: FeatureEncoder) -> tuple[np.ndarray, np.ndarray]:
    """Return the table row indices [N] and vectors [N, word_size] of the words that `encoder` can encode.

    If several words map to one row, the first is used. Raises UserError for a missing or malformed file.
    """
    require_word_vectors_file(location)
    word_encoder, vocabulary = encoder.config.ids[WORD_TABLE], encoder.vocabularies[WORD_TABLE]
    known_ids = set(vocabulary.keys.tolist())
    vectors_by_id: dict[int, np.ndarray] = {}
    for entries in batched(_iter_entries(location, word_size), _LINES_PER_BATCH):
        word_ids = hash_strings(pa.array([word.lower() for word, _, _ in entries])).to_pylist()
        for word_id, (_, values, error_prefix) in zip(word_ids, entries, strict=True):
            if word_id not in vectors_by_id and (word_encoder.buckets or word_id in known_ids):
                vectors_by_id[word_id] = _parse_vector(values, error_prefix)
    row_indices, signs = word_encoder.encode_ids(pa.array(vectors_by_id, pa.int64()), vocabulary)
    vectors = np.array(list(vectors_by_id.values()), np.float32).reshape(-1, word_size) * signs[:, None]
    distinct_rows, first_indices = np.unique(row_indices, return_index=True)
    return distinct_rows.astype(np.int64), vectors[first_indices]


def _iter_entries(location: str, word_size: int) -> Iterator[tuple[str, list[str], str]]:
    """Yield each line's word, its `word_size` unparsed values, and the prefix of error messages about the line."""
    filesystem, path = files.resolve_location(files.normalize_location(location))
    with io.TextIOWrapper(filesystem.open_input_stream(path), encoding="utf-8-sig", errors="replace") as lines:
        for line_number, line in enumerate(lines, 1):
            # A bare `split()` would also split a word at a no-break space.
            word, *values = re.split(r"[ \t]+", line.rstrip())
            is_header = line_number == 1 and word.isdigit() and values == [str(word_size)]
            if is_header or not line.strip():
                continue
            error_prefix = f"model.word_vectors: line {line_number} of {location}"
            if len(values) != word_size:
                raise UserError(
                    f"{error_prefix} has {len(values)} values, but model.word_size is {word_size}. "
                    "Set model.word_size to the file's vector size."
                )
            yield word, values, error_prefix


def _parse_vector(values: list[str], error_prefix: str) -> np.ndarray:
    try:
        return np.asarray_chkfinite(values, np.float32)
    except ValueError:
        raise UserError(f"{error_prefix} has a value that is not a finite number. Use a word2vec text file.") from None
