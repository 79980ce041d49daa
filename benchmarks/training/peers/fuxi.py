"""FuxiCTR's layers, training step, predict and npz loader. Its Parquet loader would start a Ray cluster.

Its package on PyPI ships neither DeepFM nor AutoInt, so they are composed here from the layers that its own use.
"""

import numpy as np
import torch
from fuxictr.features import FeatureMap
from fuxictr.pytorch import layers
from fuxictr.pytorch.dataloaders.npz_dataloader import NpzDataLoader
from fuxictr.pytorch.models import BaseModel
from torch import Tensor, nn

from benchmarks.training.peers.base import Peer
from benchmarks.training.workloads import EMBEDDING_DIM, HEAD_SIZE, HEADS, HIDDEN, LAYERS, Trial


def build_feature_map(features: dict[str, dict], directory: str) -> FeatureMap:
    feature_map = FeatureMap("benchmark", directory)
    feature_map.features.update(features)
    feature_map.labels, feature_map.num_fields, feature_map.default_emb_dim = ["label"], len(features), EMBEDDING_DIM
    feature_map.set_column_index()
    return feature_map


class FuxiModel(BaseModel):
    """Subclasses add their layers in `build_layers`."""

    def __init__(self, features: FeatureMap, **options: object) -> None:
        super().__init__(features, verbose=0, model_root=features.data_dir, metrics=["logloss"], **options)
        self.embedding = layers.FeatureEmbedding(features, EMBEDDING_DIM)
        self.build_layers(features)
        self.compile("adam", "binary_crossentropy", 1e-3)
        self.reset_parameters()
        self._max_gradient_norm = 10.0  # As `fit` sets it.

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        inputs = self.get_inputs(batch)
        return {"y_pred": self.output_activation(self.compute_logit(inputs, self.embedding(inputs)))}


class FuxiDeepFM(FuxiModel):
    def build_layers(self, features: FeatureMap) -> None:
        self.factorization_machine = layers.FactorizationMachine(features)
        self.deep = layers.MLP_Block(features.sum_emb_out_dim(), list(HIDDEN), output_dim=1)

    def compute_logit(self, inputs: dict[str, Tensor], fields: Tensor) -> Tensor:
        return self.factorization_machine(inputs, fields) + self.deep(fields.flatten(1))


class AutoInt(FuxiModel):
    """Without the MLP. At equal widths FuxiCTR adds a layer's input unprojected, which is less work than DFIN's."""

    def build_layers(self, features: FeatureMap) -> None:
        width = HEADS * HEAD_SIZE
        self.projections = nn.ModuleList(
            nn.ModuleList(nn.Linear(width, width, bias=False) for _ in "QKV") for _ in range(LAYERS)
        )
        self.attention, self.output = layers.ScaledDotProductAttention(), nn.Linear(features.num_fields * width, 1)

    def compute_logit(self, inputs: dict[str, Tensor], fields: Tensor) -> Tensor:
        for layer in self.projections:
            projected = (project(fields).unflatten(2, (HEADS, HEAD_SIZE)).transpose(1, 2) for project in layer)
            fields = torch.relu(self.attention(*projected)[0].transpose(1, 2).flatten(2) + fields)
        return self.output(fields.flatten(1))


class FuxiRunner(Peer):
    def __init__(self, trial: Trial, directory: str) -> None:
        super().__init__(trial, directory)
        features = {name: {"type": "categorical", "vocab_size": rows} for name, rows in self.sizes.items()}
        self.model = {"deepfm": FuxiDeepFM, "dfin": AutoInt}[trial.model](build_feature_map(features, directory))

    def _make_loader(self, split: str) -> NpzDataLoader:
        return NpzDataLoader(
            self.model.feature_map, self.trial.get_file_path(split, "ids.npz"), self.batch_size, split != "test"
        )

    def run_epoch(self, split: str) -> None:
        for batch in self._make_loader(split):
            self.model.train_step(batch).item()

    def prepare_to_score(self) -> None:
        self.model.zero_grad()
        self.model.optimizer.state.clear()

    def score(self) -> np.ndarray:
        return self.model.predict(self._make_loader("test"))
