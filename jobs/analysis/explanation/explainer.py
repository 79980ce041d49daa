"""Explains one impression of a feature table."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any

import pyarrow as pa

from jobs.analysis.explanation.attribution import attribute_logit
from jobs.analysis.explanation.lookup import find_row
from jobs.analysis.explanation.raw_values import find_context_items, find_raw_values
from jobs.analysis.explanation.result import Contribution, Explanation, Prediction
from jobs.analysis.feature_groups import get_context_group_name, group_columns_by_feature
from jobs.feature_table.catalog import load_manifest
from jobs.registry.model_selection import SelectedModel, select_model
from jobs.registry.versions import load_training_spec
from jobs.storage.store import Store
from jobs.training.runs import load_intact_bundle
from schemas.errors import RetryableError, UserError
from schemas.features import SmoothedCtrFeature
from schemas.manifest import LABEL_COLUMN, TIME_COLUMN, Manifest
from schemas.spec import Spec


@dataclass(frozen=True)
class _Impression:
    manifest: Manifest
    row: pa.Table
    stored_values: dict[str, Any]  # By column.
    raw_values: dict[str, Any]  # The same, with raw values instead of the features' hashes.
    contexts: dict[str, list[int | str | None]]


def explain_impression(
    spec: Spec,
    store: Store,
    key: Mapping[str, object],
    bundle: str | PathLike[str] | None = None,
    version: int | None = None,
) -> Explanation:
    """Return the features of one impression of the spec's feature table, and a model's score with its contributions.

    Args:
        key: Values of key or `keep` columns that select exactly one row. A string is parsed as the column's type.
        bundle: The directory of the model. By default it is the champion or, without one, the last trained model.
        version: The registry version of the model, instead of `bundle`.

    Raises:
        UserError: If `key` does not select one row, or the given `bundle` or `version` cannot score it. If the default
            model cannot, the result has no prediction.
    """
    impression = _load_impression(spec, store, load_manifest(spec, store), key)
    explanation = _describe_impression(spec, impression)
    try:
        prediction = _explain_prediction(spec, store, impression, select_model(spec, store, bundle, version))
    except (UserError, RetryableError) as error:
        if bundle is not None or version is not None:
            raise
        return replace(explanation, no_prediction_reason=str(error))
    return replace(explanation, prediction=prediction)


def _load_impression(spec: Spec, store: Store, manifest: Manifest, key: Mapping[str, object]) -> _Impression:
    row, day = find_row(manifest, key)
    (values,) = row.to_pylist()
    raw_values = values | find_raw_values(spec, store, values, day)
    return _Impression(manifest, row, values, raw_values, find_context_items(spec, manifest, values))


def _describe_impression(spec: Spec, impression: _Impression) -> Explanation:
    manifest, values = impression.manifest, impression.stored_values
    ctr_names = [
        output
        for name, feature in spec.features.items()
        if isinstance(feature, SmoothedCtrFeature)
        for output in feature.get_output_names(name)
    ]
    feedback = {
        name: {"impressions": values[f"{name}_impressions"], "clicks": values[f"{name}_clicks"], "rate": values[name]}
        for name in ctr_names
    }
    feedback_columns = {f"{name}{suffix}" for name in ctr_names for suffix in ("", "_impressions", "_clicks")}
    other_columns = [column.name for column in manifest.columns if column.name not in feedback_columns]
    return Explanation(
        key={name: values[name] for name in manifest.keys},
        time=values[TIME_COLUMN],
        label=values[LABEL_COLUMN],
        contexts=impression.contexts,
        feedback=feedback,
        features={name: values[name] for name in other_columns},
        raw_features={name: impression.raw_values[name] for name in other_columns},
    )


def _explain_prediction(spec: Spec, store: Store, impression: _Impression, model: SelectedModel) -> Prediction:
    model_spec = load_training_spec(model.bundle, spec)
    if model_spec.definition_hash != spec.definition_hash:
        impression = _reload_impression(model_spec, store, impression)
    scorer = load_intact_bundle(model.bundle)
    groups = group_columns_by_feature(impression.manifest, scorer.model.columns)
    shapley = attribute_logit(scorer, impression.manifest, impression.row, list(groups.values()))
    contributions = [
        Contribution(name, _get_group_value(impression, name, columns), float(logit), float(standard_error))
        for (name, columns), logit, standard_error in zip(
            groups.items(), shapley.values, shapley.standard_errors, strict=True
        )
    ]
    return Prediction(
        model=scorer.info.model,
        bundle=model.bundle,
        version=model.version,
        is_champion=model.is_champion,
        score=1 / (1 + math.exp(-shapley.output)),
        logit=shapley.output,
        base_logit=shapley.base,
        contributions=sorted(contributions, key=lambda contribution: -abs(contribution.logit)),
    )


def _reload_impression(model_spec: Spec, store: Store, impression: _Impression) -> _Impression:
    """Find `impression` in the feature table of `model_spec`, by the key and `keep` columns that both tables have."""
    names = [*impression.manifest.keys, *impression.manifest.keep]
    model_names = {*model_spec.impressions.key, *model_spec.impressions.keep}
    if set(model_spec.impressions.key) <= set(names):
        model_names = set(model_spec.impressions.key)
    key = {name: impression.stored_values[name] for name in names if name in model_names}
    try:
        return _load_impression(model_spec, store, load_manifest(model_spec, store), key)
    except UserError as error:
        raise UserError(
            "The model was trained on other features, and the impression is not in their table. Run `clickmill "
            f"features` with the model's spec, or choose another model with --bundle or --version. ({error})"
        ) from None


def _get_group_value(impression: _Impression, group_name: str, columns: list[str]) -> Any:
    for name, item_ids in impression.contexts.items():
        if group_name == get_context_group_name(name):
            return item_ids
    if columns == [group_name]:
        return impression.raw_values[group_name]
    return {name: impression.raw_values[name] for name in columns}
