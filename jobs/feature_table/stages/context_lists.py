"""The context columns of rows: their page neighbours and their users' histories.

The ASSEMBLE stage and the Ranker both call this module.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa

from ctr_models.common.ragged import compute_offsets, expand_ranges, make_list_array
from jobs.feature_table.aggregations.arrays import Arrays
from jobs.feature_table.aggregations.histories import LastNIndex
from jobs.feature_table.aggregations.pages import find_neighbours
from schemas.manifest import get_context_column


@dataclass(frozen=True)
class ContextLists:
    """One context of all output rows, as lists of indices into `payload`."""

    payload: Arrays
    lengths: np.ndarray
    indices: np.ndarray
    pending_masks: Mapping[str, np.ndarray] = field(default_factory=dict)
    """For an outcome in `payload`, the elements of `indices` whose value is not yet available."""

    @cached_property
    def offsets(self) -> np.ndarray:
        return compute_offsets(self.lengths)

    def make_columns(
        self, name: str, numbers: Sequence[str], positions: np.ndarray | None = None
    ) -> dict[str, pa.Array]:
        """Materialize the list columns of context `name` for the output rows at `positions`, by default all."""
        lengths = self.lengths if positions is None else self.lengths[positions]
        elements = slice(None) if positions is None else expand_ranges(self.offsets[positions], lengths)
        indices = self.indices[elements]
        columns = {get_context_column(name): self.payload["version"][indices]}
        for number in numbers:
            columns[get_context_column(name, number)] = values = self.payload[f"number_{number}"][indices]
            if number in self.pending_masks:
                values[self.pending_masks[number][elements]] = np.nan
        return {column: make_list_array(values, lengths) for column, values in columns.items()}


def make_context_payload(versions: np.ndarray, numbers: Arrays, number_names: Sequence[str]) -> Arrays:
    """Return the values that represent each row in the contexts of other rows. Their names are stored in `_state/`.

    A name that is not in `numbers` is NaN, as the outcome of a page neighbour must be.
    """
    payload = {"version": versions}
    with np.errstate(over="ignore"):
        for name in number_names:
            values = numbers[name] if name in numbers else np.full(len(versions), np.nan)
            payload[f"number_{name}"] = values.astype(np.float32)
    return payload


def lookup_contexts(
    max_lengths: Mapping[str, int],
    histories: Mapping[str, LastNIndex],
    page_indices: np.ndarray,
    payload: Arrays,
    output_indices: np.ndarray,
    users: np.ndarray,
    cutoffs: np.ndarray,
) -> dict[str, ContextLists]:
    """Return each context of the rows at `output_indices`.

    Args:
        histories: By context name. A context that is not among them is empty.
        page_indices, payload: Of all rows, sorted by page and position.
        users, cutoffs: Of the output rows. A null user is read as the hash 0, which matches no entry.
    """
    return {
        name: lookup_neighbours(payload, page_indices, output_indices, max_length)
        if name == "page"
        else lookup_history(histories.get(name), users, cutoffs, payload)
        for name, max_length in max_lengths.items()
    }


def lookup_neighbours(
    payload: Arrays, page_indices: np.ndarray, output_indices: np.ndarray, max_length: int
) -> ContextLists:
    return ContextLists(payload, *find_neighbours(page_indices, output_indices, max_length))


def lookup_history(history: LastNIndex | None, users: np.ndarray, cutoffs: np.ndarray, payload: Arrays) -> ContextLists:
    """Without a `history`, the lists are empty, and `payload` gives their types."""
    if not history:
        return ContextLists(payload, np.zeros(len(users), np.int64), np.zeros(0, np.int64))
    (lengths, indices), masks = history.lookup_as_of(users, cutoffs), {}
    if history.pending_numbers:
        masks = dict.fromkeys(history.pending_numbers, history.mark_pending(indices, cutoffs.repeat(lengths)))
    return ContextLists(history.entries, lengths, indices, masks)
