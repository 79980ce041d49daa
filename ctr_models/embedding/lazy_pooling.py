"""Deferred pooling, which lets CPU kernels compute a first layer directly from the distinct embedding rows."""

import math
from collections.abc import Callable
from typing import Any, Self, override

import torch
from torch import Tensor

from ctr_models.data.batch import Batch, EmbeddingLookup
from ctr_models.encoding.encoder import FIELD_TABLE
from ctr_models.inputs import Embedded
from ctr_models.kernels.cpu.field_sums import sum_fields
from ctr_models.kernels.cpu.pair_sums import sum_pairs
from ctr_models.kernels.cpu.projection import is_projection_faster, project_fields
from ctr_models.kernels.dispatch import should_use_inference_kernels


class LazyEmbedded(Embedded):
    """An `Embedded` that pools on the first access to `fields`, `items`, `contexts` or `texts`.

    `project`, `field_sums` and, without gradients, `pair_sums` skip the pooling, unless the network has replaced or
    modified `fields`.
    """

    _vectors: Tensor
    _lookup: EmbeddingLookup
    _row_count: int
    _pool_batch: Callable[[], Embedded]
    _pooled: Embedded | None = None

    @classmethod
    def from_rows(cls, vectors: Tensor, linear: Tensor, batch: Batch, pool_batch: Callable[[], Embedded]) -> Self:
        """Wrap the distinct embedding rows `vectors` of a batch without contexts.

        This is not `__init__`, because `dataclasses.replace` needs the inherited constructor.
        """
        self = cls.__new__(cls)
        self._vectors, self._lookup, self._row_count = vectors, batch.lookups[FIELD_TABLE], batch.row_count
        self._pool_batch, self.linear, self.numbers = pool_batch, linear, batch.numbers
        return self

    def __getattr__(self, name: str) -> Any:
        if name not in self.__dataclass_fields__:
            raise AttributeError(name)
        if self._pooled is None:
            with torch.enable_grad():  # The first access may be inside the network's `no_grad` block.
                self._pooled = self._pool_batch()
        return getattr(self._pooled, name)

    @property
    def _has_modified_fields(self) -> bool:
        is_modified_in_place = self._pooled is not None and self._pooled.fields._version > 0
        return "fields" in vars(self) or is_modified_in_place

    @property
    @override
    def shape(self) -> tuple[int, int]:
        if self._has_modified_fields:
            return super().shape
        return (len(self._lookup.bags.offsets) - 1) // self._row_count, self._vectors.shape[1]

    @override
    def field_sums(self, signed: int) -> Tensor:
        if self._has_modified_fields:
            return super().field_sums(signed)
        return sum_fields(self._vectors, self._lookup.bags, self.shape[0], signed)

    @override
    def pair_sums(self) -> Tensor:
        if self._has_modified_fields or not should_use_inference_kernels(self._vectors):
            return super().pair_sums()
        return sum_pairs(self._vectors, self._lookup.bags, self.shape[0])

    @override
    def project(self, weight: Tensor) -> Tensor:
        # The kernel does no bounds checking, so PyTorch must report a weight of the wrong width.
        can_use_kernel = not self._has_modified_fields and weight.shape[1] == math.prod(self.shape)
        if can_use_kernel and is_projection_faster(self._vectors, self._lookup, weight):
            return project_fields(self._vectors, self._lookup, weight)
        return super().project(weight)
