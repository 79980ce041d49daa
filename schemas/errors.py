"""The exceptions that determine a command's exit status, and helpers for error messages."""

import difflib
import re
from collections.abc import Iterable, Iterator

# Arrow, Java, Rust and SQLite expose the operating system's error only in the message text.
_DISK_FULL_PATTERN = re.compile(r"No space left on device|Disk quota exceeded|database or disk is full")
DISK_FULL_MESSAGE = (
    "No space left on device. Free some space in the store or in the temporary directory (TMPDIR, SPARK_LOCAL_DIRS), "
    "and run the command again."
)


class UserError(Exception):
    """Invalid input files or configuration. The message states the cause and the fix. The exit status is 2."""


class RetryableError(Exception):
    """A transient failure, such as a dead worker or an unresponsive server. The exit status is 1."""


def get_exception_chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error`, then each exception in its `__cause__` or `__context__` chain."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def is_disk_full(error: BaseException) -> bool:
    return any(_DISK_FULL_PATTERN.search(str(cause)) for cause in get_exception_chain(error))


def format_suggestion(name: str, candidates: Iterable[str]) -> str:
    """Return a sentence that suggests the candidate closest to `name`, or lists all of them if none is close."""
    by_lowercase = {candidate.lower(): candidate for candidate in candidates}
    if matches := difflib.get_close_matches(name.lower(), by_lowercase, n=1):
        return f"Did you mean '{by_lowercase[matches[0]]}'?"
    return f"Choose from: {', '.join(by_lowercase.values())}." if by_lowercase else "There are no valid values."
