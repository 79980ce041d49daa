"""Adam, through torch's fused functional kernel.

`torch.optim.Adam` imports `torch._dynamo`, which adds 1.6 s to the start of every worker. It also creates its state
lazily and nests it, whereas a checkpoint is a flat dict of tensors.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.adam import adam

_STATE_NAMES = ("exp_avg", "exp_avg_sq", "step")


class FusedAdam:
    """Adam with weight decay on matrices only. Every parameter must have a gradient at every step.

    The keys of `state` are "<index>.<state name>", with matrices indexed first. Checkpoints store these keys.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = sorted(parameters, key=lambda parameter: parameter.ndim < 2)
        self._matrix_count = sum(parameter.ndim > 1 for parameter in parameters)
        self.state = {
            f"{index}.{name}": parameter.new_zeros(() if name == "step" else parameter.shape)
            for index, parameter in enumerate(self._parameters)
            for name in _STATE_NAMES
        }

    @torch.no_grad()
    def step(self, learning_rate: Tensor, weight_decay: float) -> None:
        matrix_indices, other_indices = range(self._matrix_count), range(self._matrix_count, len(self._parameters))
        for indices, group_weight_decay in ((matrix_indices, weight_decay), (other_indices, 0.0)):
            parameters = [self._parameters[index] for index in indices]
            exp_avgs, exp_avg_sqs, steps = (
                [self.state[f"{index}.{name}"] for index in indices] for name in _STATE_NAMES
            )
            adam(
                parameters,
                [parameter.grad for parameter in parameters],  # type: ignore[misc]
                exp_avgs,
                exp_avg_sqs,
                [],
                steps,
                fused=True,
                amsgrad=False,
                beta1=0.9,
                beta2=0.999,
                lr=learning_rate,
                weight_decay=group_weight_decay,
                eps=1e-8,
                maximize=False,
            )

    def load_state(self, state: dict[str, Tensor]) -> None:
        for key, value in self.state.items():
            value.copy_(state[key])
