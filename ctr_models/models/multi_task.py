import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from ctr_models.inputs import Embedded, Layout
from ctr_models.layers.experts import GatedExperts
from ctr_models.layers.mlp import MLP, DropoutConfig, Logit, Widths, fields_and_numbers
from ctr_models.network import Needs, Network


class MMoEConfig(DropoutConfig):
    experts: PositiveInt = 4
    """The number of experts that all tasks share."""
    hidden: Widths = (128, 64)
    """The widths of an expert's hidden layers."""
    tower: Widths = (32,)
    """The widths of the hidden layers of each task's tower."""


class PLEConfig(MMoEConfig):
    experts: PositiveInt = 2
    """The number of experts that all tasks share, in each level."""
    task_experts: PositiveInt = 1
    """The number of experts of each task, in each level."""
    levels: PositiveInt = 2
    """The number of levels of experts."""


class ExpertNetwork(Network):
    """Levels of gated experts, and a tower for each task. Task 0 is the click, and the others are the targets."""

    targets_all_outcomes = True

    def __init__(self, config: MMoEConfig, layout: Layout, task_expert_count: int, level_count: int) -> None:
        super().__init__(config, layout)
        task_count, expert_size = 1 + layout.targets, config.hidden[-1]
        input_size = len(layout.fields) * config.size + layout.numbers
        self.levels = nn.ModuleList(
            GatedExperts(
                expert_size if level else input_size,
                config.hidden,
                config.dropout,
                task_count=task_count,
                shared_expert_count=config.experts,
                task_expert_count=task_expert_count,
                is_last=level == level_count - 1,
            )
            for level in range(level_count)
        )
        self.towers = nn.ModuleList(
            nn.Sequential(MLP(expert_size, config.tower, config.dropout), Logit(config.tower[-1]))
            for _ in range(task_count)
        )

    @classmethod
    def needs(cls, config: MMoEConfig) -> Needs:
        return Needs(size=config.size, numbers=True)

    def forward(self, inputs: Embedded) -> Tensor:
        return self.forward_targets(inputs, 0)[:, 0]

    def forward_targets(self, inputs: Embedded, target_count: int) -> Tensor:
        *lower_levels, last_level = self.levels
        shared_input = fields_and_numbers(inputs)
        task_inputs = [shared_input] * len(self.towers)
        for level in lower_levels:
            task_inputs, shared_input = level(task_inputs, shared_input)
        mixtures, _ = last_level(task_inputs[: 1 + target_count], shared_input)
        return torch.stack([tower(mixture) for tower, mixture in zip(self.towers, mixtures, strict=False)], 1)


class MMoE(ExpertNetwork):
    """Multi-gate mixture of experts: shared experts, with a gate and a tower for the click and for each target.

    output_t = Tower_t(sum_k softmax(W_t x)_k Expert_k(x)),  x = [e_1; ...; e_F; numbers]
    """

    Config = MMoEConfig

    def __init__(self, config: MMoEConfig, layout: Layout) -> None:
        super().__init__(config, layout, task_expert_count=0, level_count=1)


class PLE(ExpertNetwork):
    """Progressive layered extraction: levels of shared and task-specific experts, for the click and each target.

    In each level, x_t <- Gate_t(x_t) . [SharedExperts(x_s); Experts_t(x_t)] and x_s <- Gate_s(x_s) . all experts.
    output_t = Tower_t(x_t), and all of x_s and x_t start as [e_1; ...; e_F; numbers].
    """

    Config = PLEConfig

    def __init__(self, config: PLEConfig, layout: Layout) -> None:
        super().__init__(config, layout, config.task_experts, config.levels)
