"""The three steps of a refresh: features, train and gate. Each is idempotent and can resume after a crash."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import date
from enum import StrEnum, auto

from ctr_models.bundle import RunPaths, read_bundle_info
from ctr_models.common import files
from ctr_models.common.progress import report_progress
from ctr_models.distributed.launch import Launcher
from jobs.feature_table.catalog import load_build_record, load_manifest
from jobs.refreshing.gate import PROMOTION_REASONS, GateCandidate, GateDecision, GateReason, evaluate_gate
from jobs.refreshing.lineage import choose_starting_point, is_challenger_outdated
from jobs.refreshing.publishing import publish_bundle, publish_versions
from jobs.refreshing.retention import apply_retention
from jobs.refreshing.segments import check_segment_columns
from jobs.refreshing.splits import TooFewRowsError, make_refresh_splits
from jobs.registry.model_registry import ModelRegistry
from jobs.registry.tracking import require_tracking
from jobs.registry.versions import ModelVersion, load_training_spec
from jobs.storage.lock import acquire_lock
from jobs.storage.quarantine import load_quarantined_days
from jobs.storage.refresh_state import RefreshState, mark_refresh_bundle
from jobs.storage.store import Store, get_bundle_name
from jobs.training.runs import load_intact_bundle, make_training_job, train_model
from schemas.base import compute_config_hash
from schemas.errors import UserError
from schemas.spec import Spec
from schemas.timing import MICROSECONDS_PER_DAY, to_epoch_day
lazy from jobs.refreshing.feature_tables import extend_feature_tables


class StepReason(StrEnum):
    """The reason codes of a step that ends without a result from the gate."""

    FEATURES_READY = auto()
    CHALLENGER_TRAINED = auto()
    DAY_QUARANTINED = auto()
    ALREADY_FINISHED = auto()
    CHAMPION_PINNED = auto()
    TOO_FEW_ROWS = auto()
    CHALLENGER_DAMAGED = auto()
    CHALLENGER_OUTDATED = auto()


@dataclass(frozen=True)
class StepResult:
    reason: StepReason | GateReason
    message: str
    is_blocked: bool = False  # The gate could not compare the models, or there is still no champion. A rerun retries.

    @property
    def is_promoted(self) -> bool:
        return self.reason in PROMOTION_REASONS

    @property
    def is_quarantined(self) -> bool:
        return self.reason == StepReason.DAY_QUARANTINED

    @property
    def should_continue(self) -> bool:
        """Whether the next step has work to do."""
        return self.reason in (StepReason.FEATURES_READY, StepReason.CHALLENGER_TRAINED)


_PINNED_RESULT = StepResult(
    StepReason.CHAMPION_PINNED,
    "Not promoted: the champion is pinned by `rollback --hold`. Run `clickmill rollback --release` to unpin it.",
)


class DailyRefresh:
    """The refresh of `spec` for one day. With `full`, the challenger is trained without a warm start.

    The steps can run in separate processes, which share a stored `RefreshState`. Each raises `UserError` if the
    registry is not the store's or the previous step has not run.
    """

    def __init__(self, spec: Spec, store: Store, day: date, full: bool) -> None:
        if not spec.schedule.has_timestamps:
            raise UserError("A refresh requires impressions.time, which this spec does not set. Use `clickmill run`.")
        check_segment_columns(spec)
        require_tracking(store)
        self._spec, self._store, self._date, self._day, self._full = spec, store, day, to_epoch_day(day), full
        self._spec_hash = compute_config_hash(spec.to_dict())
        self.registry = ModelRegistry(store, spec.name)

    def acquire_lock(self) -> AbstractContextManager[None]:
        """Block until no other refresh of this spec is running."""
        return acquire_lock(f"{self._store.get_refreshes_directory(self._spec.name)}.lock")

    def run_features_step(self, data_directory: str, accept: bool = False) -> StepResult:
        """Validate the new days, extend the feature tables and renew the champion's export.

        `accept` overrides this day's failed checks.
        """
        spec, store = self._spec, self._store
        try:
            self.registry.verify()
        except UserError:
            # Extend the tables despite the registry error: raw files may be rotated away, and scoring continues.
            if recorded_champion := self.registry.get_recorded_champion():
                extend_feature_tables(spec, data_directory, store, recorded_champion, self._day, accept)
            raise
        champion = self.registry.get_champion()
        champion_table = extend_feature_tables(spec, data_directory, store, champion, self._day, accept)
        publish_versions(spec, store, self.registry)
        if result := self._check_quarantine():
            return result
        state = self._load_or_create_state(has_champion=champion is not None)
        if result := self._check_finished(state):
            return result
        state.champion_definition, state.champion_error = champion_table.definition_hash, champion_table.error
        state.save(store, spec.name)
        return StepResult(StepReason.FEATURES_READY, f"The features of {self._date} are ready.")

    def run_train_step(self, worker_count: int = 1, launcher: Launcher | None = None) -> StepResult:
        """Train the challenger, unless its bundle already exists."""
        self.registry.verify()
        if result := self._check_quarantine():
            return result
        state = self._load_state()
        if result := self._check_finished(state):
            return result
        if not self._find_challenger(state):
            if self.registry.is_held():
                return _PINNED_RESULT
            champion = self.registry.get_champion()
            try:
                bundle = self._train_challenger(state, champion, worker_count, launcher)
            except TooFewRowsError as error:
                if champion:
                    return self._record_finished(state, StepReason.TOO_FEW_ROWS, str(error))
                return self._record_blocked(state, StepReason.TOO_FEW_ROWS, f"{error}.")
            state.bundle, state.error = get_bundle_name(bundle), None
            state.save(self._store, self._spec.name)
        return StepResult(StepReason.CHALLENGER_TRAINED, f"The challenger of {self._date} is trained.")

    def run_gate_step(self) -> StepResult:
        """Promote the challenger if it passes the gate, then apply retention."""
        self.registry.verify()
        if result := self._check_quarantine():
            return result
        with self.registry.acquire_lock():
            state = self._load_state()
            if result := self._check_finished(state):
                return result
            if self.registry.is_held():
                return _PINNED_RESULT
            bundle = self._find_challenger(state)
            if not bundle:
                raise UserError(f"No challenger has been trained for {self._date}. Run `--step train` first.")
            with report_progress("Gating"):
                result = self._gate_challenger(state, bundle)
            if not result.is_blocked:
                apply_retention(self._spec, self._store, self.registry)
        return result

    def _train_challenger(
        self, state: RefreshState, champion: ModelVersion | None, worker_count: int, launcher: Launcher | None
    ) -> str:
        """Return the challenger's bundle directory, or raise `TooFewRowsError`."""
        spec, store = self._spec, self._store
        manifest = load_manifest(spec, store, state.table_version)
        start = choose_starting_point(spec, store, champion, self._full)
        day_end = (self._day + 1) * MICROSECONDS_PER_DAY
        if start.warm_start and day_end <= (read_bundle_info(start.warm_start).splits.test.end or 0):
            raise TooFewRowsError(f"there are no new labelled rows up to {self._date}")
        splits = make_refresh_splits(manifest, self._day, spec.refresh, start.fitted_until, start.resume_from)
        mark_refresh_bundle(make_training_job(spec, store, manifest, splits, start.warm_start).output)
        return train_model(spec, store, manifest, worker_count, splits, start.warm_start, launcher, update_latest=False)

    def _gate_challenger(self, state: RefreshState, bundle: str) -> StepResult:
        registry, champion, day = self.registry, self.registry.get_champion(), self._date.isoformat()
        if champion and champion.bundle == bundle:
            registry.verify()
            return self._record_finished(state, GateReason.ALREADY_CHAMPION, "it is already the champion")
        try:
            load_intact_bundle(bundle)
        except UserError as error:
            message = f"the challenger is damaged. {error} Delete {bundle} and refresh again."
            return self._record_blocked(state, StepReason.CHALLENGER_DAMAGED, message)
        try:
            if champion and is_challenger_outdated(self._store, bundle, champion):
                state.bundle = None
                state.error = "Not promoted: the champion changed during training. A rerun trains a new challenger."
                state.save(self._store, self._spec.name)
                return StepResult(StepReason.CHALLENGER_OUTDATED, state.error)
            decision = self._evaluate_challenger(state, bundle, champion)
        except UserError as error:
            action = f"compared with version {champion.version}" if champion else "evaluated"
            registry.log_run(bundle, day, {}, f"it cannot be {action}", promoted=False)
            message = (
                f"the challenger cannot be {action}. {error} Fix the cause and run this refresh again, or run "
                f"`clickmill promote SPEC --store {self._store.root} --bundle {bundle} --force`."
            )
            return self._record_blocked(state, GateReason.NOT_COMPARABLE, message)
        if decision.should_promote:
            publish_bundle(self._spec, self._store, bundle)
            registry.promote(bundle, day, decision.metrics, decision.message)
        else:
            registry.log_run(bundle, day, decision.metrics, decision.message, promoted=False)
            if not champion:
                return self._record_blocked(state, decision.reason, f"{decision.message}. The challenger is {bundle}.")
        return self._record_finished(state, decision.reason, decision.message)

    def _evaluate_challenger(self, state: RefreshState, bundle: str, champion: ModelVersion | None) -> GateDecision:
        spec, store = self._spec, self._store
        gate_slice = read_bundle_info(bundle).splits.test
        challenger = GateCandidate(bundle, load_manifest(spec, store, state.table_version))
        if not champion:
            return evaluate_gate(challenger, None, gate_slice, spec, store)
        champion_spec = load_training_spec(champion.bundle, spec)
        if champion_spec.definition_hash == spec.definition_hash:
            champion_manifest = challenger.manifest
        elif champion_spec.definition_hash == state.champion_definition:
            champion_manifest = load_manifest(champion_spec, store)
        else:
            cause = state.champion_error or "`--step features` has not run for this champion."
            raise UserError(f"The champion's feature table was not extended through {self._date}: {cause}")
        return evaluate_gate(challenger, GateCandidate(champion.bundle, champion_manifest), gate_slice, spec, store)

    def _find_challenger(self, state: RefreshState) -> str | None:
        bundle = f"{self._store.get_models_directory(self._spec.name)}/{state.bundle}"
        return bundle if state.bundle and files.exists(RunPaths(bundle).record_file) else None

    # Each `_check_*` method returns the result with which a step ends early, or None.

    def _check_quarantine(self) -> StepResult | None:
        validation = load_quarantined_days(self._store, self._spec).get(self._day)
        if not validation or self._date in self._spec.exclude.days:
            return None
        message = f"{self._date} is quarantined: {validation.fault}. Redeliver it, or run this refresh with --accept."
        return StepResult(StepReason.DAY_QUARANTINED, message)

    def _check_finished(self, state: RefreshState) -> StepResult | None:
        if not state.is_finished:
            return None
        message = f"{self._date} is already refreshed, so nothing changes. {state.reason}"
        return StepResult(StepReason.ALREADY_FINISHED, message)

    def _load_or_create_state(self, has_champion: bool) -> RefreshState:
        """Reuse the stored state only if the spec and the built days up to this one are unchanged."""
        table_version, build_record = load_build_record(self._spec, self._store)
        fingerprints = [record.fingerprint for day, record in sorted(build_record.days.items()) if day <= self._day]
        input_hash = compute_config_hash(fingerprints)
        state = RefreshState.load(self._store, self._spec.name, self._day, self._full)
        is_rerun = state is not None and (state.spec, state.inputs) == (self._spec_hash, input_hash)
        # Without a champion, a finished refresh starts again.
        if state and is_rerun and (has_champion or not state.is_finished):
            return state
        return RefreshState(
            day=self._day, full=self._full, spec=self._spec_hash, inputs=input_hash, table_version=table_version
        )

    def _load_state(self) -> RefreshState:
        state = RefreshState.load(self._store, self._spec.name, self._day, self._full)
        if not state or state.spec != self._spec_hash:
            raise UserError(f"The features of {self._date} are not ready for this spec. Run `--step features` first.")
        return state

    def _record_finished(self, state: RefreshState, reason: StepReason | GateReason, message: str) -> StepResult:
        summary = state.finish(reason in PROMOTION_REASONS, message)
        state.save(self._store, self._spec.name)
        return StepResult(reason, summary)

    def _record_blocked(self, state: RefreshState, reason: StepReason | GateReason, message: str) -> StepResult:
        """Store `message` for `clickmill status`, and leave the refresh unfinished."""
        state.error = f"Not promoted: {message}"
        state.save(self._store, self._spec.name)
        return StepResult(reason, state.error, is_blocked=True)
