"""torch-rechub's own DeepFM, trainer and Parquet reader. That reader does not shuffle, which is in its favour."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor
from torch_rechub.basic.features import SparseFeature
from torch_rechub.data.dataset import ParquetIterableDataset
from torch_rechub.models.ranking import DeepFM
from torch_rechub.trainers import CTRTrainer

from benchmarks.training.peers.base import Peer
from benchmarks.training.workloads import EMBEDDING_DIM, HIDDEN, Trial


class RechubRunner(Peer):
    def __init__(self, trial: Trial, directory: str) -> None:
        super().__init__(trial, directory)
        features = [SparseFeature(name, rows, EMBEDDING_DIM) for name, rows in self.sizes.items()]
        self.trainer = CTRTrainer(DeepFM(features, features, {"dims": list(HIDDEN)}), model_path=directory)

    def _iter_batches(self, split: str) -> Iterator[tuple[dict[str, Tensor], Tensor]]:
        for batch in ParquetIterableDataset(
            [self.trial.get_file_path(split, "ids.parquet")], batch_size=self.batch_size
        ):
            yield batch, batch.pop("label")

    def run_epoch(self, split: str) -> None:
        self.trainer.train_one_epoch(self._iter_batches(split))

    def score(self) -> np.ndarray:
        return np.array(self.trainer.predict(self.trainer.model, self._iter_batches("test")))
