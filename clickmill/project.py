"""`Project`: each command that takes a spec, as a method."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy, deepcopy
from typing import Any, Literal, Self

from clickmill.arguments import (
    Day,
    Location,
    Overrides,
    parse_choice,
    parse_day,
    parse_optional_day,
    parse_overrides,
    to_list,
    to_optional_path,
)
from ctr_models.common import files
from jobs.dataframes.conversion import DataFrame, check_frame
from jobs.engines.selection import EngineName, use_engine
from jobs.storage.data_sources import DataSourceBindings
from jobs.storage.store import Store
from schemas.errors import UserError, format_suggestion
from schemas.loading import load_spec, read_spec
from schemas.spec import Spec
lazy from jobs.analysis.comparison.ranking import Comparison
lazy from jobs.analysis.evaluation.evaluator import Evaluation
lazy from jobs.analysis.explanation.explainer import explain_impression
lazy from jobs.analysis.explanation.result import Explanation
lazy from jobs.analysis.tuning.result import TuningResult
lazy from jobs.dataframes.staging import stage_tables
lazy from jobs.engines.spark.session import get_context
lazy from jobs.ingestion.table_plans import build_table_plans
lazy from jobs.scoring.batch_scoring import ScoringResult, score_file
lazy from jobs.scoring.frame_scoring import score_frame
lazy from jobs.serving.exporter import ExportResult, export_model
lazy from jobs.workflows.arrival import ArrivalResult, check_arrival
lazy from jobs.workflows.champions import PromotionResult, RollbackResult, run_promotion, run_rollback
lazy from jobs.workflows.comparison import run_comparison
lazy from jobs.workflows.evaluation import run_evaluation, run_pipeline
lazy from jobs.workflows.features import FeatureBuildResult, run_feature_build
lazy from jobs.workflows.ingestion import IngestedTable, RetractionResult, run_ingestion, run_retraction
lazy from jobs.workflows.rebinding import RebindResult, run_rebind
lazy from jobs.workflows.refresh import RefreshResult, RefreshStepName, run_refresh
lazy from jobs.workflows.screening import ScreeningResult, run_screening
lazy from jobs.workflows.status import Status, load_status
lazy from jobs.workflows.training import TrainingResult, prepare_training, run_training
lazy from jobs.workflows.tuning import run_tuning


class Project:
    """A spec, its input and its store. Keyword arguments of the methods are the commands' options.

    Invalid input raises `UserError`, and a transient failure `RetryableError`.

    Args:
        spec: A YAML file, a built-in spec's name, or the spec's keys. A file is read once.
        store: The directory or URL for tables and models.
        data: The directory or URL of the raw files. Default: the one that the store has recorded for this spec.
        tables: DataFrames by table name, which are read instead of those tables' files. Each method that ingests
            reads them again, as new content at the same path.
        spark: A SparkSession whose executors build the features. It is neither reconfigured nor stopped.
        engine: `auto` is `spark` if `spark` is given, and otherwise as on the command line.
        overrides: Values by dotted spec key, or `KEY=YAML` strings as for `--set`.

    Example:
        >>> project = Project("shop.yaml", data="logs", store="store")
        >>> project.run().metrics.test.auc
        >>> scores = project.score(pages)
    """

    def __init__(
        self,
        spec: Location | Mapping[str, Any] | Spec,
        *,
        store: Location,
        data: Location | None = None,
        tables: Mapping[str, DataFrame] | None = None,
        spark: Any = None,
        engine: Literal["auto", "embedded", "spark"] = "auto",
        overrides: Overrides = (),
    ) -> None:
        self.store = files.normalize_location(store)
        self.data = None if data is None else files.normalize_location(data)
        self.tables = dict(tables or {})
        self._spark, self._engine = spark, parse_choice(EngineName, engine, "engine")
        if spark is not None:
            get_context(spark)
            self._engine = EngineName.SPARK if self._engine == EngineName.AUTO else self._engine
        self._raw_spec = _read_raw_spec(spec)
        self._overrides = parse_overrides(overrides)
        self._spec = self._load_spec()
        self._check_tables()
        self._ingested_frames: dict[str, DataFrame] = {}

    def __repr__(self) -> str:
        return f"<Project {self.spec.name!r}: store={self.store!r}, data={self.data!r}, tables={list(self.tables)}>"

    @property
    def spec(self) -> Spec:
        """The validated spec, with the overrides applied."""
        return self._spec

    def with_overrides(self, overrides: Overrides) -> Self:
        """Return a project on the same input and store, with further overrides of the spec."""
        project = copy(self)
        project.tables, project._ingested_frames = dict(self.tables), {}
        project._overrides = [*self._overrides, *parse_overrides(overrides)]
        project._spec = project._load_spec()
        return project

    def run(self, *, model: str | None = None, workers: int = 1) -> Evaluation:
        """Ingest, build the features, train and evaluate."""
        spec = self._load_spec(model)
        with self._open_input() as (data, store):
            return run_pipeline(spec, data, store, workers)

    def ingest(self) -> dict[str, IngestedTable]:
        """Read the new and changed input into typed Delta tables, and return these by name."""
        with self._open_input() as (data, store):
            return run_ingestion(self.spec, data, store)

    def retract(
        self, table: str, *, file: Location | None = None, day: Day | None = None, undo: bool = False
    ) -> RetractionResult:
        """Remove the rows of `file` or `day` from `table`, and exclude that content from later ingestion."""
        with self._open_store() as store:
            return run_retraction(self.spec, store, table, to_optional_path(file), parse_optional_day(day, "day"), undo)

    def build_features(self, *, through: Day | None = None, rebuild_from: Day | None = None) -> FeatureBuildResult:
        """Ingest, and build the missing days of the feature table."""
        days = parse_optional_day(through, "through"), parse_optional_day(rebuild_from, "rebuild_from")
        with self._open_input() as (data, store):
            return run_feature_build(self.spec, data, store, *days)

    def explain(
        self, key: Mapping[str, object], *, bundle: Location | None = None, version: int | None = None
    ) -> Explanation:
        """Return the features, the score and each feature's contribution for the impression with the values `key`."""
        with self._open_store() as store:
            return explain_impression(self.spec, store, key, bundle, version)

    def screen(self, *, rows: int = 200_000) -> ScreeningResult:
        """Compute feature statistics on at most `rows` rows. Given `data` or `tables`, build the features first."""
        with self._open_input() as (data, store):
            return run_screening(self.spec, store, data if self._has_input else None, rows)

    def train(
        self,
        *,
        model: str | None = None,
        workers: int = 1,
        hosts: str | None = None,
        on_spark: bool = False,
        warm_start: Location | None = None,
    ) -> TrainingResult:
        """Train a model on the stored features, or reuse a finished run."""
        with self._open_store() as store:
            return run_training(self._load_spec(model), store, workers, hosts, on_spark, to_optional_path(warm_start))

    def prepare_training(self, *, model: str | None = None, warm_start: Location | None = None) -> str:
        """Prepare a run for your own horovodrun or torchrun, and return its directory."""
        with self._open_store() as store:
            return prepare_training(self._load_spec(model), store, to_optional_path(warm_start))

    def evaluate(
        self, *, bundle: Location | None = None, by: str | Sequence[str] = (), threshold: float = 0.5
    ) -> Evaluation:
        """Evaluate `bundle`, by default the last trained model, on its test rows, also by each column in `by`."""
        with self._open_store() as store:
            return run_evaluation(self.spec, store, to_optional_path(bundle), to_list(by), threshold)

    def compare(
        self,
        models: str | Sequence[str] = (),
        *,
        preset: Location | None = None,
        vary: Mapping[str, Sequence[Any]] | None = None,
        seeds: int = 3,
        baseline: str | None = None,
        workers: int = 1,
    ) -> Comparison:
        """Rank `models` or a preset's entries, each with every combination of the values in `vary`, by dotted key.

        Given `data` or `tables`, the features are built first. A failed entry is listed in the result's `failures`,
        and raises only if all entries fail.
        """
        with self._open_input() as (data, store):
            comparison = run_comparison(
                self._raw_spec,
                store,
                data if self._has_input else None,
                models=to_list(models),
                preset_name=to_optional_path(preset),
                overrides=self._overrides,
                vary=parse_overrides(vary or {}),
                seed_count=seeds,
                baseline=baseline,
                worker_count=workers,
            )
        if not comparison.ranking:
            raise comparison.make_error()
        return comparison

    def tune(self, trials: int = 20, *, model: str | None = None, search: Overrides = ()) -> TuningResult:
        """Search for better settings on the validation rows, until the study has `trials` trials.

        `search` replaces the default space: by dotted key, a list of choices or a dict with `low`, `high` and `log`.
        Given `data` or `tables`, the features are built first.
        """
        spec = self._load_spec(model)
        with self._open_input() as (data, store):
            return run_tuning(spec, store, data if self._has_input else None, trials, parse_overrides(search))

    def score[Frame](
        self, frame: Frame, *, bundle: Location | None = None, version: int | None = None, allow_stale: bool = False
    ) -> Frame:
        """Score whole pages with `bundle`, registry `version`, the champion, or else the last trained model.

        Args:
            frame: A pandas, Polars, Arrow or Spark DataFrame with the main table's columns. It needs no label.

        Returns:
            A DataFrame of the same kind, with the key columns, `score`, and `score_NAME` for each other target. Except
            on Spark, it is in the order of `frame` and has its pandas index, and a row that `impressions.predict` omits
            has null scores.
        """
        with self._open_input(self._find_tables_for_scoring()) as (data, store):
            return score_frame(self.spec, data, store, frame, allow_stale, to_optional_path(bundle), version)

    def score_file(
        self,
        input_path: Location,
        output_path: Location,
        *,
        submission: bool = False,
        bundle: Location | None = None,
        version: int | None = None,
        allow_stale: bool = False,
    ) -> ScoringResult:
        """Like `score`, but read the rows from `input_path`, and write a Parquet or `.csv` file."""
        paths, bundle = (os.fspath(input_path), os.fspath(output_path)), to_optional_path(bundle)
        with self._open_input(self._find_tables_for_scoring()) as (data, store):
            return score_file(self.spec, data, store, *paths, submission, allow_stale, bundle=bundle, version=version)

    def export(
        self, output_directory: Location, *, bundle: Location | None = None, version: int | None = None
    ) -> ExportResult:
        """Export the model that `score` would use, for `Ranker`. Given `data` or `tables`, ingest first."""
        with self._open_input(self._find_tables_for_scoring()) as (data, store):
            return export_model(self.spec, store, output_directory, bundle, version, data if self._has_input else None)

    def check_arrival(self, day: Day, *, marker: str | None = None) -> ArrivalResult:
        """Test whether the files of `day` have arrived. Tables that are given as DataFrames count as arrived."""
        return check_arrival(self.spec, self._get_data_directory(), parse_day(day, "day"), marker, self.tables)

    def refresh(
        self,
        day: Day,
        *,
        full: bool = False,
        accept: bool = False,
        step: Literal["features", "train", "gate"] | None = None,
        model: str | None = None,
        workers: int = 1,
        hosts: str | None = None,
        on_spark: bool = False,
    ) -> RefreshResult:
        """Check `day`, extend the features, train a challenger, and promote it unless it is worse.

        Raises:
            UserError: Also if the day is quarantined, the champion cannot be compared, or there is still none.
        """
        spec, date = self._load_spec(model), parse_day(day, "day")
        only_step = None if step is None else parse_choice(RefreshStepName, step, "step")
        reads_input = only_step in (None, RefreshStepName.FEATURES)
        with self._open_input(self.tables if reads_input else ()) as (data, store):
            result = run_refresh(
                spec,
                data,
                store,
                date,
                full=full,
                accept=accept,
                only_step=only_step,
                worker_count=workers,
                hosts=hosts,
                on_spark=on_spark,
            )
        if result.has_failed:
            raise UserError(result.reason)
        return result

    def get_status(self) -> Status:
        """Return the champion, the versions, the feature table, the quarantined days and the latest refreshes."""
        return load_status(self.spec, Store(self.store))

    def rollback(self, *, to: int | None = None, hold: bool = False, release: bool = False) -> RollbackResult:
        """Make version `to`, by default the previous champion, the champion. `hold` pins it until `release`."""
        return run_rollback(self.spec, Store(self.store), to, hold, release)

    def promote(self, bundle: Location, *, force: bool = False) -> PromotionResult:
        """Make `bundle` the champion. Raises UserError if the gate rejects it, which `force` skips."""
        with self._open_store() as store:
            result = run_promotion(self.spec, store, os.fspath(bundle), force)
        result.raise_if_rejected()
        return result

    def rebind(self, *, data: Location | None = None, registry: bool = False) -> RebindResult:
        """Bind the store and this project to the moved `data`, or the store to the environment's registry."""
        result = run_rebind(self.spec, Store(self.store), to_optional_path(data), registry)
        self.data = result.data or self.data
        return result

    @property
    def _has_input(self) -> bool:
        return bool(self.data or self.tables)

    def _load_spec(self, model: str | None = None) -> Spec:
        return load_spec(self._raw_spec, self._overrides, model)

    def _check_tables(self) -> None:
        for name, frame in self.tables.items():
            if name not in self.spec.tables:
                suggestion = format_suggestion(str(name), self.spec.tables)
                raise UserError(f"tables: the spec has no table '{name}'. {suggestion}")
            check_frame(frame, f"tables['{name}']")

    def _find_tables_for_scoring(self) -> list[str]:
        """Omit the dated tables whose frames are ingested. A model with another definition of one inherits its rows."""
        dated_names = {name for name, table_plan in build_table_plans(self.spec).items() if table_plan.is_dated}
        return [
            name
            for name, frame in self.tables.items()
            if name not in dated_names or self._ingested_frames.get(name) is not frame
        ]

    def _get_data_directory(self) -> str:
        store = Store(self.store)
        return self.data or DataSourceBindings(store, self.spec.name).get_data_directory()

    @contextmanager
    def _open_store(self) -> Iterator[Store]:
        """Yield the store, with this project's engine selected."""
        if self._spark is not None:
            get_context(self._spark)
        with use_engine(self._engine, may_stop_spark=False):
            yield Store(self.store)

    @contextmanager
    def _open_input(self, table_names: Collection[str] | None = None) -> Iterator[tuple[str, Store]]:
        """Yield the data directory, and a store from which ingestion reads `table_names`, by default all `tables`."""
        self._check_tables()
        frames = {name: frame for name, frame in self.tables.items() if table_names is None or name in table_names}
        with self._open_store() as store, stage_tables(store, dict.fromkeys(self.tables) | frames) as staged_store:
            yield self._get_data_directory(), staged_store
        self._ingested_frames |= frames


def _read_raw_spec(source: Location | Mapping[str, Any] | Spec) -> dict[str, Any]:
    """Return a copy of the spec's keys, in which a table's `path` defaults to its name."""
    source = source.to_dict() if isinstance(source, Spec) else source
    raw_spec = deepcopy(dict(source)) if isinstance(source, Mapping) else read_spec(os.fspath(source))
    if isinstance(tables := raw_spec.get("tables"), dict):
        raw_spec["tables"] = {
            name: {"path": name} | table if isinstance(table, dict) else table for name, table in tables.items()
        }
    return raw_spec
