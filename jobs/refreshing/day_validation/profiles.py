"""Summary statistics of each feature on one day, from a bounded sample of its feature files."""

import random
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pydantic import BaseModel

from ctr_models.common import files
from jobs.refreshing.day_validation.feature_sources import is_time_dependent
from schemas.features import (
    AggregateFeature,
    CalendarFeature,
    MaxFeature,
    MeanFeature,
    MinFeature,
    SmoothedCtrFeature,
    VectorFeature,
)
from schemas.manifest import USER_COLUMN
from schemas.spec import Spec

SKETCH_SIZE = 512
MAX_SAMPLE_ROWS = 300_000
_TOP_ID_COUNT = 256
_MIN_NONZERO_COUNT = 30
_QUANTILE_LEVELS = (np.arange(50) + 0.5) / 50


class FeatureProfile(BaseModel):
    """One feature's statistics on one day. Only the counts are set if its distribution is expected to drift."""

    row_count: int
    value_count: int  # Rows that are not null, NaN, infinite or an empty list.
    mode_fraction: float = 0  # The fraction of the values that equal the most frequent one.
    top_ids: dict[int, float] = {}  # The most frequent hashes, with their fractions of the values.
    id_sketch: list[int] = []  # The smallest distinct hashes, ascending, so every day samples the same ids.
    nonzero_count: int = 0
    quantiles: list[float] = []  # Zeros are omitted, so that they do not hide a sparse feature's scale.
    known_key_rate: float | None = None  # For a feedback feature, the fraction of rows whose key has history.

    @property
    def null_rate(self) -> float:
        return 1 - self.value_count / self.row_count


def compute_profiles(spec: Spec, paths: Sequence[str]) -> dict[str, FeatureProfile]:
    """Profile each feature in the Parquet files `paths`, one column at a time."""
    if not paths:
        return {}
    row_groups, is_complete = _sample_row_groups(paths)

    def read_column(name: str) -> pa.ChunkedArray:
        if isinstance(spec.features.get(name), VectorFeature):
            return _read_first_elements(row_groups, name)
        return pa.concat_tables(file.read_row_groups(indices, [name]) for file, indices in row_groups)[name]

    users = read_column(USER_COLUMN) if spec.impressions.user and not is_complete else None
    profiles = {}
    for name, feature in spec.features.items():
        # A mean, minimum or maximum is null without history, so its null rate is expected to drift.
        if isinstance(feature, CalendarFeature | MeanFeature | MinFeature | MaxFeature):
            continue
        output = feature.get_output_names(name)[0] if isinstance(feature, AggregateFeature) else name
        column = read_column(f"{output}_impressions" if isinstance(feature, SmoothedCtrFeature) else output)
        has_all_history = isinstance(feature, SmoothedCtrFeature) and not (feature.window or spec.history.expiry)
        if has_all_history and not is_time_dependent(spec, name):
            profiles[name] = profile_history(column)
        elif isinstance(feature, AggregateFeature) or is_time_dependent(spec, name):
            profiles[name] = _count_values(column)
        elif pa.types.is_floating(column.type):
            profiles[name] = profile_numbers(column)
        else:
            profiles[name] = profile_ids(column, users)
    return profiles


def profile_history(impression_counts: pa.ChunkedArray) -> FeatureProfile:
    """Profile a feedback feature from the historical impression count of each row's key."""
    profile = _count_values(impression_counts)
    profile.known_key_rate = pc.mean(pc.greater(impression_counts, 0)).as_py() or 0.0
    return profile


def profile_numbers(column: pa.ChunkedArray) -> FeatureProfile:
    profile, values = _count_values(column), column.to_numpy()
    values = values[np.isfinite(values)]
    nonzero = values[values != 0]
    profile.nonzero_count = len(nonzero)
    if len(values):
        profile.mode_fraction = float(np.unique_counts(values).counts.max() / len(values))
    if len(nonzero) >= _MIN_NONZERO_COUNT:
        profile.quantiles = np.quantile(nonzero, _QUANTILE_LEVELS, method="nearest").tolist()
    return profile


def profile_ids(column: pa.ChunkedArray, users: pa.ChunkedArray | None = None) -> FeatureProfile:
    """Profile hashes or lists of hashes. With `users`, the sketch contains only ids that occur for several users.

    Files are partitioned by user, so two days' samples may have no user in common, and hence no user-specific id.
    """
    profile = _count_values(column)
    if pa.types.is_list(column.type):
        users = None if users is None else users.take(pc.list_parent_indices(column))
        column = pc.list_flatten(column)
    ids, counts = np.unique_counts(column.drop_null().to_numpy())
    if not len(ids):
        return profile
    fractions = counts / counts.sum()
    top_indices = np.argsort(-counts, kind="stable")[:_TOP_ID_COUNT]
    profile.mode_fraction = float(fractions.max())
    profile.top_ids = dict(zip(ids[top_indices].tolist(), fractions[top_indices].round(6).tolist(), strict=True))
    if users is not None:
        user_counts = pa.table({"id": column, "user": users}).group_by("id").aggregate([("user", "count_distinct")])
        ids = user_counts.filter(pc.field("user_count_distinct") > 1)["id"].drop_null().to_numpy()
    profile.id_sketch = np.sort(ids)[:SKETCH_SIZE].tolist()
    return profile


def _read_first_elements(row_groups: Sequence[tuple[pq.ParquetFile, list[int]]], name: str) -> pa.ChunkedArray:
    """Return the first element of each vector, which shows a missing, constant or rescaled vector column."""
    columns = (file.read_row_group(index, [name])[name] for file, indices in row_groups for index in indices)
    return pa.chunked_array([chunk for column in columns for chunk in pc.list_element(column, 0).chunks], pa.float32())


def _count_values(column: pa.ChunkedArray) -> FeatureProfile:
    is_list = pa.types.is_list(column.type)
    is_present = pc.greater(pc.list_value_length(column), 0) if is_list else pc.is_finite(column)
    return FeatureProfile(row_count=len(column), value_count=pc.sum(is_present).as_py() or 0)


def _sample_row_groups(paths: Sequence[str]) -> tuple[list[tuple[pq.ParquetFile, list[int]]], bool]:
    """Return (file, row group indices) pairs with about `MAX_SAMPLE_ROWS` rows, and whether they cover all rows."""
    rng = random.Random(0)
    sample: list[tuple[pq.ParquetFile, list[int]]] = []
    row_count = 0
    for path in rng.sample(paths, len(paths)):
        file, indices = files.open_parquet(path), list[int]()
        for index in range(file.num_row_groups):
            if row_count >= MAX_SAMPLE_ROWS:
                return [*sample, (file, indices)], False
            indices.append(index)
            row_count += file.metadata.row_group(index).num_rows
        sample.append((file, indices))
    return sample, True
