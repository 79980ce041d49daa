"""The `refresh` and `submission` sections of a spec."""

from datetime import date
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from schemas.base import StrictConfig

SegmentValue = bool | int | float | str
# A column's name, or the values of one or more columns.
_SegmentEntry = str | dict[str, SegmentValue | list[SegmentValue]]


def _normalize_segments(segments: Any) -> Any:
    """Wrap a single entry in a list, and replace the dates that YAML parses with their text."""

    def normalize_values(name: str, values: Any) -> list[Any]:
        values = values if isinstance(values, list) else [values]
        if not values or not all(isinstance(value, SegmentValue | date) for value in values):
            raise ValueError(
                f"'{name}' needs at least one value, and each must be text, a number, a boolean or a date."
            )
        return [value.isoformat() if isinstance(value, date) else value for value in values]

    return [
        {name: normalize_values(name, values) for name, values in entry.items()} if isinstance(entry, dict) else entry
        for entry in (segments if isinstance(segments, list | tuple) else [segments])
    ]


class RefreshConfig(StrictConfig):
    least_volume: float = Field(default=0.6, ge=0, le=1)
    """A day is quarantined if its row count is below this fraction of the forecast."""
    most_volume: float = Field(default=3.0, ge=1)
    """A day is quarantined if its row count is above this multiple of the forecast."""
    ctr_factor: float = Field(default=1.5, ge=1)
    """A day is quarantined if its CTR is above or below the baseline by more than this factor."""
    auc_loss: float = Field(default=0.5, gt=0)
    """A day is quarantined if the champion loses more than this fraction of its baseline AUC above 0.5 on it."""
    valid_share: float = Field(default=0.2, gt=0, le=0.4)
    """The size of the split for early stopping and calibration, as a fraction of one day's labelled rows."""
    gate_share: float = Field(default=0.2, gt=0, le=0.4)
    """The size of the latest split, on which the gate is evaluated, as a fraction of one day's labelled rows."""
    calibration_factor: float = Field(default=1.2, ge=1)
    """A model is not promoted if its predicted and observed clicks differ by more than this factor."""
    segments: Annotated[
        list[str | dict[str, list[SegmentValue]]],
        BeforeValidator(_normalize_segments, json_schema_input_type=_SegmentEntry | list[_SegmentEntry]),
    ] = []
    """Columns, or `{COLUMN: [VALUE, ...]}`. A model is not promoted if it is significantly worse in one segment."""
    window_days: PositiveInt = 28
    """The number of most recent days that a model is trained on when it is not warm-started."""
    keep_versions: int = Field(default=7, ge=2)
    """The number of promoted models to retain. The champion and its predecessor are always retained."""
    keep_days: NonNegativeInt = 30
    """The number of days that a table's files are retained after a later version replaces them."""
    export: bool = True
    """Whether promoted models are exported, so that MLflow can load them. An export costs about one day's features."""

    @property
    def segment_values(self) -> dict[str, list[SegmentValue]]:
        """The listed values of each column in `segments`. An empty list stands for all values."""
        values_by_column: dict[str, list[SegmentValue]] = {}
        for entry in self.segments:
            for name, values in entry.items() if isinstance(entry, dict) else ():
                values_by_column.setdefault(name, []).extend(values)
        return values_by_column | {entry: [] for entry in self.segments if isinstance(entry, str)}


class SubmissionConfig(StrictConfig):
    """The two columns that `score --submission` writes."""

    id: str
    """The input column that identifies a row."""
    score: str
    """The name of the output score column."""
