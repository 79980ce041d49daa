"""Translates the subset of Java's regular expressions that Python's `re` and Arrow's RE2 can match identically."""

import re
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from jobs.expressions.nodes import UnsupportedArgumentsError, require

_LINE_TERMINATORS = "\\n\\r\x85\u2028\u2029"
# Java's `$` also matches before a final line terminator, but not inside \r\n.
_PYTHON_LINE_END = "(?=(?:\\r\\n|(?<!\\r)\\n|[\\r\x85\u2028\u2029])?\\Z)"
_CLASSES = {"d": "0-9", "w": "0-9A-Za-z_", "s": r"\x09-\x0d\x20"}
_CONTROL_CHARACTERS = {"t": "\t", "n": "\n", "r": "\r", "f": "\f"}
_CHARACTER = r"\\u[0-9a-cA-CefEF][0-9a-fA-F]{3}|\\x[0-9a-fA-F]{2}|\\[tnrf]|\\[ -/:-@\[-`{-~]"
_LITERAL = re.compile(rf"{_CHARACTER}|[^\\\[\](){{}}.*+?^$|]")
_CLASS_MEMBER = re.compile(rf"\\([dws])|({_CHARACTER}|[^\\\[\]-])(?:-({_CHARACTER}|[^\\\[\]-]))?|(-)")
_CLASS = re.compile(r"\[(\^?)((?:\\.|[^\\\[\]])+)\]", re.DOTALL)
_GROUP_START = re.compile(r"\((?:\?(?:[:=!]|<[=!]))?")
_QUANTIFIER = re.compile(r"(?:[*+?]|\{([0-9]{1,2})(?:,[0-9]{0,2})?\})\??")


@dataclass(frozen=True)
class JavaRegex:
    python: re.Pattern[str]
    re2: str | None
    """None if the pattern needs a feature that RE2 lacks. Group N is named gN."""
    can_match_empty: bool
    has_anchor: bool
    can_backtrack_deeply: bool
    """Whether Python can take more than cubic time: the pattern repeats a group, or has over two repetitions."""

    def get_re2(self, strings: pa.Array) -> str | None:
        """Return the RE2 pattern, unless RE2's `$` differs from Java's on `strings`."""
        has_line_end = self.re2 and r"\z" in self.re2
        if has_line_end and pc.match_substring_regex(strings, rf"[{_LINE_TERMINATORS}]\z").true_count:
            return None
        return self.re2


def translate_regex(pattern: str) -> JavaRegex:
    """Raises UnsupportedArgumentsError if `pattern` is invalid or outside the subset."""
    ignores_case = pattern.startswith("(?i)")
    translator = _Translator(pattern.removeprefix("(?i)"))
    can_match_empty = translator.translate_alternatives()
    translator.check_syntax(translator.offset == len(translator.pattern))
    try:
        python = re.compile(translator.output.replace(r"\z", _PYTHON_LINE_END), re.ASCII | re.IGNORECASE * ignores_case)
    except re.error as error:
        raise UnsupportedArgumentsError(f"the regular expression is not supported ({error.msg})") from None
    re2 = None if ignores_case or translator.has_lookaround else translator.output
    if re2 is not None:
        try:
            pc.match_substring_regex(pa.array([""]), re2)
        except pa.ArrowInvalid:  # RE2 limits the size of nested repetitions.
            re2 = None
    can_backtrack_deeply = translator.has_repeated_group or translator.repetition_count > 2
    return JavaRegex(python, re2, can_match_empty, translator.has_anchor, can_backtrack_deeply)


def escape_character(character: str) -> str:
    """Return syntax that matches `character` in both Python and RE2, inside or outside a class."""
    return character if character.isalnum() or not character.isascii() else f"\\x{ord(character):02x}"


def parse_literal(pattern: str) -> str | None:
    """Return the only string that `pattern` matches, or None if it has any operator."""
    tokens = _LITERAL.findall(pattern)
    return "".join(map(_decode_character, tokens)) if "".join(tokens) == pattern else None


def _decode_character(token: str) -> str:
    return chr(int(token[2:], 16)) if len(token) > 2 else _CONTROL_CHARACTERS.get(token[1:], token[-1])


class _Translator:
    """A recursive-descent parser. Each `translate_` method returns whether what it read can match the empty string."""

    def __init__(self, pattern: str) -> None:
        self.pattern, self.offset, self.output = pattern, 0, ""
        self.has_lookaround = self.has_anchor = self.has_repeated_group = False
        self._group_count = self.repetition_count = 0

    def check_syntax(self, is_supported: object) -> None:
        require(is_supported, f"the regular expression is not supported at offset {self.offset}")

    def _read_token(self, syntax: re.Pattern[str] | str) -> re.Match[str] | None:
        if match := re.compile(syntax).match(self.pattern, self.offset):
            self.offset = match.end()
        return match

    def translate_alternatives(self) -> bool:
        can_be_empty = True
        while self.offset < len(self.pattern) and self.pattern[self.offset] not in "|)":
            can_be_empty &= self._translate_repetition()
        if self._read_token(r"\|"):
            self.output += "|"
            can_be_empty |= self.translate_alternatives()
        return can_be_empty

    def _translate_repetition(self) -> bool:
        first_group_count = self._group_count
        can_be_empty = self._translate_atom()
        if not (quantifier := self._read_token(_QUANTIFIER)):
            return can_be_empty
        # The engines differ in the repetition of an empty match, and in what a repeated group captures.
        self.check_syntax(not can_be_empty and (quantifier[0][0] == "?" or self._group_count == first_group_count))
        self.check_syntax(not re.search(r"[{,]0[0-9]", quantifier[0]))
        if quantifier[0][0] != "?":
            self.repetition_count += 1
            self.has_repeated_group |= self.output.endswith(")")
        self.output += quantifier[0]
        return quantifier[0][0] in "*?" or quantifier[1] == "0"

    def _translate_atom(self) -> bool:
        if match := self._read_token(_GROUP_START):
            return self._translate_group(match[0])
        if match := self._read_token("[$^]"):
            self.output += r"\A" if match[0] == "^" else r"\z"
            self.has_anchor = True
            return True
        if match := self._read_token(_LITERAL):
            self.output += escape_character(_decode_character(match[0]))
        elif match := self._read_token(r"\\([dwsDWS])"):
            self.output += f"[{'^' * match[1].isupper()}{_CLASSES[match[1].lower()]}]"
        elif match := self._read_token(_CLASS):
            self.output += f"[{match[1]}{self._translate_class_members(match[2])}]"
        else:
            self.check_syntax(self._read_token(r"\."))
            self.output += f"[^{_LINE_TERMINATORS}]"
        return False

    def _translate_group(self, opening: str) -> bool:
        is_lookaround = opening not in ("(", "(?:")
        self.has_lookaround |= is_lookaround
        self._group_count += opening == "("
        self.output += f"(?P<g{self._group_count}>" if opening == "(" else opening
        first_group_count, body_offset = self._group_count, len(self.output)
        can_be_empty = self.translate_alternatives()
        self.check_syntax(self._read_token(r"\)") and not (is_lookaround and self._group_count > first_group_count))
        # Java measures a lookbehind in UTF-16 units.
        body = self.output[body_offset:]
        self.check_syntax("<" not in opening or (body.isascii() and "[^" not in body))
        self.output += ")"
        return can_be_empty or is_lookaround

    def _translate_class_members(self, members: str) -> str:
        matches = list(_CLASS_MEMBER.finditer(members))
        self.check_syntax("".join(match[0] for match in matches) == members and "&&" not in members and members != "^")
        self.check_syntax(not any(match[4] for match in matches[1:-1]) and not members.startswith("--"))
        output = ""
        for match in matches:
            bounds = (escape_character(_decode_character(token)) for token in match.group(2, 3, 4) if token)
            output += _CLASSES[match[1]] if match[1] else "-".join(bounds)
        return output
