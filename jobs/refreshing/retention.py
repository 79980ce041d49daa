"""Deletes the versions, bundles and table files that the store's records show to be unused.

Only bundles that a refresh trained are deleted, never those from `train`, `run` or `compare`.
"""

import time
from collections import defaultdict

from ctr_models.bundle import RunPaths
from ctr_models.common import files
from jobs.feature_table.catalog import BuildRecord
from jobs.feature_table.snapshots import vacuum_ingested_tables
from jobs.registry.model_registry import ModelRegistry
from jobs.registry.versions import try_read_bundle_info
from jobs.storage.delta import RecordedTable
from jobs.storage.refresh_state import RefreshState, is_refresh_bundle
from jobs.storage.store import Store
from jobs.storage.table_usage import load_table_usage
from jobs.training.runs import read_latest_run
from schemas.spec import Spec

_RECENT_REFRESH_COUNT = 16
_SECONDS_PER_DAY = 86_400


def apply_retention(spec: Spec, store: Store, registry: ModelRegistry) -> None:
    """Apply `keep_versions` and `keep_days`. The caller holds the refresh lock and the registry lock."""
    _expire_promotions(spec, registry)
    retained_bundles = _find_retained_bundles(spec, store, registry)
    with store.acquire_writer_lock():
        all_bundles, refresh_bundles = _list_bundles(store, spec.name)
        unused_bundles = refresh_bundles - retained_bundles
        finished_bundles = {bundle for bundle in all_bundles if files.exists(RunPaths(bundle).record_file)}
        infos = {bundle: info for bundle in finished_bundles if (info := try_read_bundle_info(bundle))}
        pinned_versions: dict[str, set[int]] = defaultdict(set)  # By table definition hash.
        for bundle in infos.keys() - unused_bundles:
            pinned_versions[infos[bundle].definition].add(infos[bundle].version)

        def get_definitions(bundles: set[str]) -> set[str]:
            return {infos[bundle].definition for bundle in bundles & infos.keys()}

        # Tables are deleted before the bundles, which hold the only references to them. An unreadable bundle could
        # reference any table, so it prevents all table deletions.
        required_bundles = (finished_bundles - unused_bundles) | (retained_bundles & all_bundles)
        if required_bundles <= infos.keys():
            used_definitions = {spec.definition_hash, *pinned_versions, *load_table_usage(store).values()}
            for definition in get_definitions(unused_bundles) - used_definitions:
                _remove_table(store.get_feature_table_path(definition))
        cutoff_time = time.time() - _SECONDS_PER_DAY * spec.refresh.keep_days
        for definition in {spec.definition_hash, *get_definitions(retained_bundles)}:
            table = RecordedTable(store.get_feature_table_path(definition), BuildRecord)
            table.vacuum(cutoff_time, pinned_versions[definition])
        vacuum_ingested_tables(spec, store, cutoff_time)
    for bundle in unused_bundles:
        # Delete the record first, so that a partly deleted bundle is never loaded.
        files.remove_path(RunPaths(bundle).record_file)
        files.remove_path(bundle)
        files.remove_path(f"{bundle}.lock")


def _expire_promotions(spec: Spec, registry: ModelRegistry) -> None:
    """Expire all but the last `keep_versions` promotions, the champion and its predecessor."""
    registry.verify()
    record = registry.get_record()
    protected_names = {record.champion, record.promotions[record.champion].replaced} if record.champion else set()
    old_names = list(record.promotions)[: -spec.refresh.keep_versions]
    registry.expire([name for name in old_names if name not in protected_names])


def _find_retained_bundles(spec: Spec, store: Store, registry: ModelRegistry) -> set[str]:
    """Return the promoted bundles, the latest run, the latest challenger, and recent challengers awaiting the gate."""
    states = RefreshState.load_latest(store, spec.name, _RECENT_REFRESH_COUNT)
    challengers = [state.bundle for state in states if not state.is_finished or state is states[-1]]
    names = {*registry.get_record().promotions, *challengers, read_latest_run(store, spec.name)}
    return {f"{store.get_models_directory(spec.name)}/{name}" for name in names if name}


def _list_bundles(store: Store, spec_name: str) -> tuple[set[str], set[str]]:
    """Return the bundle directories of all specs, and those that a refresh of `spec_name` created."""
    paths = [path.split("/") for path in files.list_files(f"{store.root}/models")]
    all_bundles = {f"{store.get_models_directory(path[0])}/{path[1]}" for path in paths if len(path) > 2}
    prefix = f"{store.get_models_directory(spec_name)}/"
    return all_bundles, {bundle for bundle in all_bundles if bundle.startswith(prefix) and is_refresh_bundle(bundle)}


def _remove_table(path: str) -> None:
    # Delete the records and the Delta log first, so that a partly deleted table is never read.
    files.remove_path(f"{path}/_records")
    files.remove_path(f"{path}/_delta_log")
    files.remove_path(path)
