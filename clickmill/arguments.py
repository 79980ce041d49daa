"""Converts the arguments of the Python API to the values that the command line passes to a workflow."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime
from enum import StrEnum
from typing import Any

from schemas.errors import UserError, format_suggestion
lazy from jobs.analysis.comparison.experiments import format_overrides

type Location = str | os.PathLike[str]
"""A local path or an s3:// URL."""
type Day = str | date
"""A day in UTC. A string has the form 2024-03-05."""
type Overrides = Mapping[str, Any] | Sequence[str]
"""Values by dotted spec key, or `KEY=YAML` strings as for `--set`."""


def parse_day(day: Day, parameter: str) -> date:
    if isinstance(day, datetime):
        return (day.astimezone(UTC) if day.tzinfo else day).date()
    if isinstance(day, date):
        return day
    with suppress(TypeError, ValueError):
        return date.fromisoformat(day)
    raise UserError(f"{parameter} is {day!r}. Pass a date, or a string such as '2024-03-05'.")


def parse_optional_day(day: Day | None, parameter: str) -> date | None:
    return None if day is None else parse_day(day, parameter)


def parse_choice[Choice: StrEnum](choices: type[Choice], value: str, parameter: str) -> Choice:
    if value not in choices:
        raise UserError(f"{parameter} is {value!r}. {format_suggestion(str(value), choices)}")
    return choices(value)


def parse_overrides(overrides: Overrides) -> list[str]:
    return format_overrides(overrides) if isinstance(overrides, Mapping) else to_list(overrides)


def to_list(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def to_optional_path(location: Location | None) -> str | None:
    return None if location is None else os.fspath(location)
