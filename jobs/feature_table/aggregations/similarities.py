"""The cosine similarity of each row's vector to the vectors of a list of item versions."""

import numpy as np

from ctr_models.common.columns import ArrowColumn
from ctr_models.common.jit import compile_kernel
from ctr_models.common.ragged import compute_list_indices, expand_ranges
from ctr_models.common.vectors import compute_norms, to_vector_matrix

# A shorter sum of unit vectors is rounding error, and has no direction.
_MIN_NORM = 1e-6
# Rounding hides the order of summation, which depends on the item files.
_DECIMALS = 12


class SimilarityAccumulator:
    """Compares consecutive groups of rows with one list of item versions for each group.

    The items' vectors are added in chunks, so the memory is proportional to `vectors`, whatever the item count.

    Args:
        name: The feature, for the UserError that vectors of different lengths raise.
        vectors: One for each row.
        group_offsets: The first row of each group, followed by the row count.
        versions, lengths: The groups' concatenated lists, and the length of each.
    """

    def __init__(
        self, name: str, vectors: ArrowColumn, group_offsets: np.ndarray, versions: np.ndarray, lengths: np.ndarray
    ) -> None:
        self._name, self._row_count = name, len(vectors)
        self._row_indices, self._vectors = to_vector_matrix(name, vectors)
        self._group_offsets = np.searchsorted(self._row_indices, group_offsets)
        order = np.argsort(versions)
        self._versions, self._group_indices = versions[order], compute_list_indices(lengths)[order]
        self._sums = np.zeros((len(lengths), self._vectors.shape[1]))
        self._max_products = np.full(len(self._vectors), -np.inf)

    def add_items(self, versions: np.ndarray, vectors: ArrowColumn) -> None:
        """Add item versions with their vectors. No version may be added twice. Those of no list are ignored."""
        starts, ends = (np.searchsorted(self._versions, versions, side) for side in ("left", "right"))
        referenced = np.flatnonzero(ends > starts)
        if not len(referenced) or not len(self._vectors):
            return
        vectors = vectors if len(referenced) == len(vectors) else vectors.take(referenced)
        present_indices, items = to_vector_matrix(self._name, vectors, self._vectors.shape[1])
        starts, counts = starts[referenced[present_indices]], (ends - starts)[referenced[present_indices]]
        _accumulate_entries(
            self._vectors,
            self._group_offsets,
            items,
            compute_norms(items),
            self._group_indices[expand_ranges(starts, counts)],
            compute_list_indices(counts),
            self._sums,
            self._max_products,
        )

    def compute_similarities(self) -> np.ndarray:
        """Return [2, rows]: the cosine to the mean of the list's unit vectors, and the largest cosine to one of them.

        Both are NaN if the row has no vector, or if no item of its list has one.
        """
        sum_norms = compute_norms(self._sums)
        sum_norms[sum_norms < _MIN_NORM] = np.nan
        mean_products = _multiply_with_sums(self._vectors, self._group_offsets, self._sums)
        mean_products /= np.repeat(sum_norms, np.diff(self._group_offsets))
        max_products = np.where(np.isfinite(self._max_products), self._max_products, np.nan)
        similarities = np.full((2, self._row_count), np.nan)
        similarities[:, self._row_indices] = np.stack([mean_products, max_products]) / compute_norms(self._vectors)
        return similarities.round(_DECIMALS)


@compile_kernel(fastmath={"reassoc", "contract"})
def _accumulate_entries(
    vectors: np.ndarray,
    group_offsets: np.ndarray,
    items: np.ndarray,
    item_norms: np.ndarray,
    group_indices: np.ndarray,
    item_indices: np.ndarray,
    sums: np.ndarray,
    max_products: np.ndarray,
) -> None:
    """For each (group, item) entry, add the item's unit vector to `sums`, and update the group's `max_products`."""
    direction = np.empty(vectors.shape[1])
    for entry, group in enumerate(group_indices):
        item, scale, total = items[item_indices[entry]], 1 / item_norms[item_indices[entry]], sums[group]
        for element in range(len(direction)):
            direction[element] = item[element] * scale
            total[element] += direction[element]
        for row in range(group_offsets[group], group_offsets[group + 1]):
            vector, product = vectors[row], 0.0
            for element in range(len(direction)):
                product += vector[element] * direction[element]
            max_products[row] = max(max_products[row], product)


@compile_kernel(fastmath={"reassoc", "contract"})
def _multiply_with_sums(vectors: np.ndarray, group_offsets: np.ndarray, sums: np.ndarray) -> np.ndarray:
    """Return the dot product of each vector with the sum of its group."""
    products = np.empty(len(vectors))
    for group, total in enumerate(sums):
        for row in range(group_offsets[group], group_offsets[group + 1]):
            vector, product = vectors[row], 0.0
            for element in range(len(total)):
                product += vector[element] * total[element]
            products[row] = product
    return products
