"""Gated mixtures of expert MLPs, for networks with several tasks."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ctr_models.layers.mlp import MLP


class ExpertGate(nn.Linear):
    """sum_k softmax(W x + b)_k h_k, for x [B, in_features] and `out_features` expert outputs h_k [B, H]. -> [B, H]."""

    def mix_experts(self, inputs: Tensor, expert_outputs: Sequence[Tensor]) -> Tensor:
        return (self(inputs).softmax(1)[:, :, None] * torch.stack(list(expert_outputs), 1)).sum(1)


class GatedExperts(nn.Module):
    """One level of experts. Each task's gate mixes the shared experts and the task's own (PLE's extraction network).

    Without task experts, this is MMoE's layer. Unless `is_last`, one more gate mixes all experts, for the next level's
    shared experts.
    """

    def __init__(
        self,
        input_size: int,
        widths: Sequence[int],
        dropout: float,
        *,
        task_count: int,
        shared_expert_count: int,
        task_expert_count: int,
        is_last: bool,
    ) -> None:
        super().__init__()

        def make_experts(count: int) -> nn.ModuleList:
            return nn.ModuleList(MLP(input_size, widths, dropout) for _ in range(count))

        self._task_expert_count = task_expert_count
        self.shared_experts = make_experts(shared_expert_count)
        self.task_experts = make_experts(task_count * task_expert_count)
        gate_size = shared_expert_count + task_expert_count
        self.task_gates = nn.ModuleList(ExpertGate(input_size, gate_size) for _ in range(task_count))
        self.shared_gate = None if is_last else ExpertGate(input_size, shared_expert_count + len(self.task_experts))

    def forward(self, task_inputs: Sequence[Tensor], shared_input: Tensor) -> tuple[list[Tensor], Tensor | None]:
        """Return each task's mixture and the shared one. If `is_last`, `task_inputs` may omit the trailing tasks."""
        shared_outputs = [expert(shared_input) for expert in self.shared_experts]
        all_outputs, task_mixtures = list(shared_outputs), []
        for task_index, (task_input, gate) in enumerate(zip(task_inputs, self.task_gates, strict=False)):
            assert isinstance(gate, ExpertGate)
            expert_indices = range(task_index * self._task_expert_count, (task_index + 1) * self._task_expert_count)
            task_outputs = [self.task_experts[index](task_input) for index in expert_indices]
            task_mixtures.append(gate.mix_experts(task_input, shared_outputs + task_outputs))
            all_outputs += task_outputs
        if self.shared_gate is None:
            return task_mixtures, None
        return task_mixtures, self.shared_gate.mix_experts(shared_input, all_outputs)
