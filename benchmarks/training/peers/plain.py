"""DCIN-Attention, TAFM and FDNN as their equations read, in batched PyTorch: one sparse table, padding and masks."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.training import workloads
from benchmarks.training.peers.base import PlainLoop, build_mlp, compute_fm_interaction
from benchmarks.training.workloads import (
    CONTEXTS,
    EMBEDDING_DIM,
    FDNN,
    FIELDS,
    ITEM_FIELDS,
    TAFM,
    Trial,
    compute_vocabulary_sizes,
)


def _make_embedding(rows: int, size: int) -> nn.Embedding:
    return nn.Embedding.from_pretrained(torch.empty(rows, size).normal_(0, 0.01), freeze=False, sparse=True)


def _compute_offsets(sizes: list[int]) -> Tensor:
    return torch.tensor([0, *sizes[:-1]]).cumsum(0)


class PlainAttention(nn.Module):
    def __init__(self, size: int, heads: int, head_size: int, scale: float) -> None:
        super().__init__()
        self.projections, self.shape, self.scale = nn.Linear(size, 3 * heads * head_size, False), (3, heads, -1), scale

    def forward(self, fields: Tensor) -> Tensor:
        query, key, value = self.projections(fields).unflatten(2, self.shape).permute(2, 0, 3, 1, 4)
        return functional.scaled_dot_product_attention(query, key, value, scale=self.scale).transpose(1, 2).flatten(2)


class PlainDCIN(nn.Module):
    def __init__(self, trial: Trial) -> None:
        super().__init__()
        sizes, items = compute_vocabulary_sizes(trial.table_rows), np.load(trial.directory / "items.npz")
        self.table, self.offsets = _make_embedding(sum(sizes), EMBEDDING_DIM), _compute_offsets(sizes)
        self.items = torch.from_numpy(np.stack(list(items.values()), 1)) + self.offsets[ITEM_FIELDS]
        pair, hidden = (len(FIELDS) + len(ITEM_FIELDS)) * EMBEDDING_DIM, workloads.CONTEXT_HIDDEN
        self.similarities = nn.ModuleList(
            nn.Sequential(build_mlp(pair, (hidden,)), nn.Linear(hidden, 1)) for _ in CONTEXTS
        )
        heads = workloads.HEADS, workloads.HEAD_SIZE
        self.crosses = nn.ModuleList(PlainAttention(EMBEDDING_DIM, *heads, 1.0) for _ in range(workloads.LAYERS))
        self.residuals = nn.ModuleList(nn.Linear(EMBEDDING_DIM, EMBEDDING_DIM, False) for _ in self.crosses)
        self.output = nn.Linear((len(FIELDS) + len(CONTEXTS) * len(ITEM_FIELDS)) * EMBEDDING_DIM, 1)

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        target = self.table(batch["fields"] + self.offsets).flatten(1)
        segments = [target]
        for name, similarity in zip(CONTEXTS, self.similarities, strict=True):
            context_items = batch[f"_context_{name}"]
            entries = self.table(self.items[context_items.clamp(min=0)]).flatten(2)
            exponents = similarity(torch.cat([target[:, None].expand(-1, context_items.shape[1], -1), entries], 2))
            weights = (exponents - 3).clamp(max=3).exp() * (context_items >= 0)[:, :, None]
            segments.append((weights.mT @ entries)[:, 0])
        fields = torch.cat(segments, 1).unflatten(1, (-1, EMBEDDING_DIM))
        for cross, residual in zip(self.crosses, self.residuals, strict=True):
            fields = torch.relu(cross(fields) + residual(fields))
        return self.output(fields.flatten(1))[:, 0]


class PlainTAFM(nn.Module):
    def __init__(self, trial: Trial) -> None:
        super().__init__()
        sizes, size, word, text = (
            compute_vocabulary_sizes(trial.table_rows),
            TAFM["size"],
            TAFM["word_size"],
            TAFM["text_size"],
        )
        self.table, self.offsets = _make_embedding(sum(sizes), size + 1), _compute_offsets(sizes)
        self.words = _make_embedding(workloads.WORD_COUNT, word)
        self.lstm = nn.LSTM(word, text, TAFM["lstm_layers"], batch_first=True)
        self.bilstm = nn.LSTM(word, text, batch_first=True, bidirectional=True)
        self.word_score = nn.Sequential(nn.Linear(2 * text, 2 * text), nn.Tanh(), nn.Linear(2 * text, 1))
        self.ngrams = nn.Conv1d(word, TAFM["filters"], TAFM["ngram"], padding="same")
        self.state_projection, self.ngram_projection = nn.Linear(2 * text, text), nn.Linear(TAFM["filters"], text)
        self.attention = PlainAttention(size, TAFM["heads"], TAFM["head_size"], TAFM["head_size"] ** -0.5)
        kinds = [nn.Conv1d, nn.Conv1d, nn.ConvTranspose1d, nn.ConvTranspose1d]
        self.autoencoder = nn.Sequential(
            *(segment for kind in kinds for segment in (kind(size, size, 2, 2), nn.ReLU()))
        )[:-1]
        self.deep = build_mlp(len(FIELDS) * size + 3 * text, TAFM["hidden"])
        self.output = nn.Linear(2 * len(FIELDS) * size + TAFM["hidden"][-1] + 3 * text, 1)

    def _encode_text(self, title: Tensor) -> Tensor:
        """Packing is slow on a CPU and is omitted, so the backward LSTM reads the padding too."""
        present = (title >= 0)[:, :, None]
        words = self.words(title.clamp(min=0)) * present
        last = self.lstm(words)[0][torch.arange(len(title)), present.sum((1, 2)) - 1]
        states = self.bilstm(words)[0]
        attended = (self.word_score(states).masked_fill(~present, -1e9).softmax(1) * states).sum(1)
        ngrams = (self.ngrams(words.mT).relu() * present.mT).max(2).values
        return torch.cat([last, self.state_projection(attended), self.ngram_projection(ngrams)], 1)

    def forward(self, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        fields, linear = self.table(batch["fields"] + self.offsets).split([TAFM["size"], 1], 2)
        text, decoded = self._encode_text(batch["title"]), self.autoencoder(fields.mT).mT
        deep = self.deep(torch.cat([fields.flatten(1), text], 1))
        joined = torch.cat([self.attention(fields).flatten(1), decoded.flatten(1), deep, text], 1)
        logits = linear.sum((1, 2)) + compute_fm_interaction(fields) + self.output(joined)[:, 0]
        return logits, TAFM["reconstruction"] * functional.mse_loss(decoded, fields.detach())


class PlainFDNN(nn.Module):
    """Fine-tuning only. The two interval endpoints are free parameters, with no ordering constraint."""

    def __init__(self, trial: Trial) -> None:
        super().__init__()
        buckets, hidden = (
            [min(FDNN["buckets"], max(64, 8 * size)) for size in compute_vocabulary_sizes(trial.table_rows)],
            FDNN["hidden"],
        )
        self.buckets, self.offsets = torch.tensor(buckets), _compute_offsets(buckets)
        self.table, self.bias = _make_embedding(sum(buckets), 2 * hidden[0]), nn.Parameter(torch.zeros(2 * hidden[0]))
        self.endpoint_networks = nn.ModuleList(
            nn.Sequential(
                *(segment for widths in pairwise([*hidden, 1]) for segment in (nn.Tanh(), nn.Linear(*widths)))
            )
            for _ in "LR"
        )

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        hashed = batch["fields"].long() * 2_654_435_761 >> 8
        rows, signs = hashed % self.buckets + self.offsets, 1.0 - 2 * (hashed >> 20 & 1)
        first = functional.embedding_bag(rows, self.table.weight, mode="sum", sparse=True, per_sample_weights=signs)
        probabilities = [
            end(segment).sigmoid()
            for end, segment in zip(self.endpoint_networks, (first + self.bias).chunk(2, 1), strict=True)
        ]
        return torch.logit(sum(probabilities)[:, 0] / 2, 1e-7)


class PlainTorchRunner(PlainLoop):
    def __init__(self, trial: Trial, directory: str) -> None:
        super().__init__(trial, directory)
        self.model = {"dcin-attention": PlainDCIN, "tafm": PlainTAFM, "fdnn": PlainFDNN}[trial.model](trial)
        tables = [module.weight for module in self.model.modules() if isinstance(module, nn.Embedding)]
        dense = list(set(self.model.parameters()) - set(tables))
        self.optimizers = [torch.optim.SparseAdam(tables, 3e-3), torch.optim.Adam(dense, fused=True)]
