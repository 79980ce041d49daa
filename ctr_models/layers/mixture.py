"""The output layer of models that average several probabilities."""

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid


class ProbabilityMixture(nn.Module):
    """A weighted mean of K probabilities: logit(sum_k softmax(gates)_k sigmoid(logits_k)) + b. [B, K] -> [B].

    Without `gates`, the weights are equal. The mean is computed in log space, so it cannot round to 0 or 1. The
    trainer needs the additive bias b to initialize the output at the click rate.
    """

    def __init__(self) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(1))

    def forward(self, logits: Tensor, gates: Tensor | float = 0.0) -> Tensor:
        return (gates + logsigmoid(logits)).logsumexp(1) - (gates + logsigmoid(-logits)).logsumexp(1) + self.bias
