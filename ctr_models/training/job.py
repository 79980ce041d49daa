"""The inputs of a training run, and the commit of its bundle."""

from datetime import UTC, datetime
from typing import Annotated, Any, Self

from pydantic import AfterValidator, PlainSerializer

from ctr_models.bundle import BundleInfo, RunPaths, TrainingResult, list_model_files
from ctr_models.common import files
from ctr_models.common.checksums import add_record_checksum, compute_checksum
from ctr_models.common.records import load_record
from ctr_models.data.splits import Splits
from schemas.base import VersionedRecord, compute_config_hash
from schemas.errors import UserError
from schemas.manifest import Manifest
from schemas.spec import Spec

Location = Annotated[str, AfterValidator(files.normalize_location)]
# Version 1 assigned rows inconsistently if a page or key was null, so its models must not be reused.
_SPLIT_HASH_VERSION = 2


class TrainingJob(VersionedRecord):
    """Everything that determines a trained model. Workers read it from `work/job.json`."""

    manifest: Manifest
    spec: Annotated[Spec, PlainSerializer(Spec.to_dict)]
    splits: Splits
    output: Location  # The run's directory.
    warm_start: Location | None = None  # A bundle to continue training from.

    @property
    def paths(self) -> RunPaths:
        return RunPaths(self.output)

    @property
    def config_hash(self) -> str:
        """A hash of the inputs that affect the trained model."""
        inputs = self.model_dump(mode="json", exclude={"output"})
        _remove_operational_settings(inputs["spec"])
        for name in ("outcomes", "has_weights", "has_baseline"):  # They follow from the spec.
            del inputs["manifest"][name]
        if not self.splits.window:
            del inputs["splits"]["window"]
        if self.splits.is_random:
            inputs["split_hash_version"] = _SPLIT_HASH_VERSION
        return compute_config_hash(inputs)

    @classmethod
    def load(cls, paths: RunPaths) -> Self:
        if not files.exists(paths.job_file):
            raise UserError(f"{paths.root} is not a prepared run. Create one with `clickmill train --prepare`.")
        return load_record(cls, paths.job_file)


def commit_bundle(job: TrainingJob, result: TrainingResult) -> None:
    """Write `bundle.json`, which marks the run as finished, and then remove its work directory."""
    info = BundleInfo(
        **dict(result),
        model=job.spec.model.name,
        spec=job.spec.to_dict(),
        table=job.manifest.table,
        definition=job.manifest.definition,
        version=job.manifest.version,
        splits=job.splits,
        warm_start=job.warm_start,
        created=datetime.now(UTC),
        checksums={name: compute_checksum(f"{job.output}/{name}") for name in list_model_files(job.output, result)},
    )
    files.write_bytes(job.paths.record_file, add_record_checksum(info.to_json()))
    files.remove_path(job.paths.work_directory)


def _remove_operational_settings(raw_spec: dict[str, Any]) -> None:
    """Remove, in place, the settings that affect neither the training rows nor the model."""
    for section in ("refresh", "submission"):
        raw_spec.pop(section, None)
    if "threads" in raw_spec.get("train", {}):
        del raw_spec["train"]["threads"]
        if not raw_spec["train"]:
            del raw_spec["train"]
    for table in raw_spec["tables"].values():
        table.pop("max_unreadable", None)
    for feature in raw_spec["features"].values():
        feature.pop("serve_as", None)
    for join in raw_spec["impressions"].get("join", []):
        join.pop("may_miss", None)
