"""Detection of damaged bundle files. The checksums guard against accidents, not against deliberate changes."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

import safetensors
import xxhash

from ctr_models.common import files
from schemas.errors import UserError

_READ_BLOCK_BYTES = 1 << 24
_RECORD_CHECKSUM_KEY = "record_checksum"


def make_damage_error(location: str, reason: str) -> UserError:
    return UserError(f"{location} {reason}. Copy the complete bundle, or delete its directory and train again.")


def compute_checksum(location: str) -> str:
    """Return the file's XXH3-128 digest."""
    filesystem, path = files.resolve_location(location)
    with filesystem.open_input_stream(path, compression=None, buffer_size=_READ_BLOCK_BYTES) as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]


def verify_files(directory: str, names: Iterable[str], checksums: Mapping[str, str]) -> None:
    """Raise `UserError` for the first missing or damaged file. A file without a checksum must parse."""
    for name in names:
        location = f"{directory}/{name}"
        if not files.exists(location):
            raise make_damage_error(location, "is missing")
        if name not in checksums:
            _verify_syntax(location)
        elif compute_checksum(location) != checksums[name]:
            raise make_damage_error(location, "does not match its checksum")


def _verify_syntax(location: str) -> None:
    content = files.read_bytes(location)
    if location.endswith(".json"):
        _parse_json_object(content, location)
    elif location.endswith(".safetensors"):
        try:
            safetensors.deserialize(content)
        except safetensors.SafetensorError as error:
            raise make_damage_error(location, f"is not a valid safetensors file ({error})") from None
    # LightGBM aborts the process on a truncated model, so it must never see one.
    elif b"\0" in content or not content.endswith(b"\nend of parameters\n\npandas_categorical:null\n"):
        raise make_damage_error(location, "is not a complete LightGBM model")


def add_record_checksum(content: bytes) -> bytes:
    """Return the JSON object `content` with a checksum of its keys and values added."""
    record = json.loads(content)
    return json.dumps(record | {_RECORD_CHECKSUM_KEY: _compute_record_checksum(record)}).encode()


def verify_record(content: bytes, location: str, format_version: int) -> None:
    """Raise `UserError` unless `content` is a JSON object that matches its checksum, if it has one.

    A record of another format version is left for its reader to reject, as its checksum may be defined differently.
    """
    record = _parse_json_object(content, location)
    expected = record.pop(_RECORD_CHECKSUM_KEY, None)
    if expected is not None and record.get("format") == format_version and expected != _compute_record_checksum(record):
        raise make_damage_error(location, "does not match its checksum")


def _compute_record_checksum(record: Mapping[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(record).encode())


def _parse_json_object(content: bytes, location: str) -> dict[str, Any]:
    try:
        parsed = json.loads(content)
    except ValueError as error:
        raise make_damage_error(location, f"is not valid JSON ({error})") from None
    if not isinstance(parsed, dict):
        raise make_damage_error(location, "is not a JSON object")
    return parsed
