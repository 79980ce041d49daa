"""The joint loss of the click and the extra targets."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from ctr_models.data.targets import Target
from ctr_models.inputs import Embedded
from ctr_models.network import Network


class TargetLoss:
    """Cross-entropy for a binary target, and half the squared error for a numeric one.

    A binary target with `after_click` has ESMM's loss: the cross-entropy of p(click) * p(outcome | click).
    """

    def __init__(self, network: Network, targets: Sequence[Target], device: torch.device) -> None:
        self._network = network
        self._is_binary = torch.tensor([target.kind == "binary" for target in targets], device=device)
        self._is_after_click = torch.tensor([target.after_click for target in targets], device=device)
        self._offsets = torch.tensor([target.offset for target in targets], device=device)

    def compute_losses(
        self, inputs: Embedded, labels: Tensor, targets: Tensor, target_weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return each row's click loss [B], and the weighted sum of its other losses [B]. `targets` is [B, T]."""
        all_outputs = self._network.forward_targets(inputs, targets.shape[1]).float()
        click_logits, outputs = all_outputs[:, :1], all_outputs[:, 1:]
        logits = outputs + self._offsets
        # logit(sigmoid(a) sigmoid(b)) = -log(e^-a + e^-b + e^-(a + b))
        joint_logits = -torch.logaddexp(torch.logaddexp(-click_logits, -logits), -click_logits - logits)
        logits = torch.where(self._is_after_click, joint_logits, logits)
        cross_entropies = binary_cross_entropy_with_logits(logits, targets, reduction="none")
        losses = torch.where(self._is_binary, cross_entropies, (outputs - targets).square() / 2)
        click_losses = binary_cross_entropy_with_logits(click_logits[:, 0], labels, reduction="none")
        return click_losses, (losses * target_weights).sum(1)
