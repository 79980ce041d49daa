"""FinalMLP's layers: the feature gate before each MLP stream, and the fusion of the two streams' outputs."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ctr_models.layers.mlp import Logit

_GATE_HIDDEN_SIZE = 64


class FeatureGate(nn.Module):
    """The gate 2 sigmoid(b + MLP(the fields at `field_indices`)). [B, F, D] -> [B, output_size].

    With no `field_indices`, it is the learned vector 2 sigmoid(b), [1, output_size], which starts at 1.
    """

    field_indices: Tensor

    def __init__(self, field_indices: Sequence[int], embedding_dim: int, output_size: int) -> None:
        super().__init__()
        self.register_buffer("field_indices", torch.tensor(field_indices, dtype=torch.long), persistent=False)
        self.constant = nn.Parameter(torch.zeros(1, output_size))
        self.mlp = None
        if field_indices:
            self.mlp = nn.Sequential(
                nn.Linear(len(field_indices) * embedding_dim, _GATE_HIDDEN_SIZE),
                nn.ReLU(),
                nn.Linear(_GATE_HIDDEN_SIZE, output_size, bias=False),
            )

    def forward(self, fields: Tensor) -> Tensor:
        logits = self.constant
        if self.mlp is not None:
            logits = logits + self.mlp(fields.index_select(1, self.field_indices).flatten(1))
        return 2 * logits.sigmoid()


class BilinearFusion(nn.Module):
    """The logit b + u . x + v . y + sum_k x_k^T W_k y_k. [B, x_size], [B, y_size] -> [B].

    x_k and y_k are the k-th of `head_count` equal chunks of x and y.
    """

    def __init__(self, x_size: int, y_size: int, head_count: int) -> None:
        super().__init__()
        self.linear = Logit(x_size + y_size)
        std = (head_count / x_size / y_size) ** 0.5
        self.weight = nn.Parameter(torch.randn(head_count, x_size // head_count, y_size // head_count) * std)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        projected_heads = x.unflatten(1, (len(self.weight), -1)).transpose(0, 1) @ self.weight
        bilinear = (projected_heads.transpose(0, 1).flatten(1).float() * y).sum(1)
        return self.linear(torch.cat([x, y], 1)) + bilinear
