"""One optimization step of a network and its embedding tables."""

import copy
import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ctr_models.common.device import require_table_memory, select_device, uses_bf16
from ctr_models.common.memory import reuse_freed_memory
from ctr_models.common.process_group import ProcessGroup
from ctr_models.data.batch import Batch
from ctr_models.data.packing import PackedBatch
from ctr_models.data.targets import Target
from ctr_models.embedding.model import Embedder, ModelDefinition
from ctr_models.embedding.optimizers import FtrlProximal, RowwiseAdagrad, SparseOptimizer
from ctr_models.embedding.table import ShardedEmbeddingTable, TableShape, get_stored_width
from ctr_models.embedding.word_vectors import read_word_vectors
from ctr_models.encoding.encoder import WORD_TABLE, FeatureEncoder
from ctr_models.inputs import Embedded
from ctr_models.network import Needs, Objective
from ctr_models.training.adam import FusedAdam
from ctr_models.training.cuda_graphs import CudaGraphCache
from ctr_models.training.target_loss import TargetLoss
from schemas.training import TrainConfig

_EMBEDDING_INIT_STD = 0.01


class TrainStep:
    """One worker's replica of the network, its shards of the embedding tables, and their optimizers.

    `ema_network` is the exponential moving average of `network`, which validation and scoring use.
    The constructor, `initialize_output_bias` and `train_on_batch` are collectives.
    """

    def __init__(
        self,
        definition: ModelDefinition,
        encoder: FeatureEncoder,
        config: TrainConfig,
        group: ProcessGroup,
        targets: Sequence[Target] = (),
    ) -> None:
        reuse_freed_memory()
        self.config, self.group = config, group
        self.device = select_device(config, group)
        self.uses_bf16 = uses_bf16(config, self.device)
        torch.manual_seed(config.seed)
        self.network = definition.build_network(encoder.config, len(targets)).to(self.device)
        self.ema_network = copy.deepcopy(self.network).to(self.device).requires_grad_(False).eval()
        self.embedder = Embedder(encoder.config, self._create_tables(definition, encoder))
        self._parameters = [parameter for parameter in self.network.parameters() if parameter.requires_grad]
        # The gradients are views of one buffer, so that one all-reduce sums them all.
        sizes = [parameter.numel() for parameter in self._parameters]
        self._flat_gradients = torch.zeros(sum(sizes), device=self.device)
        for parameter, gradient in zip(self._parameters, self._flat_gradients.split(sizes), strict=True):
            parameter.grad = gradient.view_as(parameter)
        # Only the network is compiled, for any batch size. The lookups' shapes depend on each batch's ids.
        self._compute_loss = torch.compile(_compute_loss_sum, dynamic=True) if config.compile else _compute_loss_sum
        self._compute_target_losses = TargetLoss(self.network, targets, self.device).compute_losses
        if config.compile and targets:
            self._compute_target_losses = torch.compile(self._compute_target_losses, dynamic=True)
        # With several workers, the all-to-all sizes depend on the batch, so a graph cannot capture the step.
        self.uses_cuda_graphs = (
            config.graphs and self.device.type == "cuda" and group.world_size == 1 and definition.supports_cuda_graphs
        )
        # Scalars that change between steps are in a tensor, so that a replayed graph reads their current values.
        self._step_scalars = torch.empty(4, device=self.device)
        self.reset_optimizer()

    def _create_tables(self, definition: ModelDefinition, encoder: FeatureEncoder) -> dict[str, ShardedEmbeddingTable]:
        shapes, group = definition.get_table_shapes(encoder.config), self.group
        optimizers = {name: _make_sparse_optimizer(shape, definition.needs) for name, shape in shapes.items()}
        byte_count = sum(
            4 * shape.row_count * get_stored_width(shape, optimizers[name]) for name, shape in shapes.items()
        )
        require_table_memory(byte_count // group.world_size, self.device, group.local_world_size)
        group.barrier("memory checked")
        tables = {}
        for name, shape in shapes.items():
            tables[name] = ShardedEmbeddingTable(name, shape, optimizers[name], group, self.device)
            tables[name].initialize_weights(self.config.seed, _EMBEDDING_INIT_STD, self.config.embedding_learning_rate)
        return tables

    def load_word_vectors(self, location: str, encoder: FeatureEncoder) -> None:
        """Initialize the word table, if the model has one, from a word2vec text file."""
        if table := self.embedder.tables.get(WORD_TABLE):
            indices, vectors = map(torch.from_numpy, read_word_vectors(location, table.shape.embedding_dim, encoder))
            table.initialize_rows(indices, vectors, self.config.embedding_learning_rate)

    def reset_optimizer(self) -> None:
        """Reset Adam's state and the moving average's warm-up. Graphs reference the old state, so discard them."""
        self.optimizer = FusedAdam(self._parameters)
        self.ema_step_count = 0
        self.graphs = CudaGraphCache(self.device) if self.uses_cuda_graphs else None

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.uses_bf16)

    def seed_generator(self, step: int) -> None:
        """Seed from (seed, step, rank), so that a resumed run draws the same numbers as an uninterrupted run."""
        is_cuda = self.device.type == "cuda"
        generator = torch.cuda.default_generators[self.device.index] if is_cuda else torch.default_generator
        generator.manual_seed(hash((self.config.seed, step, self.group.rank)))

    def initialize_output_bias(self, objective: Objective, batch: Batch, click_rate: float) -> None:
        """Shift the output bias so that the batch's weighted mean logit equals logit(`click_rate`).

        For cross-entropy, the logit is loss(label 0) - loss(label 1), and the output bias is the last parameter for
        which the logit's gradient is 1. If `objective` has no such parameter, nothing changes.
        """
        candidates = [parameter for parameter in self._parameters if parameter.squeeze().ndim < 2]
        lookups = self.embedder.fetch_rows(batch)
        sums = torch.zeros(len(candidates) + 2, device=self.device)
        if batch.row_count and candidates:
            inputs, losses = self.embedder.embed_batch(batch, lookups), []
            for label in (0.0, 1.0):
                self.seed_generator(-1)
                labels = torch.full((batch.row_count,), label, device=self.device)
                losses.append(_compute_loss_sum(objective, inputs, labels, batch.weights))
            logit_sum = losses[0] - losses[1]
            gradients = torch.autograd.grad(logit_sum, candidates, allow_unused=True, materialize_grads=True)
            weight_sum = logit_sum.new_tensor(batch.row_count) if batch.weights is None else batch.weights.sum()
            sums = torch.stack([*(gradient.sum() for gradient in gradients), logit_sum.detach(), weight_sum])
        self.group.all_reduce(sums, "output bias")
        *mean_gradients, mean_logit, _ = (sums / sums[-1]).tolist()
        biases = [bias for bias, gradient in zip(candidates, mean_gradients, strict=True) if abs(gradient - 1) < 1e-3]
        if biases:
            biases[-1].data += math.log(click_rate / (1 - click_rate)) - mean_logit

    def train_on_batch(
        self,
        objective: Objective,
        batch: Batch | PackedBatch,
        global_batch_size: int,
        lr_multiplier: float,
        regularize: bool,
    ) -> Tensor:
        """Update all weights, and return this worker's summed loss of `objective`, which is valid until the next step.

        `global_batch_size` is the row count over all workers. `lr_multiplier` scales both learning rates.
        `regularize` enables `train.l2` and `train.embedding_l2`.
        """
        config = self.config
        # During warm-up the average spans the last fifth of the steps, so the initial weights decay quickly.
        ema_weight = max(1 / config.averaging, 5 / (5 + self.ema_step_count))
        self.ema_step_count += 1
        learning_rates = [config.embedding_learning_rate * lr_multiplier, config.learning_rate * lr_multiplier]
        self._step_scalars.copy_(torch.tensor([*learning_rates, global_batch_size, ema_weight]), non_blocking=True)
        update_weights = partial(self._update_weights, objective, regularize)
        if self.graphs is not None and isinstance(batch, PackedBatch):
            return self.graphs.run_step((objective, regularize), update_weights, batch)
        return update_weights(batch.to(self.device))

    def _update_weights(self, objective: Objective, regularize: bool, batch: Batch) -> Tensor:
        config, lookups = self.config, self.embedder.fetch_rows(batch)
        embedding_learning_rate, learning_rate, global_batch_size, ema_weight = self._step_scalars
        for lookup in lookups.values():
            lookup.weights = lookup.weights.detach().requires_grad_()
        self._flat_gradients.zero_()
        loss = self._flat_gradients.new_zeros(())
        if batch.row_count:
            inputs = self.embedder.embed_batch(batch, lookups, pool_eagerly=config.compile)
            with self.autocast():
                loss, total_loss = self._compute_loss_sums(objective, inputs, batch)
            total_loss.backward()
        # The all-reduce of the dense gradients overlaps with the sparse updates.
        wait_for_all_reduce = self.group.all_reduce_async(self._flat_gradients, "gradients")
        for name, lookup in lookups.items():
            gradient = torch.zeros_like(lookup.weights) if lookup.weights.grad is None else lookup.weights.grad
            table = self.embedder.tables[name]
            table.apply_gradient(lookup, gradient, embedding_learning_rate, config.embedding_l2 * regularize)
        wait_for_all_reduce()
        self._flat_gradients.div_(global_batch_size)
        self.optimizer.step(learning_rate, config.l2 * regularize)
        self._update_ema(ema_weight)
        return loss.detach()

    def _compute_loss_sums(self, objective: Objective, inputs: Embedded, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the summed loss of `objective`, and that plus the targets' losses, which pretraining omits."""
        assert batch.labels is not None
        if batch.targets is None or objective != self.network.loss:
            loss = self._compute_loss(objective, inputs, batch.labels, batch.weights)
            return loss, loss
        assert batch.target_weights is not None
        losses, target_losses = self._compute_target_losses(inputs, batch.labels, batch.targets, batch.target_weights)
        loss = _sum_weighted(losses, batch.weights)
        return loss, loss + _sum_weighted(target_losses, batch.weights)

    @torch.no_grad()
    def _update_ema(self, ema_weight: Tensor) -> None:
        for ema_parameter, parameter in zip(self.ema_network.parameters(), self.network.parameters(), strict=True):
            ema_parameter.lerp_(parameter, ema_weight)
        for ema_buffer, buffer in zip(self.ema_network.buffers(), self.network.buffers(), strict=True):
            ema_buffer.copy_(buffer)


def _compute_loss_sum(objective: Objective, inputs: Embedded, labels: Tensor, weights: Tensor | None) -> Tensor:
    return _sum_weighted(objective(inputs, labels), weights)


def _sum_weighted(losses: Tensor, weights: Tensor | None) -> Tensor:
    return (losses if weights is None else losses * weights).sum()


def _make_sparse_optimizer(shape: TableShape, needs: Needs) -> SparseOptimizer:
    if needs.ftrl:
        return FtrlProximal(shape.width, *needs.ftrl)
    return RowwiseAdagrad(tuple(width for width in (shape.embedding_dim, int(shape.has_linear_weight)) if width))
