"""`python -m benchmarks.training.peers.fuxi_fit CONFIG DIRECTORY`: FuxiCTR's DeepFM on the plain job's table.

Arrow computes the indices, instead of FuxiCTR's slower preprocessing.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import torch
from fuxictr.pytorch.dataloaders.npz_dataloader import NpzDataLoader
from sklearn.metrics import log_loss, roc_auc_score

from benchmarks.training.peers.fuxi import FuxiDeepFM, build_feature_map

_BATCH_SIZE, _MIN_COUNT, _BINS, _EPOCHS, _PATIENCE = 1024, 5, 32, 10, 2
_PADDING, _RARE = 0, 1


def _lookup_indices(values: pa.ChunkedArray, vocabulary: pa.Array) -> np.ndarray:
    return pc.add(pc.index_in(values, vocabulary), _RARE + 1).fill_null(_RARE).to_numpy()


def _encode_feature(kind: str, columns: list[pa.ChunkedArray]) -> tuple[dict, list[np.ndarray]]:
    """FuxiCTR's description of a feature, and its indexes. The first column holds the training rows."""
    if kind == "number":
        edges = np.unique(np.nanquantile(columns[0].to_numpy(), np.linspace(0, 1, _BINS + 1)))
        indexes = [np.searchsorted(np.append(edges, np.inf), column.to_numpy()) for column in columns]
        return {"type": "categorical", "vocab_size": len(edges) + 2}, indexes
    flat = columns if kind == "category" else [pc.list_flatten(column) for column in columns]
    values, counts = pc.value_counts(flat[0]).flatten()
    vocabulary = values.filter(pc.greater_equal(counts, _MIN_COUNT))
    feature_spec = {"type": "categorical", "vocab_size": len(vocabulary) + 2, "padding_idx": _PADDING}
    if kind == "category":
        return feature_spec, [_lookup_indices(column, vocabulary) for column in columns]
    lengths = [pc.list_value_length(column).fill_null(0).to_numpy() for column in columns]
    width, padded = max(int(list_lengths.max()) for list_lengths in lengths), []
    for values, list_lengths in zip(flat, lengths, strict=True):
        padded.append(np.full((len(list_lengths), width), _PADDING, np.int32))
        padded[-1][np.arange(width) < list_lengths[:, None]] = _lookup_indices(values, vocabulary)
    return feature_spec | {
        "type": "sequence",
        "max_len": width,
        "feature_encoder": "layers.MaskedAveragePooling()",
    }, padded


def _read_splits(config: dict) -> list[pa.Table]:
    table, day, names = ds.dataset(config["table"], partitioning="hive"), ds.field("day"), ["label", *config["kinds"]]
    random, (valid_from, test_from) = np.random.default_rng(0), config["days"]
    downsampled = [
        rows.filter((random.random(len(rows)) < config["negative_rate"]) | (rows["label"].to_numpy() == 1))
        for rows in table.to_batches(columns=names, filter=day < valid_from)
    ]
    return [pa.Table.from_batches(downsampled), table.to_table(names, filter=(day >= valid_from) & (day < test_from))]


def fit_deepfm(config: dict, directory: str) -> dict:
    splits = _read_splits(config)
    features, arrays = {}, [{"label": rows["label"].to_numpy()} for rows in splits]
    for name, kind in config["kinds"].items():
        features[name], (arrays[0][name], arrays[1][name]) = _encode_feature(kind, [rows[name] for rows in splits])
    torch.manual_seed(0)
    model, loaders, validations = FuxiDeepFM(build_feature_map(features, directory)), [], []
    for name, columns in zip(("train", "valid"), arrays, strict=True):
        np.savez(f"{directory}/{name}.npz", **columns)
        loaders.append(NpzDataLoader(model.feature_map, f"{directory}/{name}.npz", _BATCH_SIZE, name == "train"))
    for _ in range(_EPOCHS):
        model.train()
        for batch in loaders[0]:
            model.train_step(batch)
        downsampled, labels = model.predict(loaders[1]), arrays[1]["label"]
        scores = downsampled / (downsampled + (1 - downsampled) / config["negative_rate"])
        validations.append((log_loss(labels, scores), roc_auc_score(labels, scores), time.perf_counter()))
        if min(validations) not in validations[-_PATIENCE:]:
            break
    logloss, auc, best_time = min(validations)
    return {"logloss": logloss, "auc": auc, "seconds_after_best": time.perf_counter() - best_time}


if __name__ == "__main__":
    Path(sys.argv[2], "result.json").write_text(json.dumps(fit_deepfm(json.loads(sys.argv[1]), sys.argv[2])))
