"""What the commands print on standard output."""

import json
from typing import Any


def print_result(result: dict[str, Any], text: str, as_json: bool) -> None:
    """Print `result` as one JSON object if `as_json` is set, and `text` otherwise."""
    print(json.dumps(result, allow_nan=False, default=str) if as_json else text)


def describe_champion(version: int | None) -> str:
    return f"The champion is version {version}." if version else "There is no champion."
