"""The spec under which rows are scored, and the columns that depend on the slate: the items shown, and their order."""

from typing import Any

from schemas.errors import UserError
from schemas.features import SOURCE_KEYS, BaseNumericFeature, FeatureConfig, FixableFeature, PageSizeFeature
from schemas.fixed_values import find_fixed_sources
from schemas.lineage import ColumnLineage, ColumnRef
from schemas.manifest import get_context_column
from schemas.spec import Spec


def make_serving_spec(spec: Spec) -> Spec:
    """Return `spec` with each source that has `serve_as` replaced by its constant, in the sources of all features.

    Roles and joins are unchanged. The result is only for projecting the rows to score: its definition hash is not that
    of the feature table. Raises UserError if a `serve_as` value is invalid.
    """
    try:
        constants = find_fixed_sources(spec)
    except ValueError as error:
        raise UserError(str(error)) from None
    if not constants:
        return spec
    from schemas.substitution import SourceSubstitution

    substitute = SourceSubstitution(spec, constants).apply

    def rewrite_feature(feature: FeatureConfig) -> FeatureConfig:
        updates: dict[str, Any] = {"serve_as": None} if isinstance(feature, FixableFeature) else {}
        for key in SOURCE_KEYS:
            if sources := getattr(feature, key, None):
                is_single = isinstance(sources, str)
                updates[key] = substitute(sources) if is_single else type(sources)(map(substitute, sources))
        return feature.model_copy(update=updates)

    features = {name: rewrite_feature(feature) for name, feature in spec.features.items()}
    return spec.model_copy(update={"features": features})


def copy_fixed_values(spec: Spec, current_spec: Spec) -> Spec:
    """Return `spec` with the `serve_as` of `current_spec`, for each source of a `category` or `number` of both."""
    current = [feature for feature in current_spec.features.values() if isinstance(feature, FixableFeature)]
    values: dict[str, Any] = dict.fromkeys(feature.sources[0] for feature in current)
    values |= {feature.sources[0]: feature.serve_as for feature in current if feature.serve_as is not None}
    features = dict(spec.features)
    for name, feature in spec.features.items():
        if isinstance(feature, FixableFeature):
            value = values.get(feature.sources[0], feature.serve_as)
            if value is not None or feature.serve_as is not None:
                features[name] = feature.model_copy(update={"serve_as": value})
    return spec.model_copy(update={"features": features})


def find_slate_dependencies(spec: Spec) -> dict[str, str]:
    """Map each feature table column whose value at scoring depends on the slate to the reason."""
    spec, reasons = make_serving_spec(spec), {}
    position = spec.impressions.position
    position_columns = _find_inputs(spec, [position] if position else [], include_join_keys=False)
    for name, feature in spec.features.items():
        columns = [stored_name for column in feature.get_columns(name) for stored_name in column.stored_names]
        if isinstance(feature, PageSizeFeature):
            reasons[name] = "counts the items on the page"
        elif position_columns & _find_inputs(spec, feature.sources, include_join_keys=True):
            reasons |= dict.fromkeys(columns, f"reads the position ({position})")
        elif isinstance(feature, BaseNumericFeature):
            own_columns = feature.get_numeric_outputs(name)
            reasons |= {column: "compares the items on the page" for column in columns if column not in own_columns}
    if spec.contexts.page:
        for number in [None, *spec.contexts.numbers]:
            reasons[get_context_column("page", number)] = "lists the other items on the page"
    return reasons


def _find_inputs(spec: Spec, sources: list[str], include_join_keys: bool) -> set[ColumnRef]:
    """Return the raw columns that `sources` read, other than through the time, the user, the item or the page."""
    lineage, impressions = ColumnLineage(spec), spec.impressions
    role_sources = filter(None, [impressions.time, impressions.user, impressions.item, impressions.page])
    roles = {column for source in role_sources for column in lineage.find_references(source)}
    columns = {column for source in sources for column in lineage.find_references(source)}
    if include_join_keys:
        columns |= {key for column in columns for key in lineage.find_join_keys(column.alias)}
    return lineage.find_raw_columns(columns, stop_at=roles)
