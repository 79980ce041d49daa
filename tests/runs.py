"""Small training runs on the tables of `tests.tables`."""

from pathlib import Path

import pyarrow as pa
import torch
from safetensors.torch import load_file
from sklearn.metrics import roc_auc_score

from ctr_models.bundle import load_bundle, read_bundle_info
from ctr_models.data.splits import make_splits
from ctr_models.distributed.launch import run_training
from ctr_models.inference.batch_prediction import predict_batches
from ctr_models.training.job import TrainingJob
from tests.tables import make_spec

MODEL_CONFIG = {"name": "deepfm", "size": 4, "hidden": [16]}
TRAIN_CONFIG = {
    "epochs": 1,
    "batch_size": 256,
    "learning_rate": 0.01,
    "embedding_learning_rate": 0.1,
    "precision": "fp32",
    "device": "cpu",
}


def make_job(table, output_directory, *, model=MODEL_CONFIG, train=(), warm_start=None, **sections):
    """Return a job on `table`. `train` updates `TRAIN_CONFIG`; other `sections` replace those of the default spec."""
    sections.setdefault("split", {"fractions": [0.6, 0.2, 0.2]})
    spec = make_spec(**sections, model=model, train=TRAIN_CONFIG | dict(train))
    splits = make_splits(table, spec.split)
    return TrainingJob(manifest=table, spec=spec, splits=splits, output=str(output_directory), warm_start=warm_start)


def train_job(table, output_directory, **sections):
    """Run the job of `make_job` in this process, and return it."""
    job = make_job(table, output_directory, **sections)
    run_training(job)
    return job


def score_test_rows(job):
    """Return a DataFrame of the test split's `label`, `truth` (the true click probability) and `score`."""
    batches = predict_batches(load_bundle(job.output), job.manifest, job.splits.test, ["label", "truth"])
    return pa.concat_tables(batches).to_pandas()


def compute_auc_gap(job):
    """Return the test AUC of the true probabilities minus that of the model."""
    rows = score_test_rows(job)
    return roc_auc_score(rows.label, rows.truth) - roc_auc_score(rows.label, rows.score)


def load_best_tensors(job):
    """Return every tensor of the best checkpoint, keyed by "file/name"."""
    directory = get_checkpoint_directory(job.output)
    return {
        f"{path.relative_to(directory).with_suffix('')}/{name}": tensor
        for path in directory.rglob("*.safetensors")
        for name, tensor in load_file(path).items()
    }


def load_merged_tensors(bundle):
    """Return every tensor of the best checkpoint, including optimizer state, with each table's shards merged."""
    directory, tensors = get_checkpoint_directory(bundle), {}
    for path in directory.glob("*.safetensors"):
        tensors |= {f"{path.stem}.{name}": tensor for name, tensor in load_file(path).items()}
    for table_directory in filter(Path.is_dir, directory.iterdir()):
        rows = {}
        for shard in map(load_file, table_directory.iterdir()):
            first, stride = shard["first_and_stride"].tolist()
            rows |= {first + stride * index: row for index, row in enumerate(shard["rows"])}
        tensors[table_directory.name] = torch.stack([rows[index] for index in range(len(rows))])
    return tensors


def get_checkpoint_directory(bundle):
    return Path(bundle, read_bundle_info(bundle).details["weights"])
