"""Converts SQLGlot's syntax tree to hashable terms, in which every operator is a function call.

SQLGlot's tree loses details of literals and type names, so those are read from the text. Syntax that the two parsers
may read differently is unsupported.
"""

import re
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from typing import Any

import pyarrow as pa
from sqlglot import exp

from jobs.expressions.coercion import INTERVAL
from jobs.expressions.nodes import UnsupportedExpressionError
from jobs.expressions.scope import NUMBER_LITERAL, get_node_text
from jobs.kernels.types import ATOMIC_TYPES_BY_NAME
from schemas.sql_parser import get_function_name, parse_expression


@dataclass(frozen=True)
class Literal:
    value: Any
    type: pa.DataType


@dataclass(frozen=True)
class Reference:
    """A column or a lambda parameter."""

    name: str


@dataclass(frozen=True)
class Field:
    struct: Term
    name: str


@dataclass(frozen=True)
class Lambda:
    parameters: tuple[str, ...]
    body: Term


@dataclass(frozen=True)
class Call:
    name: str
    arguments: tuple[Term, ...]


type Term = Literal | Reference | Field | Lambda | Call

_OPERATORS: dict[type, str] = {
    exp.Add: "+", exp.Sub: "-", exp.Mul: "*", exp.Div: "/", exp.IntDiv: "div", exp.Mod: "%", exp.DPipe: "||",
    exp.EQ: "=", exp.NEQ: "!=", exp.LT: "<", exp.LTE: "<=", exp.GT: ">", exp.GTE: ">=", exp.NullSafeEQ: "<=>",
    exp.And: "and", exp.Or: "or", exp.Not: "not", exp.Neg: "negative", exp.Between: "between", exp.In: "in",
    exp.Like: "like", exp.ILike: "ilike", exp.RegexpLike: "rlike", exp.Substring: "substring", exp.Bracket: "[]",
}  # fmt: skip
_OPERAND_KEYS = ("this", "expression", "low", "high", "start", "length")
_PREDICATES = exp.Predicate | exp.Not | exp.RegexpLike
_TYPE_ALIASES = {"byte": "tinyint", "short": "smallint", "integer": "int", "long": "bigint", "real": "float"}
_TYPE_BY_SUFFIX = {"y": pa.int8(), "s": pa.int16(), "l": pa.int64(), "f": pa.float32(), "d": pa.float64()}
_SECONDS_BY_UNIT = {"second": 1, "minute": 60, "hour": 3600, "day": 86_400}
_ESCAPED_CHARACTERS = {"0": "\0", "b": "\b", "n": "\n", "r": "\r", "t": "\t", "Z": "\x1a", "%": r"\%", "_": r"\_"}

_STRING = re.compile(r"""[rR]('[^']*'|"[^"]*")|('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")""", re.DOTALL)
_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|([01][0-7]{2})|(.))", re.DOTALL)
_CAST_TYPE = re.compile(r".*(?:\bas\s|::)([\w\s<>]+(?:\([\d\s,]+\)[\s>]*)?)\)?", re.DOTALL | re.IGNORECASE)
_DATETIME_LITERAL = re.compile(r"(date|timestamp)\s*'(\d{4}-\d\d-\d\d[\d :.]*)'", re.IGNORECASE)
_INTERVAL_LITERAL = re.compile(r"interval\s+('?)(-?\d{1,6})\1\s+(second|minute|hour|day)s?", re.ASCII | re.IGNORECASE)


@lru_cache(maxsize=1024)
def parse_term(text: str) -> Term:
    try:
        return _convert_node(text, parse_expression(text))
    except ValueError as error:
        raise UnsupportedExpressionError(f"`{text}` has syntax that is not on the allowlist") from error


def _make_call(name: str, *arguments: Term) -> Call:
    return Call(name, arguments)


def _convert_node(text: str, node: exp.Expr) -> Term:
    node_text = get_node_text(text, node).strip()
    # SQLGlot drops a unary plus, which casts a string. Spark binds the sign in -1::string before the cast.
    is_ambiguous = bool(re.match(r"\+|-\s*[\d.]\S*\s*::", node_text))
    # The parsers group a chain of predicates differently, as in `not a in (1) = b`.
    if isinstance(node, _PREDICATES):
        is_ambiguous = is_ambiguous or (
            not isinstance(node, exp.Not) and any(isinstance(child, _PREDICATES) for child in node.iter_expressions())
        )
    term = None if is_ambiguous else _parse_literal(node_text) or _convert_operator(text, node, node_text)
    if term is None:
        raise UnsupportedExpressionError(f"`{node_text}` is not on the allowlist")
    return _make_call("not", term) if node.args.get("negate") else term


def _convert_operator(text: str, node: exp.Expr, node_text: str) -> Term | None:
    def convert(child: exp.Expr) -> Term:
        return _convert_node(text, child)

    def convert_call(name: str, *children: exp.Expr | None) -> Call:
        return _make_call(name, *(convert(child) for child in children if child is not None))

    if name := get_function_name(node) or _OPERATORS.get(type(node)):
        if any(node.args.get(key) for key in ("query", "unnest", "field", "symmetric", "flag")):
            return None
        operands = [] if isinstance(node, exp.Anonymous) else [node.args.get(key) for key in _OPERAND_KEYS]
        return convert_call(name, *operands, *node.expressions)
    match node:
        case exp.Paren():
            return convert(node.this.unalias() if node.parent is node.root() else node.this)
        case exp.Column() if all(isinstance(part, exp.Identifier) for part in node.parts):
            term: Term = Reference(node.parts[0].name)
            for part in node.parts[1:]:
                term = Field(term, part.name)
            return term
        case exp.Dot(expression=exp.Identifier()):
            return Field(convert(node.this), node.expression.name)
        case exp.Lambda():
            return Lambda(tuple(parameter.name.lower() for parameter in node.expressions), convert(node.this))
        case exp.Is(expression=exp.Null()):
            return convert_call("isnull", node.this)
        case exp.Is(expression=exp.Boolean()):
            return _make_call("<=>", convert_call("not", node.this), Literal(not node.expression.this, pa.bool_()))
        case exp.NullSafeNEQ():
            return _make_call("not", convert_call("<=>", node.this, node.expression))
        case exp.Case():
            branches: list[Term] = []
            for branch in node.args["ifs"]:
                condition = convert_call("=", node.this, branch.this) if node.this else convert(branch.this)
                branches += [condition, convert(branch.args["true"])]
            return _make_call("case", *branches, convert(node.args.get("default") or exp.Null()))
        case exp.Trim():
            name = {"LEADING": "ltrim", "TRAILING": "rtrim"}.get(node.args.get("position") or "", "trim")
            return convert_call(name, node.args.get("expression"), node.this)
        case exp.Cast() if type_match := _CAST_TYPE.fullmatch(node_text):
            type_name = " ".join(type_match[1].lower().split())
            if isinstance(node, exp.TryCast) and type_name in ("interval hour to minute", "interval hour to second"):
                return _make_call("try_cast", convert(node.this), Literal(type_name, pa.string()))
            target = Literal(None, _parse_type(type_name))
            return _make_call("try_cast" if isinstance(node, exp.TryCast) else "cast", convert(node.this), target)
    return None


def _parse_type(name: str) -> pa.DataType:
    if match := re.fullmatch(r"array ?< ?(.*?) ?>", name):
        return pa.list_(_parse_type(match[1]))
    if match := re.fullmatch(r"(?:decimal|numeric)(?:\((\d+)(?:,(\d+))?\))?", name.replace(" ", "")):
        precision, scale = int(match[1] or 10), int(match[2] or 0)
        if scale <= precision:
            return pa.decimal128(precision, scale)
    if (name := _TYPE_ALIASES.get(name, name)) not in ATOMIC_TYPES_BY_NAME:
        raise UnsupportedExpressionError(f"the type `{name}` is not on the allowlist")
    return ATOMIC_TYPES_BY_NAME[name]


def _parse_literal(text: str) -> Term | None:
    if text.lower() in ("true", "false"):
        return Literal(text.lower() == "true", pa.bool_())
    if text.lower() == "null":
        return Literal(None, pa.null())
    if match := NUMBER_LITERAL.fullmatch(text):
        return _parse_number((match[1] or "") + match[2], (match[4] or ("d" if match[3] else "")).lower())
    if match := _STRING.fullmatch(text):
        value = match[1][1:-1] if match[1] else _ESCAPE.sub(_unescape_character, match[2][1:-1])
        return Literal(value.encode("utf-16", "surrogatepass").decode("utf-16"), pa.string())
    if match := _DATETIME_LITERAL.fullmatch(text):
        return _make_call(match[1].lower(), Literal(match[2], pa.string()))
    if match := _INTERVAL_LITERAL.fullmatch(text):
        return Literal(int(match[2]) * _SECONDS_BY_UNIT[match[3].lower()] * 10**6, INTERVAL)
    return None


def _unescape_character(match: re.Match[str]) -> str:
    if match[4]:
        return _ESCAPED_CHARACTERS.get(match[4], match[4])
    return chr(int(match[3], 8) if match[3] else int(match[1] or match[2], 16))


def _parse_number(digits: str, suffix: str) -> Term:
    """Raises ValueError for a number that is out of range for its type."""
    if suffix in ("f", "d"):
        if abs(float(digits)) > (3.4e38 if suffix == "f" else 1.7976931348623157e308):
            raise ValueError(f"{digits} is out of range")
        return _make_call("cast", Literal(digits, pa.string()), Literal(None, _TYPE_BY_SUFFIX[suffix]))
    if suffix in _TYPE_BY_SUFFIX or (not suffix and "." not in digits):
        for data_type in [_TYPE_BY_SUFFIX[suffix]] if suffix else [pa.int32(), pa.int64()]:
            if -(2 ** (data_type.bit_width - 1)) <= int(digits) < 2 ** (data_type.bit_width - 1):
                return Literal(int(digits), data_type)
    if suffix in _TYPE_BY_SUFFIX or "e" in digits.lower():
        raise ValueError(f"{digits}{suffix} is not supported")
    scale = len(digits.partition(".")[2])
    return Literal(Decimal(digits), pa.decimal128(max(len(Decimal(digits).as_tuple().digits), scale), scale))
