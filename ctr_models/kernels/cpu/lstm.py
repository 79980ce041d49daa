"""An LSTM with a small hidden size on a CPU. It vectorizes over the sequences, where PyTorch does over hidden units.

Arrays are [time step, unit, sequence]. The units of `gates` are in PyTorch's order: input, forget, candidate, output.
"""

from typing import Any

import numpy as np
import torch
from numpy import float32
from torch import Tensor, nn
from torch.nn import functional

from ctr_models.kernels.cpu.simd import LANES, jit_compile, multiply_stacks, sigmoid, tanh


def compute_lstm_states(lstm: nn.LSTM, words: Tensor) -> Tensor:
    """Return `lstm(words)[0]` for a unidirectional LSTM without dropout. [U, L, input size] -> [U, L, hidden size]."""
    padding = -len(words) % LANES
    states = (functional.pad(words, (0, 0, 0, 0, 0, padding)) if padding else words).permute(1, 2, 0)
    for layer in range(lstm.num_layers):
        input_weight, hidden_weight, *biases = (
            getattr(lstm, f"{name}_l{layer}") for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        )
        projected_inputs = input_weight.expand(len(states), -1, -1).bmm(states)
        states = _Recurrence.apply(projected_inputs, hidden_weight, sum(biases))
    return states.permute(2, 0, 1)[: len(words)]


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, projected_inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        gates = (projected_inputs + bias[:, None]).contiguous()
        cells, states = gates.new_zeros(2, len(gates) + 1, weight.shape[1], gates.shape[2])
        _forward(gates.numpy(), weight.detach().numpy(), cells.numpy(), states.numpy())
        ctx.save_for_backward(gates, weight, cells, states)
        return states[1:]

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        gates, weight, cells, states = ctx.saved_tensors
        grad_states = grad_outputs[0].clone(memory_format=torch.contiguous_format)
        grad_gates = torch.empty_like(gates)
        _backward(gates.numpy(), weight.detach().numpy(), cells.numpy(), grad_states.numpy(), grad_gates.numpy())
        return grad_gates, (grad_gates @ states[:-1].mT).sum(0), grad_gates.sum((0, 2))


@jit_compile
def _forward(gates: np.ndarray, weight: np.ndarray, cells: np.ndarray, states: np.ndarray) -> None:
    """Replace the projected inputs in `gates` with the activations. `cells` and `states` start with a zero step."""
    for step in range(len(gates)):
        multiply_stacks(weight, _to_stack(states[step]), _to_stack(gates[step]), accumulate=True)
        step_gates = gates[step].reshape(4, -1)
        input_gate, forget_gate, candidate, output_gate = step_gates[0], step_gates[1], step_gates[2], step_gates[3]
        for gate in (input_gate, forget_gate, output_gate):
            for i in range(len(gate)):
                gate[i] = sigmoid(gate[i])
        for i in range(len(candidate)):
            candidate[i] = tanh(candidate[i])
        previous_cell, cell, state = cells[step].ravel(), cells[step + 1].ravel(), states[step + 1].ravel()
        for i in range(len(cell)):
            cell[i] = forget_gate[i] * previous_cell[i] + input_gate[i] * candidate[i]
        for i in range(len(cell)):
            state[i] = output_gate[i] * tanh(cell[i])


@jit_compile
def _backward(
    gates: np.ndarray, weight: np.ndarray, cells: np.ndarray, grad_states: np.ndarray, grad_gates: np.ndarray
) -> None:
    """Fill `grad_gates` with the gradient of the pre-activations. Overwrites `grad_states`."""
    grad_cell = np.zeros(cells[0].size, float32)
    for step in range(len(gates) - 1, -1, -1):
        step_gates, step_gradients = gates[step].reshape(4, -1), grad_gates[step].reshape(4, -1)
        input_gate, forget_gate, candidate, output_gate = step_gates[0], step_gates[1], step_gates[2], step_gates[3]
        previous_cell, cell, grad_state = cells[step].ravel(), cells[step + 1].ravel(), grad_states[step].ravel()
        for i in range(len(cell)):
            cell_tanh = tanh(cell[i])
            step_gradients[3, i] = grad_state[i] * cell_tanh * output_gate[i] * (float32(1) - output_gate[i])
            grad_cell[i] += grad_state[i] * output_gate[i] * (float32(1) - cell_tanh * cell_tanh)
        for i in range(len(cell)):
            step_gradients[0, i] = grad_cell[i] * candidate[i] * input_gate[i] * (float32(1) - input_gate[i])
        for i in range(len(cell)):
            step_gradients[2, i] = grad_cell[i] * input_gate[i] * (float32(1) - candidate[i] * candidate[i])
        for i in range(len(cell)):
            grad_cell[i] *= forget_gate[i]
            step_gradients[1, i] = grad_cell[i] * previous_cell[i] * (float32(1) - forget_gate[i])
        if step:
            multiply_stacks(weight.T, _to_stack(grad_gates[step]), _to_stack(grad_states[step - 1]), accumulate=True)


@jit_compile
def _to_stack(units: np.ndarray) -> np.ndarray:
    """View [unit, sequence] as [unit, sequence / LANES, LANES]."""
    return units.reshape(len(units), -1, LANES)
