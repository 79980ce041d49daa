"""Quote handling for delimited text in which quoted fields and unescaped literal quotes may both occur.

A quote opens a quoted field only if a matching quote closes the field directly before a separator or a line ending.
Any other quote is a literal character.
"""

import re

from jobs.ingestion.casting.values import MAX_FIELD_BYTES

_LINE_ENDING = re.compile(rb"[\r\n]")


class QuoteScanner:
    """Finds row boundaries and repairs quotes in text whose fields are delimited by `separator`."""

    def __init__(self, separator: str) -> None:
        delimiters = rb"\r\n" + re.escape(separator.encode())
        opening_quote, closing_quote = rb'"(?<![^%b]")' % delimiters, rb'"(?![^%b])' % delimiters
        content = rb'(?:[^"]++|"")*+'
        if separator == "\t":
            # Content with both tabs and line breaks is far more often two rows with a literal quote each.
            content = rb'(?:(?:[^"\t]++|"")*+|(?:[^"\r\n]++|"")*+)'
        self._quoted_field = re.compile(opening_quote + content + closing_quote)
        quote_after_space = rb'(?<=%b )"' % re.escape(separator.encode())
        # Text that needs no repair: unquoted characters, quoted fields, and quotes inside an unquoted field.
        self._standard_csv = re.compile(
            rb'(?:[^"]++|%b|(?!%b)(?<=[^%b])")*+' % (self._quoted_field.pattern, quote_after_space, delimiters)
        )
        self._quoted_field_after_space = re.compile(b'"' + content + closing_quote)
        self._backslash_escaped_field = re.compile(rb'"((?:[^"\\\r\n]++|\\.)*+)' + closing_quote)
        self._unquoted_field = re.compile(rb"[^%b]*" % delimiters)

    def repair_quotes(self, text: bytes) -> bytes:
        """Return the same fields in standard CSV quoting."""
        if b'"' not in text:
            return text
        chunks, position = [], 0
        while (quote_position := _find_match_end(self._standard_csv, text, position)) < len(text):
            if text[quote_position - 1 : quote_position] == b" ":  # As in `1, "a, b"`.
                quoted_field = self._quoted_field_after_space.match(text, quote_position)
                chunks += [text[position : quote_position - 1], quoted_field[0] if quoted_field else b' "']
                position = quoted_field.end() if quoted_field else quote_position + 1
                continue
            chunks.append(text[position:quote_position])
            if escaped_field := self._backslash_escaped_field.match(text, quote_position):  # Spark's default format.
                value, position = re.sub(rb'\\(["\\])', rb"\1", escaped_field[1]), escaped_field.end()
            else:
                position = _find_match_end(self._unquoted_field, text, quote_position)
                value = text[quote_position:position]
            chunks.append(b'"' + value.replace(b'"', b'""') + b'"')
        return b"".join([*chunks, text[position:]])

    def find_next_row(self, text: bytes, position: int) -> int:
        """Return the offset of the first row after `position`.

        Quoted fields are searched only within `MAX_FIELD_BYTES` of `position`, so adjacent splits get the same result.
        """
        row_start = find_next_line(text, position)
        for field in self._quoted_field.finditer(text, max(0, position - MAX_FIELD_BYTES), position + MAX_FIELD_BYTES):
            if field.start() >= row_start:
                break
            if field.end() >= row_start:
                row_start = find_next_line(text, field.end())
        return row_start


def find_next_line(text: bytes, position: int) -> int:
    """Return the offset after the first CR or LF at or after `position`, or the length of `text`."""
    line_ending = _LINE_ENDING.search(text, position)
    return line_ending.end() if line_ending else len(text)


def _find_match_end(pattern: re.Pattern[bytes], text: bytes, position: int) -> int:
    """Return the end of the match at `position`. `pattern` must match the empty string, so that there is one."""
    return next(pattern.finditer(text, position)).end()
