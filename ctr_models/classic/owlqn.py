"""Orthant-wise limited-memory quasi-Newton (Andrew and Gao, 2007): L-BFGS for a smooth loss plus an L1 penalty."""

from collections import deque
from collections.abc import Callable, Sequence

import numpy as np

# Maps weights to the loss and its gradient.
SmoothLoss = Callable[[np.ndarray], tuple[float, np.ndarray]]
# L-BFGS's (s, y): the changes of the weights and of the gradient in one iteration.
CurvaturePair = tuple[np.ndarray, np.ndarray]

_HISTORY_SIZE = 10
_ARMIJO_CONSTANT = 1e-4
_MAX_LINE_SEARCH_STEPS = 50
_RELATIVE_TOLERANCE = 1e-9


def minimize(smooth_loss: SmoothLoss, l1: np.ndarray, max_iterations: int) -> np.ndarray:
    """Return the weights w that minimize smooth_loss(w) + sum_i l1[i] * |w[i]|, starting from zero."""
    weights = np.zeros(len(l1))
    objective, gradient = smooth_loss(weights)
    history: deque[CurvaturePair] = deque(maxlen=_HISTORY_SIZE)
    for _ in range(max_iterations):
        pseudo_gradient = np.where(weights == 0, gradient - gradient.clip(-l1, l1), gradient + l1 * np.sign(weights))
        if not pseudo_gradient.any():
            break
        direction = -_apply_inverse_hessian(pseudo_gradient, history)
        # Only zero weights are constrained to descend their pseudo-gradient. Constraining all slows convergence.
        direction[(weights == 0) & (direction * pseudo_gradient >= 0)] = 0
        orthant = np.where(weights == 0, -np.sign(pseudo_gradient), np.sign(weights))
        for halving_count in range(_MAX_LINE_SEARCH_STEPS):
            new_weights = weights + direction / 2**halving_count
            new_weights[(new_weights * orthant < 0) & (l1 > 0)] = 0
            loss, new_gradient = smooth_loss(new_weights)
            new_objective = loss + l1 @ np.abs(new_weights)
            if new_objective <= objective + _ARMIJO_CONSTANT * min(pseudo_gradient @ (new_weights - weights), 0):
                break
        else:
            break
        # Weights that stay at zero are excluded from the curvature estimate.
        weight_delta, gradient_delta = new_weights - weights, (new_gradient - gradient) * (new_weights != weights)
        if weight_delta @ gradient_delta > 0:
            history.append((weight_delta, gradient_delta))
        improvement = objective - new_objective
        weights, objective, gradient = new_weights, new_objective, new_gradient
        if improvement <= _RELATIVE_TOLERANCE * abs(objective):
            break
    return weights


def _apply_inverse_hessian(vector: np.ndarray, history: Sequence[CurvaturePair]) -> np.ndarray:
    """Run L-BFGS's two-loop recursion. With an empty `history`, normalize `vector` to length 1."""
    if not history:
        return vector / np.linalg.norm(vector)
    vector, alphas = vector.copy(), []
    for weight_delta, gradient_delta in reversed(history):
        alphas.append(weight_delta @ vector / (weight_delta @ gradient_delta))
        vector -= alphas[-1] * gradient_delta
    weight_delta, gradient_delta = history[-1]
    vector *= weight_delta @ gradient_delta / (gradient_delta @ gradient_delta)
    for (weight_delta, gradient_delta), alpha in zip(history, reversed(alphas), strict=True):
        vector += (alpha - gradient_delta @ vector / (weight_delta @ gradient_delta)) * weight_delta
    return vector
