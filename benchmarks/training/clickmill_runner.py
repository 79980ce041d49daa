"""Clickmill's runner: the real trainer, bundle and scorer, on a feature table of generated rows."""

import shutil
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.training.datasets import DAYS, get_split_day
from benchmarks.training.workloads import CONTEXTS, FIELDS, ITEM_FIELDS, Trial
from ctr_models.bundle import load_bundle, read_bundle_info
from ctr_models.common.files import write_bytes
from ctr_models.data.encoder_fitting import fit_encoder
from ctr_models.data.epoch_plan import RowGroupIndex
from ctr_models.data.row_filter import RowFilter
from ctr_models.data.splits import Splits
from ctr_models.distributed.launch import run_training
from ctr_models.embedding.model import ModelDefinition
from ctr_models.inference.batch_prediction import SCORE_COLUMN, predict_batches
from ctr_models.training.job import TrainingJob
from ctr_models.training.preparation import PreparedRun
from schemas.manifest import LABEL_COLUMN, Manifest, ManifestFile
from schemas.spec import Spec
from schemas.timing import MICROSECONDS_PER_DAY


def _build_spec(trial: Trial) -> Spec:
    extras, item = trial.workload.extras, FIELDS[ITEM_FIELDS[0]]
    raw = {"id": "long", "time": "timestamp", "click": "int"} | dict.fromkeys([*FIELDS, "title"], "string")
    roles = {"key": "id", "time": "time", "user": FIELDS[-1], "item": item, "page": "id", "label": "click"}
    train = {"epochs": 1, "checks_per_epoch": 1, "batch_size": trial.workload.batch_size, "precision": trial.precision}
    raw_spec = {
        "name": "benchmark",
        "tables": {"log": {"path": "log.csv", "columns": raw}},
        "impressions": {"from": "log", **roles},
        "history": {"refresh": "1d"},
        "features": {name: {"category": name} for name in FIELDS},
        "encoding": {"min_count": 1},
        "model": {"name": trial.model, "dropout": 0, **trial.workload.settings},
        "train": train
        | {"device": "cpu" if trial.cores else "auto", "compile": trial.compiled, "graphs": trial.graphs},
    }
    if "title" in extras:
        raw_spec["features"]["title"] = {"text": "title"}
    if "contexts" in extras:
        raw_spec["contexts"] = CONTEXTS | {"fields": [FIELDS[index] for index in ITEM_FIELDS]}
    return Spec.from_dict(raw_spec, "the benchmark's spec")


def _build_manifest(trial: Trial, spec: Spec) -> Manifest:
    files = []
    for split in ["catalogue", *trial.split_sizes]:
        path = (
            trial.get_file_path(split, "stored.parquet")
            if split in trial.split_sizes
            else f"{trial.directory}/{split}.parquet"
        )
        labels = pq.ParquetFile(path).read([LABEL_COLUMN])[LABEL_COLUMN]
        files.append(
            ManifestFile(
                path=path,
                day=get_split_day(split),
                rows=len(labels),
                labelled=len(labels),
                clicks=pc.sum(labels).as_py(),
            )
        )
    return Manifest(
        table=str(trial.directory),
        version=0,
        definition=spec.definition_hash,
        keys=[],
        timed=True,
        day_length=MICROSECONDS_PER_DAY,
        has_users=False,
        has_pages=False,
        columns=spec.columns,
        contexts=spec.context_lengths,
        item_fields=spec.contexts.fields,
        files=files,
        item_files=[f"{trial.directory}/items.parquet"],
    )


def _build_job(trial: Trial, output: str) -> TrainingJob:
    spec, start, end = _build_spec(trial), DAYS["warm-up"] * MICROSECONDS_PER_DAY, DAYS["test"] * MICROSECONDS_PER_DAY
    splits = Splits(train=RowFilter(start=start, end=end), valid=RowFilter(end=0), test=RowFilter(start=end))
    return TrainingJob(manifest=_build_manifest(trial, spec), spec=spec, splits=splits, output=output)


def _get_encoder_directory(trial: Trial) -> Path:
    return trial.directory / f"encoder-{trial.model}"


def fit_cached_encoder(trial: Trial) -> None:
    """Like the peers' ids, the encoder is fitted before timing, on the catalogue, which has every id."""
    if not (_get_encoder_directory(trial) / "encoder.json").exists():
        job = _build_job(trial, str(_get_encoder_directory(trial)))
        catalogue_rows, requirements = (
            RowFilter(end=DAYS["train"] * MICROSECONDS_PER_DAY),
            ModelDefinition.from_spec(job.spec.model).needs,
        )
        fit_encoder(job.spec, job.manifest, catalogue_rows, job.manifest.files[0].rows, requirements).save(job.output)


class ClickmillRunner:
    def __init__(self, trial: Trial, directory: str) -> None:
        self.trial, self.job = trial, _build_job(trial, directory)
        shutil.copytree(_get_encoder_directory(trial), directory, dirs_exist_ok=True)
        train, valid = (
            RowGroupIndex.build(self.job.manifest, split) for split in (self.job.splits.train, self.job.splits.valid)
        )
        write_bytes(
            PreparedRun.get_location(self.job.paths),
            PreparedRun(job=self.job.config_hash, train=train, valid=valid).to_json(),
        )

    def train(self) -> dict:
        """Unlike a peer's, its first steps are timed too."""
        run_training(self.job, self.trial.workers)
        info = read_bundle_info(self.job.output)
        rows = info.train.rows
        return {"rows": rows, "rate": rows / info.details["step_seconds"], "precision": info.details["precision"]}

    def prepare_to_score(self) -> None:
        self.scorer = load_bundle(self.job.output)

    def score(self) -> np.ndarray:
        batches = predict_batches(self.scorer, self.job.manifest, self.job.splits.test, [])
        return np.concatenate([split[SCORE_COLUMN].to_numpy() for split in batches])
