"""Groups a model's input columns by feature and by context. Importance and contributions treat a group as a unit."""

from schemas.manifest import Manifest, get_context_column


def get_context_group_name(context: str) -> str:
    return f"{context} (context)"


def group_columns_by_feature(manifest: Manifest, model_columns: list[str]) -> dict[str, list[str]]:
    """Return the `model_columns` of each feature and context that has any."""
    groups: dict[str, list[str]] = {}
    for column in manifest.columns:
        groups.setdefault(column.feature, []).extend(column.stored_names)
    for name in manifest.contexts:
        numbers = (None, *manifest.context_numbers)
        groups[get_context_group_name(name)] = [get_context_column(name, number) for number in numbers]
    groups = {name: [column for column in columns if column in model_columns] for name, columns in groups.items()}
    return {name: columns for name, columns in groups.items() if columns}
