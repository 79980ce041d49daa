"""The nodes of the batch job's projection that a model needs, and the raw columns from which they are computed."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import pyarrow as pa

from jobs.engines.projection import PlannedExpression, plan_expression
from jobs.feature_table.columns import IS_PREDICTION_ROW, POSITION, get_group_column, get_key_column
from jobs.feature_table.inputs.graph import ColumnNode, add_failure_nodes, restrict_failures, walk_nodes
from jobs.feature_table.inputs.joins import get_left_key
from jobs.feature_table.inputs.labels import make_null_outcome_columns
from jobs.feature_table.inputs.projections import make_impression_projection
from jobs.feature_table.inputs.sources import SourceResolver
from jobs.ingestion.casting.values import ARROW_TYPES
from jobs.kernels.types import parse_schema
from jobs.serving.export_record import GraphDefinition, StoredExpression
from jobs.serving.joined_tables import JoinKey
from schemas.features import AggregateFeature, BaseNumericFeature, PageSizeFeature, get_similarity_names
from schemas.lineage import ColumnLineage, ColumnRef
from schemas.manifest import USER_COLUMN, VERSION_COLUMN, get_context_column, get_weights_column
from schemas.spec import Spec


@dataclass(frozen=True)
class Derivation:
    """An entry of `tables.NAME.derive`."""

    spec_key: str
    planned: PlannedExpression
    inputs: tuple[ColumnNode, ...]


class RequestGraph:
    """Expressions that `definition` lacks are planned, and are in the result of `get_definition`.

    Attributes:
        features: Those that the model reads, for a row or for its page neighbours.
        context_lengths, context_numbers: Those that it reads.
        similarity_features: The vector features whose similarity columns it reads.
        history_contexts: The user histories that either needs.
        history_item_columns: The columns of the item table that either needs.
        projection: All columns of the batch job's projection.
        outputs: The part of `projection` that the model's columns are computed from.
        column_nodes: The node of each raw or derived column. `columns` is its inverse, by node name.
        named_columns: What each name of a table means in a request: the raw column, unless it has none or a column
            that is derived from `_file` replaces it.
        derivations: By the name of the derived column's node.
        join_keys: By alias.
        order_nodes: What orders the rows of a page, if the model reads the page context.
        time_alias: The table that has the time column.
        table_nodes: What an export stores of each joined table that the model needs, by alias.
    """

    def __init__(self, definition: GraphDefinition) -> None:
        self._definition = definition
        self.spec = spec = Spec.from_stored_dict(definition.spec, "the export's spec")
        types = {
            (alias, field.name): field.type
            for alias, text in definition.schemas.items()
            for field in parse_schema(text)
        }
        expressions = {source: stored.to_planned() for source, stored in definition.expressions.items()}
        self.resolver = SourceResolver(spec, types, expressions)
        self.column_nodes: dict[ColumnRef, ColumnNode] = {}
        self.derivations: dict[str, Derivation] = {}
        for alias in spec.tables_by_alias:
            self._add_table_columns(alias)
        self.columns = {node.name: column for column, node in self.column_nodes.items()}
        self.named_columns: dict[tuple[str, str], ColumnRef] = {}
        for column in self.column_nodes:
            if column[:2] not in self.named_columns or self.is_derived_from_file(column):
                self.named_columns[column[:2]] = column
        self.join_keys = {
            join.name: JoinKey(
                get_left_key(self.resolver, join),
                [self.resolver.columns[join.name][name] for name in spec.tables[join.table].key],
            )
            for join in spec.impressions.join
        }

        model_columns = set(definition.columns)
        self.context_lengths = {
            name: length for name, length in spec.context_lengths.items() if get_context_column(name) in model_columns
        }
        self.context_numbers = [
            number
            for number in spec.contexts.numbers
            if any(get_context_column(name, number) in model_columns for name in self.context_lengths)
        ]
        item_columns = [VERSION_COLUMN, *definition.item_columns] if "page" in self.context_lengths else []
        self.similarity_features = [
            name for name in spec.similarity_features if model_columns.intersection(get_similarity_names(name))
        ]
        similarity_contexts = {"clicked"} if self.similarity_features else set()
        self.history_contexts = sorted(self.context_lengths.keys() - {"page"} | similarity_contexts)
        self.history_item_columns = list(dict.fromkeys([*definition.item_columns, *self.similarity_features]))
        read_features = {column.feature for column in spec.columns if column.name in model_columns}
        self.features = {name: feature for name, feature in spec.features.items() if name in read_features}

        projection = make_impression_projection(self.resolver, make_null_outcome_columns(spec), {})
        is_prediction = projection.columns[IS_PREDICTION_ROW]
        self.projection = projection.columns | {
            name: restrict_failures(node, is_prediction) if spec.impressions.predict else node
            for name, node in projection.prediction_columns.items()
        }
        names = [*item_columns, *([IS_PREDICTION_ROW] if spec.impressions.predict else [])]
        names += [USER_COLUMN] if self.history_contexts else []
        for name in self.features:
            names += [name, get_weights_column(name), get_key_column(name), get_group_column(name)]
        self.outputs = {name: self.projection[name] for name in names if name in self.projection}
        self.order_nodes = [self.projection[name] for name in (POSITION, *spec.impressions.key) if item_columns]
        time_column = spec.resolve_column(spec.impressions.time or "")
        self.time_alias = time_column[0] if time_column else None
        self.table_nodes = self._find_table_nodes()

    @property
    def history_names(self) -> list[str]:
        """The features and context columns that read the state."""
        names = [name for name, feature in self.features.items() if isinstance(feature, AggregateFeature)]
        return names + [get_context_column(name) for name in self.history_contexts]

    @property
    def reads_pages(self) -> bool:
        return "page" in self.context_lengths or any(
            isinstance(feature, PageSizeFeature) or (isinstance(feature, BaseNumericFeature) and feature.in_page)
            for feature in self.features.values()
        )

    def get_definition(self) -> GraphDefinition:
        store = StoredExpression.from_planned
        expressions = {source: store(planned) for source, planned in self.resolver.planned_expressions.items()}
        derivations = {derivation.spec_key: store(derivation.planned) for derivation in self.derivations.values()}
        return self._definition.model_copy(update={"expressions": expressions, "derivations": derivations})

    def get_column_name(self, column: ColumnRef) -> str:
        """Return the name of `column` in a request. It is qualified if the name alone means another column."""
        is_unambiguous = self.spec.resolve_column(column.name) in (None, column[:2])
        return column.name if is_unambiguous else f"{column.alias}.{column.name}"

    def is_derived_from_file(self, column: ColumnRef) -> bool:
        """Return whether the `derive` expression of `column` names `_file`, which a request does not have."""

        def reads_file(node: ColumnNode) -> bool:
            inputs = self.derivations[node.name].inputs if node.name in self.derivations else ()
            # A derived time before its cast is no column, so a request cannot have it either.
            return any(
                self.columns[source.name].name == "_file" if source.name in self.columns else reads_file(source)
                for source in inputs
            )

        return reads_file(self.column_nodes[column])

    def get_table_alias(self, node: ColumnNode) -> str | None:
        """Return the alias of the joined table if `node` reads that table alone."""
        return next(iter(node.aliases)) if len(node.aliases) == 1 and node.aliases <= self.join_keys.keys() else None

    def find_columns(self, nodes: Iterable[ColumnNode]) -> Iterator[ColumnRef]:
        """Yield the derived and raw columns that `nodes` are computed from, possibly more than once."""
        for node in nodes:
            if node.name in self.columns:
                yield self.columns[node.name]
            yield from self.find_columns(
                self.derivations[node.name].inputs if node.name in self.derivations else node.inputs
            )

    def _find_table_nodes(self) -> dict[str, list[ColumnNode]]:
        """Return the last nodes that read only one table, and its ingested columns that they are computed from."""
        roots = [*self.outputs.values(), *self.order_nodes]
        roots += [self.resolver.resolve_source(self.spec.impressions.time, "")] if self.spec.impressions.time else []
        table_nodes = {}
        for alias, key in reversed(self.join_keys.items()):
            reached = walk_nodes(add_failure_nodes(roots), lambda node: bool(self.get_table_alias(node)))
            if nodes := {node.name: node for node in reached if self.get_table_alias(node) == alias}:
                column_names = {self.column_nodes[column].name for column in self.find_columns(nodes.values())}
                nodes |= {
                    node.name: node for node in self.resolver.columns[alias].values() if node.name in column_names
                }
                table_nodes[alias] = list(nodes.values())
                roots += key.left_nodes
        return table_nodes

    def _add_table_columns(self, alias: str) -> None:
        """A list that is exploded, and a column that `derive` replaces, are not ingested, so they get new nodes."""
        table_name, lineage = self.spec.tables_by_alias[alias], ColumnLineage(self.spec)
        table, stored_nodes = self.spec.tables[table_name], self.resolver.columns[alias]
        raw_types = {"_file": pa.string()} | {name: ARROW_TYPES[type_name] for name, type_name in table.columns.items()}
        raw_types |= {name: raw_types[list_name].value_type for name, list_name in table.explode.items()}
        scope: dict[str, ColumnNode] = {}
        for name in [*table.input_column_names, "_file"]:
            if name in stored_nodes and name not in table.derive:
                scope[name] = stored_nodes[name]
            else:
                scope[name] = ColumnNode(f"{alias}.{name}", raw_types.get(name, pa.int64()), frozenset([alias]))
            self.column_nodes[ColumnRef(alias, name)] = scope[name]
        for index, (name, expression) in enumerate(table.derive.items()):
            spec_key, column = f"tables.{table_name}.derive.{name}", ColumnRef(alias, name, index)
            if stored := self._definition.derivations.get(spec_key):
                planned = stored.to_planned()
            else:
                schema = pa.schema({scope_name: node.data_type for scope_name, node in scope.items()})
                planned = plan_expression(schema, expression, spec_key, keep_type=True)
            if planned.needs_spark:
                references = lineage.find_references(expression, column)
                planned = replace(planned, column_names=tuple(sorted(reference.name for reference in references)))
            inputs = tuple(scope[input_name] for input_name in planned.column_names)
            self.derivations[stored_nodes[name].name] = Derivation(spec_key, planned, inputs)
            scope[name] = self.column_nodes[column] = stored_nodes[name]
            if planned.data_type != scope[name].data_type:
                # Ingestion casts a derived time after all entries, so later ones read the value before the cast.
                scope[name] = ColumnNode(f"_derived_{scope[name].name}", planned.data_type, frozenset([alias]))
                self.derivations[scope[name].name] = Derivation(spec_key, planned, inputs)
