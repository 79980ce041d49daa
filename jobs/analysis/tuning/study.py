"""Runs a study's trials, and stores each as it ends."""

import time
from collections.abc import Sequence

from optuna import TrialPruned

from ctr_models.bundle import read_bundle_info
from ctr_models.common import files
from ctr_models.common.progress import logger
from ctr_models.common.records import load_record_or_default, save_record
from ctr_models.data.epoch_plan import RowGroupIndex
from ctr_models.data.splits import make_splits
from ctr_models.distributed.launch import run_training
from ctr_models.metrics.intervals import estimate_paired_difference
from ctr_models.training.job import TrainingJob
from ctr_models.training.validation import DIVERGED_MESSAGE
from jobs.analysis.tuning.records import StudyRecord, TrialRecord
from jobs.analysis.tuning.result import TuningResult, describe_trial, summarize_study
from jobs.analysis.tuning.search import suggest_parameters
from jobs.analysis.tuning.settings import (
    Settings,
    apply_parameters,
    apply_settings,
    expand_members,
    get_settings,
    validate_space,
)
from jobs.analysis.tuning.space import SearchGroup
from jobs.analysis.tuning.trials import list_member_jobs, read_curve, train_with_pruning
from jobs.analysis.validation_rows import write_validation_predictions
from jobs.storage.lock import acquire_lock
from jobs.storage.parquet import read_batches
from jobs.storage.store import Store
from jobs.training.runs import copy_bundle, make_training_job
from schemas.base import compute_config_hash
from schemas.errors import RetryableError, UserError, is_disk_full
from schemas.manifest import Manifest
from schemas.spec import Spec


class Study:
    """The search of `groups` for a spec on one version of its table. These three determine its directory.

    Each trial takes the best settings so far, and resamples the next group. In a blend it thus trains one member.
    """

    def __init__(self, spec: Spec, store: Store, manifest: Manifest, groups: Sequence[SearchGroup]) -> None:
        splits = make_splits(manifest, spec.split, spec.train.seed, allow_empty=True)
        valid_index = RowGroupIndex.build(manifest, splits.valid)
        if not 0 < valid_index.click_count < valid_index.row_count:
            raise UserError(
                f"The validation split has {valid_index.row_count:,} rows and {valid_index.click_count:,} clicks, and "
                "`tune` needs both labels in it. Assign more rows to validation in `split`."
            )
        self._job, self._groups = make_training_job(spec, store, manifest, splits), groups
        self._expanded_settings = expand_members(self._job, groups)
        validate_space(spec, self._expanded_settings, groups)
        study_hash = compute_config_hash([self._job.config_hash, [group.space for group in groups]])
        self.directory = f"{store.get_reports_directory(spec.name)}/tune-{study_hash}"
        self._record_path, self._bundles_directory = f"{self.directory}/study.json", f"{self.directory}/bundles"
        self._record = StudyRecord()

    def run_trials(self, trial_count: int) -> TuningResult:
        """Add trials until there are `trial_count`. An interrupted trial starts again."""
        with acquire_lock(f"{self.directory}.lock"):
            self._record = load_record_or_default(StudyRecord, self._record_path)
            if self._record.trials:
                logger.info("The study has %d finished trials: %s", len(self._record.trials), self.directory)
            files.remove_path(self._bundles_directory)
            try:
                while len(self._record.trials) < trial_count:
                    self._add_trial()
            finally:
                files.remove_path(self._bundles_directory)
            return self._summarize()

    def _add_trial(self) -> None:
        previous_best, trial = self._record.best_trial, self._propose_trial()
        logger.info("Trial %d: %s", trial.number, describe_trial(trial))
        for other in self._record.trials:
            if other.settings == trial.settings and trial.member in other.curves:
                outcome = other.model_dump(include={"state", "curves", "logloss", "auc", "error"})
                self._save_trial(trial.model_copy(update=outcome), previous_best)
                return
        start_time = time.monotonic()
        try:
            self._train_trial(trial, previous_best)
        except TrialPruned:
            trial.state = "pruned"
        except Exception as error:
            is_environment_error = isinstance(error, RetryableError | OSError) or is_disk_full(error)
            # Whatever else stops the current settings would stop every trial.
            if is_environment_error or (trial.number == 0 and str(error) != DIVERGED_MESSAGE):
                raise
            trial.state = "failed"
            trial.error = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        trial.seconds = time.monotonic() - start_time
        self._save_trial(trial, previous_best)

    def _propose_trial(self) -> TrialRecord:
        number, best = len(self._record.trials), self._record.best_trial
        if number == 0:
            return TrialRecord(number=0, settings=get_settings(self._job.spec))
        group = self._groups[(number - 1) % len(self._groups)]
        parameters = suggest_parameters(group, self._record.trials, self._job.spec.train.seed)
        settings = apply_parameters(best.settings if best and best.number else self._expanded_settings, parameters)
        return TrialRecord(number=number, parameters=parameters, settings=settings, member=group.member)

    def _train_trial(self, trial: TrialRecord, best: TrialRecord | None) -> None:
        """Train the model and fill in the trial's results. Write its predictions if it is better than `best`."""
        jobs = list_member_jobs(self._make_job(trial.number, trial.settings))
        if trial.member is not None:
            complete_trials = self._record.complete_trials
            curves = [other.curves[trial.member] for other in complete_trials if trial.member in other.curves]
            train_with_pruning(jobs[trial.member], curves, trial.curves.setdefault(trial.member, []))
        if trial.member and best:
            best_jobs = list_member_jobs(self._make_job(best.number, best.settings))
            run_training(best_jobs[0])  # It is finished, unless the study was resumed.
            for number in set(range(1, len(jobs))) - {trial.member}:
                copy_bundle(best_jobs[number].output, jobs[number].output)
        run_training(jobs[0])
        members = [group.member for group in self._groups] if trial.member is None else [trial.member]
        trial.curves = {member: read_curve(jobs[member]) for member in members}
        validation = read_bundle_info(jobs[0].output).best_validation
        assert validation
        assert validation.valid_logloss is not None
        if best is None or validation.valid_logloss < (best.logloss or 0):
            write_validation_predictions(jobs[0].output, self._job.manifest, self._get_predictions_path(trial.number))
        trial.logloss, trial.auc = validation.valid_logloss, validation.valid_auc

    def _save_trial(self, trial: TrialRecord, previous_best: TrialRecord | None) -> None:
        """Commit `trial`. Then keep only the best bundle, and the predictions of the best trial and of trial 0."""
        self._record.trials.append(trial)
        save_record(self._record_path, self._record)
        outcome = trial.error if trial.logloss is None else f"validation logloss {trial.logloss:.5f}"
        logger.info("Trial %d: %s", trial.number, ", ".join(filter(None, [trial.state, outcome])))
        if discarded := previous_best if self._record.best_trial is trial else trial:
            files.remove_path(f"{self._bundles_directory}/{discarded.number}")
            if discarded.number:
                files.remove_path(self._get_predictions_path(discarded.number))

    def _summarize(self) -> TuningResult:
        best, current, difference = self._record.best_trial, self._record.trials[0], None
        if best is None:
            raise UserError(
                f"All {len(self._record.trials)} trials failed. The last: {self._record.trials[-1].error} "
                "Change the spec or --search, or raise --trials."
            )
        if best is not current and current.state == "complete":
            predictions = [read_batches(self._get_predictions_path(trial.number)) for trial in (best, current)]
            difference = estimate_paired_difference(predictions[0], predictions[1], self._job.manifest.keys).logloss
        return summarize_study(self._record, self.directory, difference)

    def _make_job(self, number: int, settings: Settings) -> TrainingJob:
        spec = apply_settings(self._job.spec, settings)
        return self._job.model_copy(update={"spec": spec, "output": f"{self._bundles_directory}/{number}"})

    def _get_predictions_path(self, number: int) -> str:
        return f"{self.directory}/predictions-{number}.parquet"
