"""Pairwise interactions of fields, as in factorization machines."""

from typing import cast

import torch
from torch import Tensor, nn

from ctr_models.inputs import Embedded
from ctr_models.kernels.cpu.pair_attention import score_pairs
from ctr_models.kernels.dispatch import should_use_cpu_kernels


def compute_fm_logit(inputs: Embedded) -> Tensor:
    """Return a factorization machine's logit without a bias, sum_i w_i + sum_{i<j} <e_i, e_j>, as [B]."""
    return inputs.linear.sum(1) + inputs.pair_sums().sum(1)


def compute_inner_products(fields: Tensor) -> Tensor:
    """Return <e_i, e_j> for all i < j. [B, F, D] -> [B, pairs]."""
    field_count = fields.shape[1]
    i, j = torch.triu_indices(field_count, field_count, 1, device=fields.device)
    return (fields @ fields.mT).flatten(1).gather(1, (i * field_count + j).expand(len(fields), -1))


class PairAttention(nn.Module):
    """AFM's attention pooling: sum_{i<j} a_ij e_i * e_j. [B, F, D] -> [B, D].

    a_ij = softmax_ij(h . ReLU(W (e_i * e_j) + b)), where W is [hidden_size, embedding_dim].
    """

    def __init__(self, embedding_dim: int, hidden_size: int) -> None:
        super().__init__()
        self.score = nn.Sequential(
            nn.Linear(embedding_dim, hidden_size), nn.ReLU(inplace=True), nn.Linear(hidden_size, 1, bias=False)
        )

    def forward(self, fields: Tensor) -> Tensor:
        field_count = fields.shape[1]
        # The pairs are ordered by (j - i, i), like the CPU kernel's scores.
        gaps, j = torch.triu_indices(field_count, field_count, device=fields.device)[:, field_count:]
        i = j - gaps
        if should_use_cpu_kernels(fields) and field_count > 1:
            hidden, _, output = cast(list[nn.Linear], self.score)
            scores = score_pairs(fields, hidden.weight, hidden.bias, output.weight[0])
        else:
            scores = self.score(fields.index_select(1, i) * fields.index_select(1, j))[:, :, 0].float()
        # As an upper triangular F x F matrix, the weights pool the pairs in one matmul.
        flat_indices = (i * field_count + j).expand(len(fields), -1)
        weights = scores.new_zeros(len(fields), field_count * field_count).scatter_(1, flat_indices, scores.softmax(1))
        return ((weights.view(-1, field_count, field_count) @ fields) * fields).sum(1)
