"""SQLGlot's Spark parser, configured to preserve an expression as it was written.

SQLGlot normalizes function calls for transpilation, which drops some arguments and renames some functions. Here every
call without special syntax is an `exp.Anonymous`, and `get_span` maps a node back to its text.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

from sqlglot import exp
from sqlglot.dialects.spark import Spark
from sqlglot.errors import SqlglotError
from sqlglot.parsers.spark import SparkParser
from sqlglot.tokens import Token, TokenType

# The expression is parsed inside parentheses, so that a leading `show` or `call` does not start a statement.
_PREFIX, _SUFFIX = "(", "\n)"
_SPECIAL_SYNTAX_FUNCTIONS = ("CAST", "TRY_CAST", "EXTRACT", "OVERLAY", "POSITION", "SUBSTR", "SUBSTRING", "TRIM")
_PREFIX_KEYWORDS = {TokenType[name] for name in ("CASE", "WHEN", "DISTINCT", "SELECT", "WITH", "FROM")}
_LITERAL_KEYWORDS = {TokenType[name] for name in ("NULL", "TRUE", "FALSE", "INTERVAL")}
_QUOTED_TOKENS = {TokenType.IDENTIFIER, TokenType.NUMBER, *SparkParser.STRING_PARSERS, *SparkParser.NUMERIC_PARSERS}
_OPERAND_ENDS = {TokenType[name] for name in ("VAR", "R_PAREN", "R_BRACKET", "END")} | _QUOTED_TOKENS
_QUANTIFIERS = {TokenType.ANY, TokenType.ALL, TokenType.SOME}


def _record_span(parse: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a parser method so that it stores the text offsets of the parsed node in `node.meta["span"]`."""

    def parse_with_span(parser: SparkParser, *arguments: Any, **options: Any) -> Any:
        # `_parse_range` may receive a left operand that is already parsed.
        left_span = get_span(arguments[0]) if arguments and isinstance(arguments[0], exp.Expr) else None
        start = left_span[0] if left_span else parser._curr.start - len(_PREFIX)
        node = parse(parser, *arguments, **options)
        if isinstance(node, exp.Expr):
            node.meta["span"] = start, parser._prev.end + 1 - len(_PREFIX)
        return node

    return parse_with_span


class _VerbatimParser(SparkParser):
    FUNCTIONS = {}
    NO_PAREN_FUNCTIONS = {}
    FUNCTION_PARSERS = {name: SparkParser.FUNCTION_PARSERS[name] for name in _SPECIAL_SYNTAX_FUNCTIONS}
    NO_PAREN_FUNCTION_PARSERS = {"CASE": SparkParser.NO_PAREN_FUNCTION_PARSERS["CASE"]}
    STRICT_CAST = True  # Distinguishes CAST from TRY_CAST.
    COLON_IS_VARIANT_EXTRACT = True
    TERM = {**SparkParser.TERM, TokenType.DPIPE: exp.DPipe}  # In Spark, || has the precedence of +.

    _parse_atom = _record_span(SparkParser._parse_atom)
    _parse_unary = _record_span(SparkParser._parse_unary)
    _parse_range = _record_span(SparkParser._parse_range)
    _parse_disjunction = _record_span(SparkParser._parse_disjunction)

    def _replace_lambda(self, node: exp.Expr | None, expressions: list[exp.Expr]) -> exp.Expr | None:
        """Keep lambda parameters as columns, because SQLGlot matches them case-sensitively and Spark does not."""
        return node


def _normalize_tokens(tokens: list[Token]) -> Iterator[Token]:
    """Retype a keyword in operand position as an identifier, as in `like = 1`. Spark reserves almost no keywords."""
    expects_operand = True
    for index, token in enumerate(tokens):
        token_type = token.token_type
        previous_types = [previous.token_type for previous in tokens[max(0, index - 2) : index]]
        if token_type == TokenType.GT and previous_types == [TokenType.GT] * 2 and not _closes_type(tokens[:index]):
            continue  # SQLGlot lacks >>>, which has the syntax of >>.
        if (
            token_type == TokenType.VAR
            and token.text in ("x", "X")
            and tokens[index + 1].token_type == TokenType.STRING
        ):
            continue  # SQLGlot lacks the binary literal with a space, X '00'.
        is_value = token_type in _OPERAND_ENDS | _LITERAL_KEYWORDS | SparkParser.TYPE_TOKENS
        is_quantifier = token_type in _QUANTIFIERS and previous_types[-1] in (TokenType.LIKE, TokenType.ILIKE)
        is_syntax = is_quantifier or token_type in _PREFIX_KEYWORDS | {TokenType.NOT}
        if expects_operand and token.text.isidentifier() and not is_syntax:
            keeps_type = is_value and token_type != TokenType.END
            token.token_type, is_value = token_type if keeps_type else TokenType.VAR, True
        if token_type != TokenType.NOT:
            expects_operand = not is_value
        yield token


def _closes_type(preceding: list[Token]) -> bool:
    """Whether the trailing `>` tokens of `preceding` close a nested type, as in `array<array<int>>`."""
    last = next(token for token in reversed(preceding) if token.token_type != TokenType.GT)
    return last.token_type in SparkParser.TYPE_TOKENS


@lru_cache(maxsize=1024)
def parse_expression(expression: str) -> exp.Expr:
    """Return the syntax tree, which is shared and must not be modified. Raises ValueError on a syntax error."""
    dialect, text = Spark(), _PREFIX + expression + _SUFFIX
    try:
        tokens = list(_normalize_tokens(dialect.tokenize(text)))
        (tree,) = _VerbatimParser(dialect=dialect).parse(tokens, text)
    except (SqlglotError, ValueError, RecursionError):
        tree = None
    if not isinstance(tree, exp.Paren | exp.Subquery):
        raise ValueError(
            f"'{expression}' is neither a column nor a valid Spark SQL expression. "
            "Inside an expression, put a name with spaces or punctuation in backticks."
        )
    return tree.this.unalias() if isinstance(tree, exp.Paren) else tree


def get_span(node: exp.Expr) -> tuple[int, int] | None:
    """Return the start and end offsets of a node's text, or None inside a postfix chain such as `a::int::string`."""
    if "span" in node.meta:
        return node.meta["span"]
    if isinstance(node, exp.Binary) and (left := get_span(node.left)) and (right := get_span(node.right)):
        return left[0], right[1]
    return None


def get_token_span(node: exp.Expr) -> tuple[int, int]:
    """Return the start and end offsets of an identifier or a literal, including its quotes."""
    return node.meta["start"] - len(_PREFIX), node.meta["end"] + 1 - len(_PREFIX)


def get_function_name(node: exp.Expr) -> str:
    """Return the lower-cased name of a function call, or an empty string for any other node."""
    return node.name.lower() if isinstance(node, exp.Anonymous) else ""
