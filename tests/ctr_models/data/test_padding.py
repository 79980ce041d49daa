"""Padded and packed batches, compared with unpadded batches. The GPU's operators run on the CPU."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from ctr_models.common.process_group import ProcessGroup
from ctr_models.data.batch import BatchCollator
from ctr_models.data.encoder_fitting import fit_encoder
from ctr_models.data.packing import pack_batches
from ctr_models.data.padding import BatchPadder
from ctr_models.data.row_filter import RowFilter
from ctr_models.embedding.model import ModelDefinition
from ctr_models.models import MODELS
from ctr_models.training.step import TrainStep
from tests.runs import TRAIN_CONFIG
from tests.tables import make_rows, make_spec, write_table

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    rows, items = make_rows(3000)
    return rows, items, write_table(tmp_path_factory.mktemp("table"), rows, items)


class ModelSetup:
    """A model's fitted encoder, with factories for its batches and training steps."""

    def __init__(self, dataset, model_name):
        self.rows, items, manifest = dataset
        train_config = TRAIN_CONFIG | {"embedding_l2": 0.1, "learning_rate": 1e-6}
        self.spec = make_spec(model={"name": model_name}, train=train_config)
        self.definition = ModelDefinition.from_spec(self.spec.model)
        self.encoder = fit_encoder(self.spec, manifest, RowFilter(), len(self.rows), self.definition.needs)
        self.collator = BatchCollator(self.encoder, [items])

    def make_batches(self, bounds, transpose=False):
        return self.collator.make_batches(self.rows, bounds, self.rows["label"].to_numpy(), transpose)

    def make_padded_batches(self, bounds, batch_size):
        batches, padder = self.make_batches(bounds), BatchPadder(self.encoder.config, batch_size)
        return pack_batches(list(map(padder.pad_batch, batches)), [batch.row_count for batch in batches], CPU)

    def make_train_step(self):
        return TrainStep(self.definition, self.encoder, self.spec.train, ProcessGroup())


@pytest.mark.usefixtures("without_cpu_kernels")
@pytest.mark.parametrize("model_name", MODELS)
def test_padding_preserves_losses_gradients_and_embeddings(dataset, model_name):
    setup = ModelSetup(dataset, model_name)
    # The first batch has no history, and the single-row batches have shorter texts than the preceding batches.
    bounds, results = [(0, 3), (2000, 2040), *((row, row + 1) for row in range(100, 104)), (900, 937)], []
    for batches in (setup.make_batches(bounds, transpose=True), setup.make_padded_batches(bounds, 40)):
        train_step = setup.make_train_step()
        network = train_step.network
        train_step.initialize_output_bias(network.loss, batches[1].to(CPU), 0.2)
        losses_and_gradients = []
        for batch in batches:
            loss = train_step.train_on_batch(network.loss, batch, batch.row_count, 1.0, True)
            losses_and_gradients.append([loss, *(parameter.grad.clone() for parameter in network.parameters())])
        results.append([losses_and_gradients, [table.data for table in train_step.embedder.tables.values()]])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("model_name", ["deepfm", "dcin-attention", "tafm"])
def test_padded_shapes_converge(dataset, model_name):
    setup = ModelSetup(dataset, model_name)
    bounds = [(start, start + 60 + start % 4) for start in range(1000, 2900, 65)]
    unpadded, padded = setup.make_batches(bounds), setup.make_padded_batches(bounds, 64)
    assert [batch.row_count for batch in padded] == [batch.row_count for batch in unpadded]
    assert len({repr(batch.tensor_layout) for batch in pack_batches(unpadded, [0] * len(unpadded), CPU)}) > 20
    assert len({repr(batch.tensor_layout) for batch in padded}) <= 3


class OperatorTracer(TorchDispatchMode):
    """Records what a CUDA graph would freeze: each operator with its non-tensor arguments and tensor shapes."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls.append((func, tree_map_only(torch.Tensor, torch.Tensor.size, (args, kwargs))))
        return func(*args, **kwargs or {})


@pytest.mark.usefixtures("without_cpu_kernels")
@pytest.mark.parametrize("model_name", MODELS)
def test_equal_shapes_give_equal_operator_traces_without_host_synchronization(dataset, model_name):
    setup = ModelSetup(dataset, model_name)
    _, first_batch, second_batch = setup.make_padded_batches([(2000, 2064), (2100, 2140), (2200, 2237)], 64)
    train_step = setup.make_train_step()
    for objective in [*train_step.network.pretraining(), train_step.network.loss]:
        train_step.train_on_batch(objective, first_batch, first_batch.row_count, 1.0, True)
        traces = []
        for batch, lr_multiplier in ((first_batch, 0.9), (second_batch, 0.5)):
            with OperatorTracer() as tracer:
                train_step.train_on_batch(objective, batch, batch.row_count, lr_multiplier, True)
            traces.append(tracer.calls)
        assert traces[0] == traces[1]
        synchronizing_tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        assert not [operator for operator, _ in traces[0] if synchronizing_tags & set(operator.tags)]
