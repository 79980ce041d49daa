"""The subset of a feature table's columns and contexts that a model reads."""

from typing import Self

from pydantic import BaseModel

from ctr_models.encoding.validation import ColumnFormat
from schemas.errors import UserError, format_suggestion
from schemas.manifest import FeatureColumn, Manifest, get_context_column, get_weights_column
from schemas.spec import Spec
from schemas.training import ModelConfig

_FORMAT_BY_KIND: dict[str, ColumnFormat] = {
    "number": "floats",
    "category": "int64 hashes",
    "tags": "lists of int64 hashes",
    "text": "lists of int64 hashes",
    "vector": "lists of floats",
}


class FeatureSelection(BaseModel, frozen=True):
    """The result of applying `model.features` and `model.contexts`. Its fields are stored in encoder.json.

    The constructors raise UserError if those keys select no column, an unknown context or no item field.
    """

    columns: list[FeatureColumn]
    contexts: list[str] = []
    item_fields: list[FeatureColumn] = []  # The columns that describe an item in a context.
    context_numbers: list[FeatureColumn] = []  # The numeric columns and outcomes stored with each context entry.

    @classmethod
    def from_manifest(cls, model: ModelConfig, manifest: Manifest, with_contexts: bool) -> Self:
        """Select from a built table. `with_contexts` is whether the model can read contexts."""
        available = (manifest.columns, list(manifest.contexts), manifest.item_fields, manifest.context_numbers)
        return cls._select_features(model, with_contexts, *available)

    @classmethod
    def from_spec(cls, spec: Spec, with_contexts: bool) -> Self:
        """Select from the features that `spec` declares, for validation before the table is built."""
        available = (spec.columns, list(spec.context_lengths), spec.contexts.fields, spec.contexts.numbers)
        return cls._select_features(spec.model, with_contexts, *available)

    @classmethod
    def _select_features(
        cls,
        model: ModelConfig,
        with_contexts: bool,
        columns: list[FeatureColumn],
        contexts: list[str],
        item_fields: list[str],
        context_numbers: list[str],
    ) -> Self:
        """A feature's name selects all its columns. An unselected column is also omitted from the contexts.

        A name in `context_numbers` that is not among `columns` is an outcome, which is selected with the contexts.
        """
        outcomes = set(context_numbers) - {column.name for column in columns}
        if model.features is not None:
            columns = [column for column in columns if {column.feature, column.name} & set(model.features)]
        if not columns:
            raise UserError("model.features selects no column. List at least one feature, or omit the key.")
        for name in model.contexts or ():
            if name not in contexts:
                raise UserError(f"model.contexts: '{name}' is not a context. {format_suggestion(name, contexts)}")
        contexts = [name for name in contexts if model.contexts is None or name in model.contexts]
        if not (with_contexts and contexts):
            return cls(columns=columns)
        columns_by_name = {column.name: column for column in columns}
        fields = [columns_by_name[name] for name in item_fields if name in columns_by_name]
        if not fields:
            raise UserError(f"model.features selects none of contexts.fields. Add one of: {', '.join(item_fields)}.")
        for name in outcomes:
            columns_by_name[name] = FeatureColumn(name=name, feature=name, kind="number", from_labels=True)
        numbers = [columns_by_name[name] for name in context_numbers if name in columns_by_name]
        return cls(columns=columns, contexts=contexts, item_fields=fields, context_numbers=numbers)

    @property
    def context_outcomes(self) -> list[str]:
        """The `context_numbers` that exist only in context entries, and are not inputs of the row itself."""
        return [column.name for column in self.context_numbers if column not in self.columns]

    @property
    def row_formats(self) -> dict[str, ColumnFormat]:
        """The columns to read from the feature table."""
        formats = get_column_formats(self.columns)
        for name in self.contexts:
            formats[get_context_column(name)] = "lists of int64 hashes"
            for column in self.context_numbers:
                formats[get_context_column(name, column.name)] = "lists of floats"
        return formats

    @property
    def item_formats(self) -> dict[str, ColumnFormat]:
        """The columns to read from the item table."""
        return get_column_formats(self.item_fields)

    @property
    def row_columns(self) -> list[str]:
        return list(self.row_formats)

    @property
    def item_columns(self) -> list[str]:
        return list(self.item_formats)

    def reject_label_features(self) -> None:
        """Raise UserError if an input derives from labels, which leaks test labels unless the split is by time."""
        prefix = "A random or k-fold split would leak test labels into training through"
        if names := list(dict.fromkeys(column.feature for column in self.columns if column.from_labels)):
            raise UserError(f"{prefix} {', '.join(names)}. Omit them from model.features, or split by time.")
        if names := [name for name in self.contexts if name != "page"]:
            raise UserError(
                f"{prefix} the contexts {', '.join(names)}. Set model.contexts to [page], or split by time."
            )


def get_column_formats(columns: list[FeatureColumn]) -> dict[str, ColumnFormat]:
    """Return the stored columns of `columns`: their values, and then the weights of weighted tags."""
    formats = {column.name: _FORMAT_BY_KIND[column.kind] for column in columns}
    return formats | {get_weights_column(column.name): "lists of floats" for column in columns if column.weighted}
