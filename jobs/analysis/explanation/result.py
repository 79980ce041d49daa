"""The result of `clickmill explain`, and its JSON and text forms."""

import math
from dataclasses import asdict, dataclass
from datetime import datetime
from typing import Any

_MAX_VECTOR_ELEMENTS = 6
_MAX_VALUE_WIDTH = 60


@dataclass(frozen=True)
class Contribution:
    name: str  # A feature, or `NAME (context)`.
    value: Any  # The raw value, a context's item ids, or the value of each column of a feature that has several.
    logit: float  # The Shapley value.
    standard_error: float


@dataclass(frozen=True)
class Prediction:
    """A model's score for the impression as it was logged. `base_logit` and the contributions sum to `logit`."""

    model: str
    bundle: str
    version: int | None  # The registry version, as in `SelectedModel`.
    is_champion: bool
    score: float
    logit: float
    base_logit: float  # The mean logit of a sample of training rows.
    contributions: list[Contribution]  # By descending magnitude.


@dataclass(frozen=True)
class Explanation:
    key: dict[str, Any]
    time: datetime | int  # The row index in a log without timestamps.
    label: int | None
    contexts: dict[str, list[int | str | None]]  # The item ids of each context.
    feedback: dict[str, dict[str, float | None]]  # The `impressions`, `clicks` and `rate` of each `feedback` feature.
    features: dict[str, Any]  # The other columns as they are stored, with ids and words as hashes.
    raw_features: dict[str, Any]  # The same columns, with raw values instead of hashes.
    prediction: Prediction | None = None
    no_prediction_reason: str | None = None

    @property
    def score(self) -> float | None:
        return self.prediction.score if self.prediction else None

    def to_dict(self) -> dict[str, Any]:
        """Return the `--json` output."""
        return _replace_non_finite(asdict(self) | {"score": self.score})

    def to_text(self) -> str:
        header: dict[str, Any] = {"key": self.key, "time": self.time, "label": self.label}
        if prediction := self.prediction:
            name = f"version {prediction.version}" if prediction.version else prediction.bundle
            header["score"] = prediction.score
            header["model"] = f"{prediction.model}, {name}" + (" (the champion)" if prediction.is_champion else "")
        else:
            header["score"] = f"none. {self.no_prediction_reason}"
        lines = [f"{name:<8}{_format_value(value)}" for name, value in header.items()]
        sections: dict[str, dict[str, Any]] = {
            "Contributions to the logit": _format_contributions(prediction) if prediction else {},
            "Contexts (items)": self.contexts,
            "Feedback": self.feedback,
            "Features": self.raw_features,
        }
        for title, entries in sections.items():
            if entries:
                width = max(map(len, entries)) + 2
                lines += ["", title, *(f"  {name:<{width}}{_format_value(value)}" for name, value in entries.items())]
        return "\n".join(lines)


def _format_contributions(prediction: Prediction) -> dict[str, str]:
    entries = {"(base)": f"{prediction.base_logit:+7.3f}"}
    for contribution in prediction.contributions:
        value = contribution.value
        if isinstance(value, dict):
            value = {column.removeprefix(f"{contribution.name}_"): element for column, element in value.items()}
        text = _format_value(value)
        text = text if len(text) <= _MAX_VALUE_WIDTH else f"{text[: _MAX_VALUE_WIDTH - 3]}..."
        entries[contribution.name] = f"{contribution.logit:+7.3f} +/- {contribution.standard_error:.3f}  {text}"
    return entries | {"(total)": f"{prediction.logit:+7.3f}"}


def _format_value(value: Any) -> str:
    match value:
        case [float(), *_] if len(value) > _MAX_VECTOR_ELEMENTS:
            return f"{_format_value(value[:_MAX_VECTOR_ELEMENTS])} ... ({len(value):,} elements)"
        case list():
            return " ".join(map(_format_value, value)) or "-"
        case dict():
            return "  ".join(f"{name}={_format_value(element)}" for name, element in value.items())
        case float():
            return f"{value:.6g}"
        case str() if not value.isprintable():
            return repr(value)
    return "-" if value is None else str(value)


def _replace_non_finite(value: Any) -> Any:
    """Convert infinities and NaN, which JSON cannot represent, to strings."""
    match value:
        case list():
            return list(map(_replace_non_finite, value))
        case dict():
            return {name: _replace_non_finite(element) for name, element in value.items()}
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
