"""Sparse updates of a batch's rows against dense reference updates of the entire table."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ctr_models.common.process_group import ProcessGroup
from ctr_models.data.batch import BatchCollator
from ctr_models.data.encoder_fitting import fit_encoder
from ctr_models.data.row_filter import RowFilter
from ctr_models.embedding.model import ModelDefinition
from ctr_models.embedding.optimizers import FtrlProximal
from ctr_models.encoding.encoder import FIELD_TABLE
from ctr_models.inputs import Embedded
from ctr_models.training.step import TrainStep
from tests.runs import MODEL_CONFIG, TRAIN_CONFIG
from tests.tables import make_rows, make_spec, write_table

EMBEDDING_DIM, BATCH_SIZE = MODEL_CONFIG["size"], 40


def prepare_training(directory, train_overrides, **sections):
    """Return a `TrainStep`, five batches, their encoder, and the rows that they were made from."""
    rows, items = make_rows(5 * BATCH_SIZE)
    spec = make_spec(model=MODEL_CONFIG | {"dropout": 0}, train=TRAIN_CONFIG | train_overrides, **sections)
    definition = ModelDefinition.from_spec(spec.model)
    encoder = fit_encoder(spec, write_table(directory, rows, items), RowFilter(), len(rows), definition.needs)
    bounds = [(start, start + BATCH_SIZE) for start in range(0, len(rows), BATCH_SIZE)]
    batches = BatchCollator(encoder, []).make_batches(rows, bounds, rows["label"].to_numpy(), transpose=True)
    return TrainStep(definition, encoder, spec.train, ProcessGroup()), batches, encoder, rows


def train_on_batch(train_step, batch):
    return train_step.train_on_batch(train_step.network.loss, batch, BATCH_SIZE, lr_multiplier=1.0, regularize=True)


@pytest.mark.usefixtures("each_kernel_backend")
def test_steps_match_dense_adagrad_and_adam(tmp_path):
    train_step, batches, encoder, rows = prepare_training(tmp_path, {"embedding_l2": 0.3, "l2": 0.01})
    actual_table, network = train_step.embedder.tables[FIELD_TABLE].data, copy.deepcopy(train_step.network)
    table = actual_table[:, : EMBEDDING_DIM + 1].clone().requires_grad_()
    accumulators = actual_table[:, EMBEDDING_DIM + 1 :].clone()
    parameter_groups = [
        {"params": [parameter for parameter in network.parameters() if parameter.ndim > 1], "weight_decay": 0.01},
        {"params": [parameter for parameter in network.parameters() if parameter.ndim == 1]},
    ]
    adam = torch.optim.Adam(parameter_groups, TRAIN_CONFIG["learning_rate"])
    for batch_index, batch in enumerate(batches):
        bags = encoder.encode(rows.slice(BATCH_SIZE * batch_index, BATCH_SIZE), encoder.encode_items([])).fields
        bag_indices = torch.arange(len(bags)).repeat_interleave(torch.from_numpy(bags.offsets).diff())
        row_indices = torch.from_numpy(bags.indices).long()
        multi_hot = torch.zeros(len(bags), len(table))
        multi_hot.index_put_((bag_indices, row_indices), torch.from_numpy(bags.weights), accumulate=True)
        pooled = (multi_hot @ table).view(BATCH_SIZE, -1, EMBEDDING_DIM + 1)
        inputs = Embedded(pooled[..., :-1], pooled[..., -1], numbers=torch.empty(0), items=torch.empty(0))
        loss = network.loss(inputs, batch.labels).sum()

        grad_table, *gradients = torch.autograd.grad(loss, [table, *network.parameters()])
        for parameter, gradient in zip(network.parameters(), gradients, strict=True):
            parameter.grad = gradient / BATCH_SIZE
        adam.step()
        with torch.no_grad():
            grad_table[row_indices.unique()] += 0.3 * table[row_indices.unique()]
            for segment, columns in enumerate([slice(0, EMBEDDING_DIM), slice(EMBEDDING_DIM, None)]):
                accumulators[:, segment] += grad_table[:, columns].square().sum(1)
                step_size = TRAIN_CONFIG["embedding_learning_rate"] / accumulators[:, segment, None].sqrt()
                table[:, columns] -= step_size * grad_table[:, columns]
        torch.testing.assert_close(train_on_batch(train_step, batch), loss.detach())
    torch.testing.assert_close(actual_table, torch.cat([table.detach(), accumulators], 1))
    torch.testing.assert_close(train_step.network.state_dict(), network.state_dict(), atol=1e-4, rtol=0)


def test_ftrl_matches_the_paper_and_gives_exact_zeros():
    learning_rate, l1, l2 = 0.5, 1.0, 0.2
    optimizer, initial_weights = FtrlProximal(1, l1, l2), torch.zeros(1, 1)
    table = torch.cat([initial_weights, optimizer.make_initial_state(initial_weights, learning_rate)], 1)
    z, n, weight, zero_count = 0.0, 0.0, 0.0, 0
    for gradient in [0.5, 2.0, 1.0, -4.0, -3.0]:
        z += gradient - ((n + gradient**2) ** 0.5 - n**0.5) / learning_rate * weight
        n += gradient**2
        weight = 0.0 if abs(z) <= l1 else -(z - l1 * z / abs(z)) / ((1 + n**0.5) / learning_rate + l2)
        optimizer.update_rows(table, torch.tensor([0]), torch.tensor([[gradient]]), torch.tensor(learning_rate))
        assert table[0, 0].item() == pytest.approx(weight, rel=1e-5, abs=0)
        zero_count += weight == 0
    assert zero_count == 1


class OperatorRecorder(TorchDispatchMode):
    """Records the operators that access a tensor of `min_size` elements or more. Counts smaller tensors' elements."""

    def __init__(self, min_size):
        super().__init__()
        self.min_size, self.large_tensor_operators, self.element_count = min_size, set(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for tensor in filter(torch.is_tensor, tree_leaves([args, result])):
            if tensor.numel() < self.min_size:
                self.element_count += tensor.numel()
            elif not func.is_view:
                self.large_tensor_operators.add(func.__name__.split(".")[0])
        return result


@pytest.mark.usefixtures("each_kernel_backend")
def test_step_cost_is_independent_of_table_size(tmp_path):
    element_counts = []
    for buckets in (20_000, 400_000):
        train_step, (batch, *_), _, _ = prepare_training(tmp_path, {"embedding_l2": 0.1}, encoding={"buckets": buckets})
        table = train_step.embedder.tables[FIELD_TABLE].data
        initial_table = table.clone()
        with OperatorRecorder(len(table)) as recorder:
            train_on_batch(train_step, batch)
        assert recorder.large_tensor_operators <= {"index_select", "index_copy_"}
        updated_rows = (table != initial_table).any(1).nonzero()[:, 0].tolist()
        assert updated_rows == sorted(batch.lookups[FIELD_TABLE].row_indices.tolist())
        element_counts.append(recorder.element_count)
    assert element_counts[1] == pytest.approx(element_counts[0], rel=0.01)
