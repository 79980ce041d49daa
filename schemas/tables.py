"""The `tables` section of a spec: the location, columns and reader options of each raw table."""

import codecs
import re
import zoneinfo
from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from schemas.base import NameList, StrictConfig
from schemas.errors import format_suggestion
from schemas.reserved_names import INGESTION_COLUMNS

ColumnType = Literal[
    "int", "long", "double", "string", "boolean", "timestamp",
    "array<int>", "array<long>", "array<double>", "array<string>",
]  # fmt: skip

MICROSECONDS_BY_EPOCH_FORMAT = {"epoch_s": 10**6, "epoch_ms": 10**3, "epoch_us": 1}


def is_string_comparison(left_type: str, right_type: str) -> bool:
    """Whether join keys of these column types are cast to strings before they are compared.

    A string and a number are not compared as floats, which cannot represent every 64-bit id.
    """
    return "string" in (left_type, right_type)


def _is_strptime_pattern(pattern: str) -> bool:
    """Whether `pattern` has at least one directive, and none that is unknown or repeated."""
    directives = re.findall("%(.?)", pattern.replace("%%", ""))
    return 0 < len(directives) == len(set(directives) & set("aAbBcdfGHIjmMpSuUVwWxXyYzZ"))


class TableConfig(StrictConfig):
    path: str
    """A file, directory or glob, relative to `--data`. A text file may have the additional suffix `.gz`."""
    columns: dict[str, ColumnType] = Field(min_length=1)
    """The type of each column to read, by header name. Other columns of the file are ignored."""
    key: NameList = []
    """The primary key of a joined table."""
    time: str | None = None
    """The timestamp column of an event table or a click table."""
    valid_from: str | None = None
    """The timestamp column of an as-of join: an impression matches the latest row that is valid at its time."""
    optional: bool = False
    """Treat the table as empty if no file matches `path`."""
    row_number: str | None = None
    """Adds a column of this name with the 1-based row number."""
    explode: dict[str, str] = {}
    """Maps a new column to a list column. Each row becomes one row per element; multiple lists are zipped."""
    element_number: str | None = None
    """With `explode`: adds a column of this name with the element's 1-based index in its list."""
    derive: dict[str, str] = {}
    """Maps a new column to a Spark SQL expression over the row and `_file`, the file's path relative to `--data`."""

    header: bool = True
    """Whether text files have a header row. If false, `columns` must list all of the file's columns in order."""
    separator: str | None = None
    """The field delimiter of a text file. Default: tab, comma, semicolon or pipe, detected from the header."""
    encoding: str = "utf-8"
    """The character encoding of a text file, such as cp1251 or utf-16."""
    null_values: NameList = []
    """Strings that are read as null, in addition to the empty string."""
    list_separator: str = Field(default=",", min_length=1)
    """The element delimiter of a list that is stored as a string."""
    decimal: Literal[".", ","] | None = None
    """The decimal separator. Required only if the values are ambiguous, such as 1,234."""
    time_format: str | dict[str, str] | None = None
    """A strptime pattern such as `%d/%m/%Y %H:%M`, or epoch_s, epoch_ms or epoch_us; or a mapping by column."""
    time_zone: str = "UTC"
    """The time zone of timestamps without a UTC offset, such as Europe/Berlin."""
    max_unreadable: float = Field(default=0.01, ge=0, le=1)
    """The maximum fraction of input rows that may be rejected as unreadable."""

    @field_validator("path")
    @classmethod
    def _validate_path(cls, path: str) -> str:
        if "://" in path or path.startswith("/"):
            raise ValueError("the path must be relative to --data, which may be a directory or a URL.")
        return path

    @field_validator("separator")
    @classmethod
    def _validate_separator(cls, separator: str | None) -> str | None:
        if separator is not None and (len(separator) != 1 or not separator.isascii() or separator in '\0\r\n"'):
            raise ValueError('expected one ASCII character, such as ";" or, in double quotes, "\\t".')
        return separator

    @field_validator("encoding")
    @classmethod
    def _normalize_encoding(cls, name: str) -> str:
        try:
            "a".encode(name)  # Rejects codecs that are not text encodings, such as hex.
            return codecs.lookup(name).name
        except LookupError:
            raise ValueError(f"'{name}' is not an encoding. Use a name such as utf-8, utf-16 or cp1252.") from None

    @field_validator("time_zone")
    @classmethod
    def _validate_time_zone(cls, name: str) -> str:
        try:
            return zoneinfo.ZoneInfo(name).key
        except (KeyError, ValueError, OSError):
            raise ValueError(f"'{name}' is not a time zone. Use a name such as UTC or Europe/Berlin.") from None

    @model_validator(mode="after")
    def _validate_column_references(self) -> Self:
        list_columns = [name for name, column_type in self.columns.items() if column_type.startswith("array")]
        for name in self.explode.values():
            if name not in list_columns:
                raise ValueError(f"explode: '{name}' is not a list column. {format_suggestion(name, list_columns)}")
        if self.element_number and not self.explode:
            raise ValueError("`element_number` requires `explode`.")

        used_names = set(INGESTION_COLUMNS)
        new_derived_names = [name for name in self.derive if name not in self.input_column_names]
        for name in [*self.input_column_names, *new_derived_names]:
            if name.lower() in used_names:
                raise ValueError(f"the column name '{name}' is already in use (names are case-insensitive). Rename it.")
            used_names.add(name.lower())

        for name in self.time_format if isinstance(self.time_format, dict) else ():
            if name not in self.columns:
                raise ValueError(f"time_format: '{name}' is not a column. {format_suggestion(name, self.columns)}")
        for pattern in filter(None, map(self.get_time_format, self.columns)):
            if pattern not in MICROSECONDS_BY_EPOCH_FORMAT and not _is_strptime_pattern(pattern):
                raise ValueError(
                    f"time_format: '{pattern}' is invalid. "
                    "Use a strptime pattern such as '%d/%m/%Y %H:%M', or epoch_s, epoch_ms or epoch_us."
                )
        return self

    def get_time_format(self, column: str) -> str | None:
        return self.time_format.get(column) if isinstance(self.time_format, dict) else self.time_format

    @property
    def input_column_names(self) -> list[str]:
        """The columns that exist before `derive` is applied."""
        return [*self.columns, *filter(None, [self.row_number, self.element_number]), *self.explode]

    @property
    def column_names(self) -> list[str]:
        """The columns of the ingested table. An exploded list column is not stored."""
        stored_inputs = [name for name in self.input_column_names if name not in self.explode.values()]
        return list(dict.fromkeys([*stored_inputs, *self.derive]))
