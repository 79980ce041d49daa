"""Derives a `RegistryRecord` for a store that has none, from its refresh states and bundles."""

import json
from dataclasses import dataclass

from ctr_models.common import files
from jobs.registry.entities import RegistrySnapshot
from jobs.registry.records import PromotionRecord, RegistryRecord
from jobs.storage.refresh_state import RefreshState, is_refresh_bundle
from jobs.storage.store import Store
from jobs.training.runs import read_latest_run
from schemas.timing import from_epoch_day


@dataclass(frozen=True)
class _RefreshHistory:
    promoted_days: dict[str, str]  # The date by bundle name, oldest first. Empty if the state was overwritten.
    unfinished_bundles: set[str]  # The challengers whose gate step has not finished.


def infer_record(store: Store, spec_name: str, snapshot: RegistrySnapshot) -> RegistryRecord:
    """Combine the versions in `snapshot` that belong to the store with the store's promotions that `snapshot` lacks.

    If `snapshot` lacks the store's last promotion, that bundle becomes the champion, and verification then fails.
    """
    history, record = _read_history(store, spec_name), RegistryRecord(held=snapshot.held, revision=snapshot.revision)

    def is_stored(bundle: str) -> bool:
        return files.exists(f"{store.get_models_directory(spec_name)}/{bundle}")

    for tags in snapshot.tags.values():
        if tags["bundle"] in history.promoted_days or is_stored(tags["bundle"]):
            record.promotions[tags["bundle"]] = _parse_promotion(tags, snapshot)
    stored_bundles = [bundle for bundle in history.promoted_days if is_stored(bundle)]
    registered_bundles = [bundle for bundle in record.promotions if bundle not in history.unfinished_bundles]
    last_promoted = next(reversed(stored_bundles or [*history.promoted_days] or registered_bundles), None)
    if last_promoted and last_promoted not in record.promotions:
        for bundle in stored_bundles or [last_promoted]:
            promotion = PromotionRecord(day=history.promoted_days[bundle], replaced=record.champion)
            record.promotions.setdefault(bundle, promotion)
            record.champion = bundle
    else:
        record.champion = snapshot.champion if snapshot.champion in record.promotions else last_promoted
    record.expired = [bundle for bundle in history.promoted_days if bundle not in record.promotions]
    return record


def _read_history(store: Store, spec_name: str) -> _RefreshHistory:
    states = RefreshState.load_all(store, spec_name)
    promoted_days = {
        state.bundle: str(from_epoch_day(state.day)) for state in states if state.promoted and state.bundle
    }
    unfinished_bundles = {state.bundle for state in states if not state.is_finished and state.bundle}
    # A redelivery overwrites a day's state. `latest.json` names a refresh's bundle only if that passed the gate.
    latest_run = read_latest_run(store, spec_name)
    if (
        latest_run
        and latest_run not in unfinished_bundles
        and is_refresh_bundle(f"{store.get_models_directory(spec_name)}/{latest_run}")
    ):
        promoted_days[latest_run] = promoted_days.pop(latest_run, "")
    return _RefreshHistory(promoted_days, unfinished_bundles)


def _parse_promotion(tags: dict[str, str], snapshot: RegistrySnapshot) -> PromotionRecord:
    metrics = json.loads(tags["metrics"])
    # A version without the tag `forced` was forced if it replaced a champion without a comparison.
    skipped_gate = "replaced" in tags and "logloss_less_champion" not in metrics
    return PromotionRecord(
        day=tags["day"],
        metrics=metrics,
        replaced=snapshot.tags.get(int(tags.get("replaced", 0)), {}).get("bundle"),
        forced=skipped_gate or tags.get("forced") == "true",
    )
