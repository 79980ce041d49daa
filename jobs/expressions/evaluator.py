"""Evaluates the Spark SQL expressions on the allowlist with Arrow kernels.

An expression is compiled from its text and the types of its columns, so the data never affects whether it is supported.
"""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, lru_cache, partial

import pyarrow as pa
import pyarrow.compute as pc

from ctr_models.common.buffers import make_contiguous
from ctr_models.common.columns import ArrowColumn
from jobs.expressions.coercion import INTERVAL
from jobs.expressions.functions import FUNCTIONS
from jobs.expressions.functions.arrays import HIGHER_ORDER_FUNCTIONS, get_lambda_parameters
from jobs.expressions.nodes import (
    Batch,
    Node,
    UnsupportedArgumentsError,
    UnsupportedExpressionError,
    apply_kernel,
    make_literal,
    require,
)
from jobs.expressions.syntax import Call, Field, Lambda, Literal, Reference, Term, parse_term
from jobs.kernels.types import format_type
from schemas.errors import UserError, format_suggestion

__all__ = [
    "UnsupportedExpressionError",
    "evaluate_expression",
    "evaluate_expressions",
    "evaluate_on_columns",
    "find_columns",
    "infer_type",
]

_get_signature = cache(inspect.signature)


def evaluate_expression(text: str, rows: pa.Table) -> pa.Array:
    """Return the value of `text` on each row.

    Raises UnsupportedExpressionError if `text` is outside the allowlist, and UserError if it has an unknown column.
    """
    return evaluate_expressions([text], rows)[0]


def evaluate_expressions(texts: Sequence[str], rows: pa.Table) -> list[pa.Array]:
    """Evaluate `texts`, such as a value and its failure check, computing their common subexpressions once."""
    columns = {name: rows.column(name) for name in find_columns(rows.schema, *texts)}
    return evaluate_on_columns(tuple(texts), columns, rows.num_rows)


def evaluate_on_columns(texts: tuple[str, ...], columns: Mapping[str, ArrowColumn], row_count: int) -> list[pa.Array]:
    """Evaluate `texts` on the `columns` that `find_columns` names. They are compiled once for each set of types."""
    arrays = [make_contiguous(column) for column in columns.values()]
    results, column_nodes = _compile_texts(texts, tuple(columns), tuple([array.type for array in arrays]))
    if any(result.type == INTERVAL for result in results):
        raise UnsupportedExpressionError("an interval as the result is not on the allowlist")
    batch = Batch(row_count, dict(zip(column_nodes, arrays, strict=True)))
    return [batch.evaluate(result) for result in results]


def infer_type(schema: pa.Schema, text: str) -> pa.DataType:
    """Return the type of `text` on `schema`. Raises the same errors as `evaluate_expression`."""
    names = find_columns(schema, text)
    return _compile_texts((text,), names, tuple(schema.field(name).type for name in names))[0][0].type


def find_columns(schema: pa.Schema, *texts: str) -> tuple[str, ...]:
    """Return the names of the columns that `texts` read, as `schema` spells them."""
    column_names = schema.names
    return tuple(column_names[_find_name(name, column_names, "column")] for name in _get_column_names(texts))


@lru_cache(maxsize=4096)
def _compile_texts(
    texts: tuple[str, ...], column_names: tuple[str, ...], column_types: tuple[pa.DataType, ...]
) -> tuple[list[Node], list[Node]]:
    """Return the node of each text, and the node of each column."""
    columns = {name.lower(): Node(type_) for name, type_ in zip(column_names, column_types, strict=True)}
    compiler = _Compiler(columns)
    return [compiler.compile_term(parse_term(text)) for text in texts], list(columns.values())


@lru_cache(maxsize=4096)
def _get_column_names(texts: tuple[str, ...]) -> list[str]:
    return list({name.lower(): name for text in texts for name in _find_references(parse_term(text))}.values())


def _find_references(term: Term) -> Iterator[str]:
    match term:
        case Reference(name):
            yield name
        case Field(struct, _):
            yield from _find_references(struct)
        case Lambda(parameters, body):
            yield from (name for name in _find_references(body) if name.lower() not in parameters)
        case Call(name, arguments):
            # The arguments of an unknown function may be keywords, as in `timestampadd(HOUR, 1, x)`.
            has_unit = len(arguments) == 3 and name in ("date_add", "datediff")
            if has_unit or name not in FUNCTIONS.keys() | HIGHER_ORDER_FUNCTIONS.keys():
                raise UnsupportedExpressionError(f"`{name}`{' with a unit' * has_unit} is not on the allowlist")
            for argument in arguments:
                yield from _find_references(argument)


def _find_name(name: str, candidates: list[str], kind: str) -> int:
    """Return the index of the column or field `name` in `candidates`, ignoring case."""
    lowercase_name, lowercase_candidates = name.lower(), list(map(str.lower, candidates))
    if lowercase_name not in lowercase_candidates:
        visible_names = [candidate for candidate in candidates if not candidate.startswith("_")]
        raise UserError(f"there is no {kind} '{name}'. {format_suggestion(name, visible_names)}")
    if lowercase_candidates.count(lowercase_name) > 1:
        raise UserError(f"more than one {kind} is named '{name}'.")
    return lowercase_candidates.index(lowercase_name)


class _Compiler:
    """Compiles terms to nodes. `variables` has the columns and lambda parameters by lowercase name."""

    def __init__(self, variables: dict[str, Node]) -> None:
        self._variables = variables
        self._nodes: dict[Term, Node] = {}

    def compile_term(self, term: Term) -> Node:
        if (node := self._nodes.get(term)) is None:
            node = self._nodes[term] = self._create_node(term)
        return node

    def _create_node(self, term: Term) -> Node:
        match term:
            case Literal(value, data_type):
                return make_literal(value, data_type)
            case Reference(name):
                return self._variables[name.lower()]
            case Field(struct, name):
                parent = self.compile_term(struct)
                if not pa.types.is_struct(parent.type):
                    raise UnsupportedExpressionError(f"a field of {format_type(parent.type)} is not on the allowlist")
                index = _find_name(name, parent.type.names, "field")
                return apply_kernel(partial(pc.struct_field, indices=[index]), parent.type.field(index).type, parent)
            case Call(name, arguments):
                # A call may return its argument, but only a literal gets a literal's precision as a decimal.
                node = self._compile_call(name, arguments)
                return Node(node.type, constant=node.constant) if node.is_literal else node
        raise UnsupportedExpressionError("a lambda in this position is not on the allowlist")

    def _compile_call(self, name: str, terms: tuple[Term, ...]) -> Node:
        is_higher_order = name in HIGHER_ORDER_FUNCTIONS
        arguments = [self.compile_term(term) for term in (terms[:1] if is_higher_order else terms)]
        try:
            if is_higher_order:
                function = terms[-1] if len(terms) == 2 else None
                if not isinstance(function, Lambda):
                    raise UnsupportedArgumentsError("the second argument must be a lambda")
                parameters = get_lambda_parameters(name, arguments[0], function.parameters)
                body = _Compiler(self._variables | parameters).compile_term(function.body)
                return HIGHER_ORDER_FUNCTIONS[name](arguments[0], list(parameters.values()), body)
            require(_accepts_arguments(name, arguments))
            return FUNCTIONS[name](*arguments)
        except UnsupportedArgumentsError as error:
            types = ", ".join(format_type(argument.type) for argument in arguments)
            requirement = f": {error}" if str(error) else ""
            raise UnsupportedExpressionError(f"`{name}` of ({types}) is not on the allowlist{requirement}") from None


def _accepts_arguments(name: str, arguments: list[Node]) -> bool:
    try:
        _get_signature(FUNCTIONS[name]).bind(*arguments)
    except TypeError:
        return False
    return True
