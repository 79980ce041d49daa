"""Loading and saving of versioned JSON records."""

from ctr_models.common import files
from schemas.base import VersionedRecord


def load_record[Record: VersionedRecord](record_type: type[Record], location: str) -> Record:
    """Raise FileNotFoundError if `location` does not exist, and UserError if its format version is unknown."""
    return record_type.from_json(files.read_bytes(location), location)


def load_optional_record[Record: VersionedRecord](record_type: type[Record], location: str) -> Record | None:
    """Return None if `location` does not exist."""
    return load_record(record_type, location) if files.exists(location) else None


def load_record_or_default[Record: VersionedRecord](record_type: type[Record], location: str) -> Record:
    """Return a record with default field values if `location` does not exist."""
    return load_optional_record(record_type, location) or record_type()


def save_record(location: str, record: VersionedRecord) -> None:
    """Write `record` atomically."""
    files.write_bytes(location, record.to_json())
