"""Reads and writes MLflow's entities: the registered model of a spec, and the run and the version of a bundle."""

import json
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

lazy from mlflow import MlflowClient
lazy from mlflow.entities import Metric, Param, RunTag

from jobs.registry.records import PromotionRecord
from jobs.registry.versions import try_read_bundle_info
from jobs.storage.store import Store, get_bundle_name
from schemas.base import compute_config_hash

CHAMPION_ALIAS = "champion"
HELD_TAG = "held"
REVISION_TAG = "revision"


@dataclass(frozen=True)
class RegistrySnapshot:
    """The state of one registered model in MLflow."""

    exists: bool = False
    tags: dict[int, dict[str, str]] = field(default_factory=dict)  # By version. Omits manually registered versions.
    champion_version: int | None = None
    held: bool = False
    revision: int = 0

    @classmethod
    def from_tags(
        cls, aliases: Mapping[str, int | str], model_tags: Mapping[str, str], version_tags: dict[int, dict[str, str]]
    ) -> Self:
        """Build the snapshot of an existing model. `aliases` maps each alias to a version number."""
        return cls(
            exists=True,
            tags={version: tags for version, tags in sorted(version_tags.items()) if "bundle" in tags},
            champion_version=int(aliases[CHAMPION_ALIAS]) if CHAMPION_ALIAS in aliases else None,
            held=model_tags.get(HELD_TAG) == "true",
            revision=int(model_tags.get(REVISION_TAG, 0)),
        )

    @property
    def versions(self) -> dict[str, int]:
        """The version number of each bundle name."""
        return {tags["bundle"]: version for version, tags in self.tags.items()}

    @property
    def champion(self) -> str | None:
        """The name of the bundle that the alias points to."""
        return self.tags.get(self.champion_version or 0, {}).get("bundle")


def read_snapshot(client: MlflowClient, spec_name: str) -> RegistrySnapshot:
    """Read the registered model `spec_name`."""
    name_filter = f"name = '{spec_name}'"
    models = client.search_registered_models(name_filter)
    if not models:
        return RegistrySnapshot()
    version_tags = {int(entry.version): entry.tags for entry in client.search_model_versions(name_filter)}
    return RegistrySnapshot.from_tags(models[0].aliases, models[0].tags, version_tags)


def write_run(
    client: MlflowClient,
    store: Store,
    spec_name: str,
    bundle: str,
    day: str,
    metrics: Mapping[str, float],
    tags: Mapping[str, str],
) -> str:
    """Create or update the single run of `bundle`, and return its id."""
    # A damaged bundle is still registered, so that a lost registry can be restored for a rollback.
    info, timestamp_ms = try_read_bundle_info(bundle), int(time.time() * 1000)
    experiment_id = _ensure_experiment(client, store, spec_name)
    runs = client.search_runs([experiment_id], f"params.bundle = '{get_bundle_name(bundle)}'")
    run = runs[0] if runs else client.create_run(experiment_id, run_name=day)
    metric_entities = [Metric(f"gate_{key}", value, timestamp_ms, 0) for key, value in metrics.items()]
    for validation in info.curve if info else ():
        values = validation.model_dump(exclude={"step", "epoch"}, exclude_none=True)
        metric_entities += [Metric(key, value, timestamp_ms, validation.step) for key, value in values.items()]
    # MLflow's parameters are immutable.
    params = [Param(key, value) for key, value in _describe_bundle(bundle, day).items() if key not in run.data.params]
    client.log_batch(run.info.run_id, metric_entities, params, [RunTag(key, value) for key, value in tags.items()])
    client.set_terminated(run.info.run_id)
    return run.info.run_id


def write_version(
    client: MlflowClient, store: Store, spec_name: str, bundle: str, promotion: PromotionRecord, run_id: str
) -> int:
    """Create or update the single version of `bundle`, and return its number."""
    snapshot = read_snapshot(client, spec_name)
    if not snapshot.exists:
        client.create_registered_model(spec_name)
    tags = _describe_bundle(bundle, promotion.day)
    tags |= {"metrics": json.dumps(promotion.metrics), "forced": json.dumps(promotion.forced)}
    if promotion.replaced in snapshot.versions:
        tags["replaced"] = str(snapshot.versions[promotion.replaced])
    if version := snapshot.versions.get(get_bundle_name(bundle)):
        for key, value in tags.items() - snapshot.tags[version].items():
            client.set_model_version_tag(spec_name, str(version), key, value)
        return version
    # A tracking server rejects a local path as a source. jobs/registry/sources.py makes the run resolve to the bundle.
    source = f"runs:/{run_id}" if store.is_local else bundle
    return int(client.create_model_version(spec_name, source, run_id, tags).version)


def _ensure_experiment(client: MlflowClient, store: Store, spec_name: str) -> str:
    if not (experiment := client.get_experiment_by_name(spec_name)):
        return client.create_experiment(spec_name, f"{store.root}/mlflow-artifacts" if store.is_local else None)
    if experiment.lifecycle_stage == "deleted":
        client.restore_experiment(experiment.experiment_id)
    return experiment.experiment_id


def _describe_bundle(bundle: str, day: str) -> dict[str, str]:
    description = {"bundle": get_bundle_name(bundle), "day": day}
    if info := try_read_bundle_info(bundle):
        description |= {
            "model": info.model,
            "spec_hash": compute_config_hash(info.spec),
            "table_definition": info.definition,
            "delta_version": str(info.version),
            "warm_start": str(info.warm_start is not None),
        }
    return description
