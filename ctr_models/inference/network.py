"""The predictor of every `Network` model."""

import math
import os
import threading
from collections.abc import Iterable
from contextlib import nullcontext
from functools import partial

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from ctr_models.bundle import SCORING_WEIGHTS_FILE, BundleInfo, PredictFunction, Predictor, read_bundle_info
from ctr_models.common.contention import throttle_spinning
from ctr_models.common.device import get_table_memory_budget
from ctr_models.common.process_group import ProcessGroup
from ctr_models.common.threads import is_forked_child, map_between_steps, map_single_threaded, use_calling_thread
from ctr_models.data.batch import Batch, BatchCollator
from ctr_models.data.targets import Target, get_output_targets
from ctr_models.embedding.model import Embedder, ModelDefinition, load_tensors
from ctr_models.embedding.table import ShardedEmbeddingTable
from ctr_models.encoding.encoder import FeatureEncoder
from ctr_models.encoding.stacking import split_rows
from ctr_models.inference.random_state import PrivateGeneratorMode
from ctr_models.models import MODELS
from schemas.training import ModelConfig

_BATCH_SIZE_BY_DEVICE = {"cpu": 4_096, "cuda": 8_192}
_MIN_BATCH_SIZE = 256  # A call with no more rows runs on the calling thread.
# With more threads, a batch for each would contend for the GIL, and multiply the memory of the activations.
_MAX_BATCH_THREADS = 8


def get_model_definition(info: BundleInfo) -> ModelDefinition:
    return ModelDefinition.from_spec(ModelConfig.model_validate(info.spec.get("model", {})))


class NetworkPredictor(Predictor):
    """Computes logits in fp32. Unless `single_threaded`, it uses a GPU if the embedding tables fit in its memory."""

    def __init__(self, path: str, single_threaded: bool = False) -> None:
        info = read_bundle_info(path)
        definition, checkpoint_directory = get_model_definition(info), f"{path}/{info.details['weights']}"
        self.encoder = FeatureEncoder.load(path)
        encoder_config = self.encoder.config
        self.row_formats, self.item_formats = encoder_config.choice.row_formats, encoder_config.choice.item_formats
        self.targets = get_output_targets(info.targets)
        shapes = definition.get_table_shapes(encoder_config)
        table_bytes = sum(4 * shape.row_count * shape.width for shape in shapes.values())
        may_use_gpu = not single_threaded and torch.cuda.is_available()
        fits_on_gpu = may_use_gpu and table_bytes < get_table_memory_budget(torch.device("cuda"))
        self.device = torch.device("cuda" if fits_on_gpu else "cpu")
        with use_calling_thread():
            with PrivateGeneratorMode():
                network = definition.build_network(encoder_config, len(info.targets))
            self.network = network.to(self.device).eval()
            self.network.load_state_dict(load_tensors(f"{checkpoint_directory}/{SCORING_WEIGHTS_FILE}"))
            tables = {}
            for name, shape in shapes.items():
                tables[name] = ShardedEmbeddingTable(name, shape, None, ProcessGroup(), self.device)
                tables[name].load(checkpoint_directory, shape.row_count)
        self.embedder = Embedder(encoder_config, tables)
        self._is_single_threaded = single_threaded
        self._is_thread_safe = info.model in MODELS  # A user's `forward` may modify the network's state.
        # By process id, because a child may be forked while another thread holds the lock.
        self._locks: dict[int, threading.Lock] = {}

    def bind_items(self, items: Iterable[pa.Table]) -> PredictFunction:
        collator = BatchCollator(self.encoder, items)
        return lambda rows: self._compute_outputs(collator, 0, rows)[:, 0]

    def bind_target_items(self, items: Iterable[pa.Table]) -> PredictFunction:
        collator = BatchCollator(self.encoder, items)

        def predict_targets(rows: pa.Table) -> np.ndarray:
            logits, *head_outputs = self._compute_outputs(collator, len(self.targets), rows).T
            return np.array([logits, *map(Target.predict_values, self.targets, head_outputs)])

        return predict_targets

    def _compute_outputs(self, collator: BatchCollator, target_count: int, rows: pa.Table) -> np.ndarray:
        """Return the click logits and the outputs of the first heads, [N, 1 + target_count]."""
        is_cpu = self.device.type == "cpu"
        if is_cpu and (self._is_single_threaded or len(rows) <= _MIN_BATCH_SIZE or is_forked_child()):
            with use_calling_thread():
                batches = split_rows(rows, _BATCH_SIZE_BY_DEVICE["cpu"])
                return np.concatenate([self._score_batch(collator, target_count, batch).numpy() for batch in batches])
        if is_cpu and self._is_thread_safe and torch.get_num_threads() <= _MAX_BATCH_THREADS:
            return torch.cat(self._score_batches_in_parallel(collator, target_count, rows)).numpy()
        with throttle_spinning():
            return torch.cat(self._score_batches_in_turn(collator, target_count, rows)).cpu().numpy()

    def _score_batch(self, collator: BatchCollator, target_count: int, rows: pa.Table) -> Tensor:
        [batch] = collator.make_batches(rows, [(0, len(rows))])
        return self._run_network(batch, target_count)

    def _run_network(self, batch: Batch, target_count: int) -> Tensor:
        with nullcontext() if self._is_thread_safe else self._locks.setdefault(os.getpid(), threading.Lock()):
            return self.embedder.compute_outputs(self.network, batch.to(self.device), target_count)

    def _score_batches_in_parallel(self, collator: BatchCollator, target_count: int, rows: pa.Table) -> list[Tensor]:
        """Give each thread an equal number of equally large batches."""
        thread_count = torch.get_num_threads()
        batch_count = thread_count * math.ceil(len(rows) / (thread_count * _BATCH_SIZE_BY_DEVICE["cpu"]))
        batch_size = max(_MIN_BATCH_SIZE, math.ceil(len(rows) / batch_count))
        return map_single_threaded(partial(self._score_batch, collator, target_count), split_rows(rows, batch_size))

    def _score_batches_in_turn(self, collator: BatchCollator, target_count: int, rows: pa.Table) -> list[Tensor]:
        """Run each operator on all threads, or on the GPU."""
        batch_size = _BATCH_SIZE_BY_DEVICE[self.device.type]

        def collate_chunk(rows: pa.Table) -> list[Batch]:
            spans = [(start, min(start + batch_size, len(rows))) for start in range(0, len(rows), batch_size)]
            return collator.make_batches(rows, spans)

        batches = map_between_steps(partial(collate_chunk, chunk) for chunk in split_rows(rows))
        return [self._run_network(batch, target_count) for batch in batches]
