"""The text and the type of each node of an expression."""

import re
from collections.abc import Callable, Iterable

import pyarrow as pa
from sqlglot import exp

from schemas.sql_parser import get_span, parse_expression

type TypeResolver = Callable[[pa.Schema, str], pa.DataType]

NUMBER_LITERAL = re.compile(r"(?:(-)\s*)?((?:\d+\.?\d*|\.\d+)(e[+-]?\d+)?)(bd|[yslfd])?", re.ASCII | re.IGNORECASE)


class ExpressionScope:
    """Resolves the nodes of the expression `text` against `schema`, whose fields include any lambda parameters."""

    def __init__(self, schema: pa.Schema, text: str, infer_type: TypeResolver) -> None:
        self._schema, self._infer_type = schema, infer_type
        self.text, self.tree = text, parse_expression(text)
        self._types: dict[str, pa.DataType] = {}

    def get_sql(self, node: exp.Expr) -> str:
        """Return the parenthesized text of `node`, for embedding in other SQL."""
        return f"({self.get_text(node)})"

    def get_text(self, node: exp.Expr) -> str:
        return get_node_text(self.text, node)

    def get_type(self, node: exp.Expr) -> pa.DataType:
        if (sql := self.get_sql(node)) not in self._types:
            self._types[sql] = self._infer_type(self._schema, sql)
        return self._types[sql]

    def bind_lambda(self, function: exp.Expr, parameter_examples: Iterable[str]) -> ExpressionScope:
        """Return the scope of a lambda's body. `parameter_examples` has SQL of the type of each parameter."""
        fields = {field.name.lower(): field for field in self._schema}
        for parameter, example in zip(function.expressions, parameter_examples, strict=False):
            fields[parameter.name.lower()] = pa.field(parameter.name, self._infer_type(self._schema, example))
        return ExpressionScope(pa.schema(fields.values()), self.text, self._infer_type)


def get_node_text(text: str, node: exp.Expr) -> str:
    """Return the part of the expression `text` that `node` was parsed from."""
    if span := get_span(node):
        return text[span[0] : span[1]]
    # The operand of a postfix cast has no source span.
    operand_text = get_node_text(text, node.parent).rpartition("::")[0] if isinstance(node.parent, exp.Cast) else ""
    return operand_text or node.sql("spark")


def get_operands(node: exp.Expr) -> list[exp.Expr]:
    return [child for child in node.iter_expressions() if not isinstance(child, exp.Identifier | exp.DataType)]
