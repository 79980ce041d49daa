"""DeepFM on TorchRec's fused tables, with row-wise Adagrad. It omits the first-order weights, which favours it."""

import torch
from torch import Tensor, nn
from torchrec import EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection
from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

from benchmarks.training.peers.base import PlainLoop, build_mlp, compute_fm_interaction
from benchmarks.training.workloads import EMBEDDING_DIM, FIELDS, HIDDEN, Trial


class TorchRecDeepFM(nn.Module):
    def __init__(self, sizes: dict[str, int]) -> None:
        super().__init__()
        initialization = {"weight_init_min": -0.01, "weight_init_max": 0.01}
        tables = [
            EmbeddingBagConfig(rows, EMBEDDING_DIM, name, feature_names=[name], **initialization)
            for name, rows in sizes.items()
        ]
        self.tables = FusedEmbeddingBagCollection(tables, RowWiseAdagrad, {"lr": 0.01})
        self.deep = nn.Sequential(build_mlp(len(FIELDS) * EMBEDDING_DIM, HIDDEN), nn.Linear(HIDDEN[-1], 1))

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        ids = batch["fields"].T.flatten()
        flat = self.tables(KeyedJaggedTensor(FIELDS, ids, lengths=torch.ones_like(ids))).values()
        return compute_fm_interaction(flat.view(-1, len(FIELDS), EMBEDDING_DIM)) + self.deep(flat)[:, 0]


class TorchRecRunner(PlainLoop):
    def __init__(self, trial: Trial, directory: str) -> None:
        super().__init__(trial, directory)
        self.model = TorchRecDeepFM(self.sizes)
        self.optimizers = [torch.optim.Adam(self.model.deep.parameters(), fused=True)]
