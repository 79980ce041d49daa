"""Sum pooling of embedding rows into bags, as in `nn.EmbeddingBag`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ctr_models.data.batch import EmbeddingLookup, JaggedTensor


def pool_bags(weights: Tensor, lookup: EmbeddingLookup, shapes: list[tuple[int, int]]) -> list[Tensor]:
    """Sum each bag of `lookup`, and split the sums into one tensor [*shape, D] for each of `shapes`.

    `weights` holds the lookup's distinct rows, [distinct rows, D]. Bags beyond `shapes` are padding, and are dropped.
    """
    pooled = _EmbeddingBag.apply(weights, lookup)
    bag_counts = [height * width for height, width in shapes]
    # The backward pass of `split` copies the entire gradient, so avoid it if the first segment has all the bags.
    if bag_counts[0] == len(pooled):
        segments = (pooled, *(pooled.detach()[:0] for _ in shapes[1:]))
    else:
        segments = pooled.split([*bag_counts, len(pooled) - sum(bag_counts)])
    return [segment.view(*shape, pooled.shape[1]) for segment, shape in zip(segments, shapes, strict=False)]


class _EmbeddingBag(torch.autograd.Function):
    """`embedding_bag` with a backward pass that needs no sort."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, lookup: EmbeddingLookup) -> Tensor:
        ctx.lookup = lookup
        return _sum_bags(weights, lookup.bags)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor, None]:
        lookup: EmbeddingLookup = ctx.lookup
        if lookup.transposed_bags:
            return _sum_bags(grad_outputs[0], lookup.transposed_bags), None
        return _scatter_gradient(grad_outputs[0], lookup.bags, len(lookup.row_indices)), None


def _sum_bags(values: Tensor, bags: JaggedTensor) -> Tensor:
    if not values.numel():
        return values.new_zeros(len(bags.offsets) - 1, values.shape[1])
    # For a detached input, PyTorch selects a forward-only kernel.
    values = values.detach().contiguous()
    return functional.embedding_bag(
        bags.indices, values, bags.offsets, mode="sum", per_sample_weights=bags.weights, include_last_offset=True
    )


def _scatter_gradient(grad_output: Tensor, bags: JaggedTensor, row_count: int) -> Tensor:
    """The backward pass on a GPU, where a single thread would have to sum a frequent row's entire transposed bag."""
    entries = torch.arange(len(bags.indices), dtype=torch.int32, device=grad_output.device)
    bag_indices = torch.bucketize(entries, bags.offsets[1:], right=True)
    grad_entries = grad_output.index_select(0, bag_indices).mul_(bags.weights[:, None])
    return grad_output.new_zeros(row_count, grad_output.shape[1]).index_add_(0, bags.indices, grad_entries)
