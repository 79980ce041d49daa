"""The columns by which `evaluate --by` and the gate slice the metrics."""

import numpy as np
import pyarrow as pa

from ctr_models.common.columns import to_float64
from ctr_models.data.row_filter import RowFilter, scan_rows
from ctr_models.metrics.accumulator import SCORE_COLUMN, SliceMetrics
from jobs.analysis.binning import QuantileBins
from jobs.analysis.hash_lookup import ReverseHashLookup
from jobs.analysis.sampling import sample_rows
from schemas.errors import UserError, format_suggestion
from schemas.manifest import Manifest

_DECILES = (np.arange(1, 10) / 10).tolist()
_MAX_BINNING_ROWS = 1_000_000


def get_slice_column(name: str) -> str:
    """Return a name for the feature table's column `name` that does not collide with the predicted `score`."""
    return "_score" if name == SCORE_COLUMN else name


class ColumnSlicer:
    """Slices a floating-point column by the deciles of the rows in `row_filter`, and any other column by value.

    Raises UserError if `name` is not a scalar key column, `impressions.keep` column or feature column. The
    message names `option`.
    """

    def __init__(
        self, name: str, manifest: Manifest, schema: pa.Schema, row_filter: RowFilter, option: str = "--by"
    ) -> None:
        features_by_column = {column.name: column.feature for column in manifest.columns}
        valid_names = [*manifest.keys, *manifest.keep, *features_by_column]
        if name not in valid_names:
            suggestion = format_suggestion(name, valid_names)
            raise UserError(f"{option} {name}: not a key, a column of impressions.keep or a feature. {suggestion}")
        data_type = schema.field(name).type
        if pa.types.is_nested(data_type):
            raise UserError(f"{option} {name}: the column has several values per row. Choose a category or a number.")
        self.name, self.column = name, get_slice_column(name)
        self._feature = features_by_column.get(name)
        self._bins: QuantileBins | None = None
        if pa.types.is_floating(data_type):
            sample, _ = sample_rows(scan_rows(manifest, row_filter, [name]), _MAX_BINNING_ROWS)
            self._bins = QuantileBins(to_float64(sample[name]) if len(sample) else np.empty(0), _DECILES)

    def bin_column(self, rows: pa.Table) -> pa.Table:
        """Replace a floating-point slice column with its bin indices. Other columns are unchanged."""
        if self._bins is None:
            return rows
        indices = self._bins.assign_bins(to_float64(rows[self.column]))
        binned = pa.array(indices, mask=indices == len(self._bins.names))
        return rows.set_column(rows.schema.get_field_index(self.column), self.column, binned)

    def decode_values[T: SliceMetrics](self, slices: list[T], hash_lookup: ReverseHashLookup) -> list[T]:
        """Replace bin indices with ranges, and hashes with raw values. Hashed slices are sorted by descending size."""
        if self._bins:
            return replace_values(slices, dict(enumerate(self._bins.names)))
        if self._feature:
            hashes = [metrics.value for metrics in slices if metrics.value is not None]
            decoded = replace_values(slices, hash_lookup.find_values(self._feature, hashes))
            return sorted(decoded, key=lambda metrics: -metrics.rows)
        return slices


def replace_values[T: SliceMetrics](slices: list[T], replacements: dict[int, str]) -> list[T]:
    return [metrics.model_copy(update={"value": replacements.get(metrics.value)}) for metrics in slices]


def format_slice_value(value: object) -> str:
    return "(missing)" if value is None else str(value)
