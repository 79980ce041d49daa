"""Builds the experiments to compare, each with its own spec, from a preset and the command line."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any

from pydantic import Field

from schemas.base import NameList, StrictConfig
from schemas.errors import UserError, format_suggestion
lazy from schemas.loading import load_spec, parse_yaml
lazy from schemas.spec import Spec

_PRESET_DIRECTORY = resources.files("schemas") / "presets"


class PresetEntry(StrictConfig):
    model: str
    set: dict[str, Any] = {}
    """Overrides of dotted spec keys, applied after the preset's."""
    without: NameList = []
    """Features to remove from the model's inputs, for an ablation."""
    noise: float = Field(default=0, ge=0, allow_inf_nan=False)
    """Gaussian noise to add to every numeric column, in robust standard deviations of that column."""
    against: str | None = None
    """The entry to compare this one with. Default: the preset's baseline."""
    published_auc: float | None = Field(default=None, ge=0, le=1)
    """Shown beside the measured AUC."""


class Preset(StrictConfig):
    description: str = ""
    set: dict[str, Any] = {}
    """Overrides of dotted spec keys for every entry."""
    baseline: str | None = None
    """The entry to compare the others with. Default: the best."""
    entries: dict[str, PresetEntry] = Field(min_length=1)


@dataclass(frozen=True)
class Experiment:
    """A preset entry with one combination of the `--vary` values."""

    name: str
    spec: Spec = field(repr=False)
    noise: float
    baseline: str | None  # None compares it with the best experiment.
    published_auc: float | None


def list_preset_names() -> list[str]:
    return sorted(file.name.removesuffix(".yaml") for file in _PRESET_DIRECTORY.iterdir())


def load_preset(source: str | None, models: Sequence[str] = ()) -> Preset:
    """Load a built-in preset by name, a YAML file or, for None, an empty preset. Add an entry for each of `models`."""
    model_entries = {name: PresetEntry(model=name) for name in models}
    if source is None:
        if not model_entries:
            raise UserError("There is nothing to compare. Pass --model NAME once for each model, or --preset.")
        return Preset(entries=model_entries)
    preset_names = list_preset_names()
    file = _PRESET_DIRECTORY / f"{source}.yaml" if source in preset_names else Path(source)
    if not file.is_file():
        raise UserError(f"There is no preset '{source}'. Pass a YAML file or one of: {', '.join(preset_names)}.")
    preset = Preset.from_dict(parse_yaml(file.read_bytes(), source), source)
    return preset.model_copy(update={"entries": model_entries | preset.entries})


def build_experiments(
    source: str | Mapping[str, Any],
    preset: Preset,
    overrides: Sequence[str] = (),
    vary: Sequence[str] = (),
    baseline: str | None = None,
) -> list[Experiment]:
    """Apply each preset entry to the spec `source`. `overrides` take precedence over the preset, and `vary` over both.

    Raises UserError if a baseline does not exist, or if the experiments would not share their test rows.
    """
    experiments = {}
    for variant in _expand_grid(vary):
        suffix = "".join(f" {override}" for override in variant)
        for entry_name, entry in preset.entries.items():
            preset_overrides = [*format_overrides(preset.set), *format_overrides(entry.set)]
            spec = _load_entry_spec(source, entry, [*preset_overrides, *overrides, *variant])
            entry_baseline = entry.against or preset.baseline
            variant_baseline = entry_baseline + suffix if entry_baseline else None
            name = entry_name + suffix
            experiments[name] = Experiment(name, spec, entry.noise, baseline or variant_baseline, entry.published_auc)

    first, *_ = experiments.values()
    for experiment in experiments.values():
        if experiment.baseline and experiment.baseline not in experiments:
            suggestion = format_suggestion(experiment.baseline, experiments)
            raise UserError(f"There is no entry '{experiment.baseline}' to compare with. {suggestion}")
        if _get_test_set_key(experiment.spec) != _get_test_set_key(first.spec):
            raise UserError(
                f"'{experiment.name}' and '{first.name}' would be evaluated on different tables or splits. "
                "Only `model`, `train` and `encoding` may differ between entries."
            )
    return list(experiments.values())


def format_overrides(values: Mapping[str, Any]) -> list[str]:
    """Convert values by dotted key to `KEY=YAML` assignments."""
    return [f"{key}={json.dumps(value, default=str, ensure_ascii=False)}" for key, value in values.items()]


def _expand_grid(vary: Sequence[str]) -> list[list[str]]:
    """Return the Cartesian product of the `KEY=[A, B]` axes, each combination as a list of overrides."""
    variants: list[list[str]] = [[]]
    for axis in vary:
        key, _, values_yaml = axis.partition("=")
        values = parse_yaml(values_yaml, f"--vary {key}")
        if not isinstance(values, list) or not values:
            raise UserError(f"--vary {axis}: expected a key and a list, as in --vary 'model.size=[8, 16]'.")
        variants = [[*variant, *format_overrides({key: value})] for variant in variants for value in values]
    return variants


def _load_entry_spec(source: str | Mapping[str, Any], entry: PresetEntry, overrides: list[str]) -> Spec:
    overrides = [*overrides, *format_overrides({"model.name": entry.model})]
    spec = load_spec(source, overrides, entry.model)
    if not entry.without:
        return spec
    features = spec.model.features or list(spec.features)
    for name in entry.without:
        if name not in features:
            raise UserError(f"without: the model reads no feature '{name}'. {format_suggestion(name, features)}")
    remaining_features = [name for name in features if name not in entry.without]
    return load_spec(source, [*overrides, *format_overrides({"model.features": remaining_features})], entry.model)


def _get_test_set_key(spec: Spec) -> tuple[Any, ...]:
    """Return the settings that determine the test rows."""
    return spec.definition_hash, spec.exclude.model_dump(), spec.split.model_dump()
