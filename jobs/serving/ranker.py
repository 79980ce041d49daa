"""Scores raw requests from an export, without Spark, a store or a network."""

import os
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from functools import lru_cache, partial
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from ctr_models.bundle import Scorer, load_bundle
from ctr_models.common import files
from ctr_models.data.targets import SCORE_COLUMN
from jobs.serving.export_record import ExportRecord, InputColumn, load_export_record, make_damage_error
from jobs.serving.request_features import FeatureRows, RequestFeatures
from jobs.serving.request_parsing import parse_column, resolve_names, to_columns
from jobs.serving.request_plan import RequestPlan
from schemas.errors import UserError
from schemas.lineage import ColumnRef
from schemas.spec import Spec

# Another processor or torch build changes a score by rounding only.
_SAMPLE_TOLERANCE = 1e-4
_CACHED_PLAN_COUNT = 64


class _Request(NamedTuple):
    shared_columns: dict[str, Any]
    row_columns: dict[str, Any]
    row_count: int
    is_single_page: bool


class Ranker:
    """A loaded export. Threads and forked processes may share it, and it outlives a replacement of its directory."""

    def __init__(self, directory: str, record: ExportRecord, allow_stale: bool) -> None:
        self._directory, self._record, self._allow_stale = directory, record, allow_stale
        self._features = RequestFeatures(record, f"{directory}/{record.generation}")
        self._scorer = load_bundle(f"{directory}/{record.bundle}", single_threaded=True)
        # A bound method would be a reference cycle, which keeps a replaced Ranker's model until a full collection.
        self._get_plan = lru_cache(_CACHED_PLAN_COUNT)(partial(_make_plan, self._features, record.input_columns))
        self._check_samples()

    @classmethod
    def load(cls, directory: str | os.PathLike[str], allow_stale: bool = False) -> Self:
        """Open the export in the local `directory`, and check it by scoring its sample requests.

        Args:
            allow_stale: Score the requests that need newer history than the export has, instead of refusing them.

        Raises:
            UserError: The export is missing or damaged.
        """
        location = files.normalize_location(directory)
        if "://" in location:
            raise UserError(f"The Ranker maps local files, and {location} is a URL. Download the export first.")
        while True:
            record = load_export_record(location)
            try:
                return cls(location, record, allow_stale)
            except (OSError, UserError, pa.ArrowInvalid) as error:
                # A concurrent export may have deleted this generation.
                if load_export_record(location).generation == record.generation:
                    raise error if isinstance(error, UserError) else make_damage_error(location, error) from None

    @property
    def input_columns(self) -> list[InputColumn]:
        """The columns that a request may have."""
        return list(self._record.input_columns)

    @property
    def valid_until(self) -> datetime | None:
        """The time from which requests need newer history. None if they never do."""
        return get_expiry_time(self._features.graph.spec, self._record)

    @property
    def target_names(self) -> list[str]:
        """The targets that `score_targets` predicts beside the click."""
        return self._scorer.target_names

    def is_current(self) -> bool:
        """Return whether the directory still has this export, and not a newer one."""
        return load_export_record(self._directory).generation == self._record.generation

    def score(self, page: Mapping[str, Any], candidates: Any, allow_stale: bool | None = None) -> np.ndarray:
        """Return each candidate's click probability, or NaN if it does not satisfy `impressions.predict`.

        Args:
            page: The value of each raw column that the candidates share.
            candidates: The other raw columns: a dict of lists or arrays, or a pandas, Polars or Arrow frame.
            allow_stale: Overrides the argument of `load`.

        Raises:
            StaleExportError: The request needs newer history than the export has.
            UserError: A column is missing or has an invalid value.
        """
        return self._score(_make_page_request(page, candidates), allow_stale)

    def score_targets(
        self, page: Mapping[str, Any], candidates: Any, allow_stale: bool | None = None
    ) -> dict[str, np.ndarray]:
        """Like `score`, but return its result under "score", and each other target's predictions under its name."""
        request = _make_page_request(page, candidates)
        scores = {name: np.full(request.row_count, np.nan) for name in (SCORE_COLUMN, *self._scorer.target_names)}
        if request.row_count:
            features = self._compute_features(request, allow_stale)
            for name, values in self._scorer.bind_target_items(features.items, validate=False)(features.rows).items():
                scores[name][features.indices] = values
        return scores

    def score_pages(self, rows: Any, allow_stale: bool | None = None) -> np.ndarray:
        """Like `score`, for the raw `rows` of any number of whole pages, which have all columns."""
        return self._score(_Request({}, *to_columns(rows, "rows"), is_single_page=False), allow_stale)

    def _score(self, request: _Request, allow_stale: bool | None) -> np.ndarray:
        if not request.row_count:
            return np.empty(0)
        return score_rows(self._scorer, self._compute_features(request, allow_stale), request.row_count)

    def _compute_features(self, request: _Request, allow_stale: bool | None) -> FeatureRows:
        shared_columns, row_columns, row_count, is_single_page = request
        names, plan = self._get_plan(tuple(shared_columns), tuple(row_columns), is_single_page)
        values, graph = shared_columns | row_columns, self._features.graph
        inputs = {column: parse_column(graph, column, names[column], values[names[column]]) for column in plan.inputs}
        allow_stale = self._allow_stale if allow_stale is None else allow_stale
        return self._features.compute_rows(plan, inputs, row_count, allow_stale)

    def _check_samples(self) -> None:
        """This also loads the compiled kernels, so that the first request is as fast as the others."""
        expected = np.array(self._record.sample_scores, float)
        actual = score_rows(self._scorer, self._features.compute_sample_rows(), len(expected))
        if not np.allclose(actual, expected, rtol=0, atol=_SAMPLE_TOLERANCE, equal_nan=True):
            difference = np.nanmax(np.abs(actual - expected))
            raise make_damage_error(self._directory, f"the scores of its sample requests differ by {difference:.2g}")


def _make_page_request(page: Mapping[str, Any], candidates: Any) -> _Request:
    if not hasattr(page, "items"):
        raise UserError(f"page has type {type(page).__name__}. Pass a dict with one value for each column.")
    shared_columns = {name: [value] for name, value in page.items()}
    return _Request(shared_columns, *to_columns(candidates, "candidates"), is_single_page=True)


def _make_plan(
    features: RequestFeatures,
    input_columns: list[InputColumn],
    shared_names: tuple[str, ...],
    row_names: tuple[str, ...],
    is_single_page: bool,
) -> tuple[dict[ColumnRef, str], RequestPlan]:
    optional_names = [column.name for column in input_columns if not column.is_required]
    names = resolve_names(features.graph, shared_names, row_names, optional_names)
    return names, features.make_plan(names, is_single_page)


def score_rows(scorer: Scorer, features: FeatureRows, row_count: int) -> np.ndarray:
    scores = np.full(row_count, np.nan)
    scores[features.indices] = scorer.with_items(features.items, validate=False)(features.rows)
    return scores


def get_expiry_time(spec: Spec, record: ExportRecord) -> datetime | None:
    """Return the time at which the first cutoff after the export's history is published."""
    if record.history.end is None:
        return None
    schedules = spec.find_schedules(record.graph.columns)
    expiry = min(schedule.get_publication_time(record.history.end) + schedule.lag for schedule in schedules)
    return datetime.fromtimestamp(0, UTC) + timedelta(microseconds=expiry)
