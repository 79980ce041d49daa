"""The workflow of `features`, and the optional build that precedes `screen` and `compare`."""

from dataclasses import dataclass
from datetime import date

from jobs.engines.selection import release_engine
from jobs.feature_table.catalog import load_manifest, load_row_counts
from jobs.storage.store import Store
from schemas.manifest import Manifest
from schemas.spec import Spec
lazy from jobs.feature_table.builder import build_features


@dataclass(frozen=True)
class FeatureBuildResult:
    """The latest version of a feature table. The field names are the `--json` keys."""

    table: str  # The Delta table's location.
    version: int
    rows: int
    counts: dict[str, int]  # The main table's rows, by outcome.


def run_feature_build(
    spec: Spec, data: str, store: Store, through: date | None, rebuild_from: date | None
) -> FeatureBuildResult:
    manifest = build_features(spec, data, store, through, rebuild_from)
    return FeatureBuildResult(manifest.table, manifest.version, manifest.row_count, load_row_counts(spec, store))


def load_or_build_features(spec: Spec, store: Store, data: str | None) -> Manifest:
    """With `data`, update the table from those raw files first, and then release the engine."""
    if data is None:
        return load_manifest(spec, store)
    manifest = build_features(spec, data, store)
    release_engine()
    return manifest
