"""Groups the aggregate features whose lookup requests are equal, so that those are sorted and shuffled once."""

from schemas.features import AggregateFeature, BaseNumericFeature, FeatureConfig
from schemas.spec import Spec


def find_request_owners(spec: Spec) -> dict[str, str]:
    """Map each aggregate feature to the first one with the same key, the same schedule and the same rows."""
    owners, first_names = {}, dict[object, str]()
    for name, feature in spec.features.items():
        if isinstance(feature, AggregateFeature):
            key = tuple(feature.sources), len(getattr(feature, "prior_by", ()))
            group = key, spec.get_schedule(feature.refresh), is_read_by_neighbours(spec, name, feature)
            owners[name] = first_names.setdefault(group, name)
    return owners


def is_read_by_neighbours(spec: Spec, name: str, feature: FeatureConfig) -> bool:
    """Whether the feature is also computed for the rows outside `impressions.predict`."""
    context_columns = {*spec.contexts.fields, *spec.contexts.numbers}
    is_in_contexts = any(column.name in context_columns for column in feature.get_columns(name))
    return is_in_contexts or (isinstance(feature, BaseNumericFeature) and feature.in_page)
