"""Base classes for configuration sections and for versioned JSON records."""

import hashlib
import json
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from schemas.errors import UserError, format_suggestion

# A list of names. A single string is accepted as a one-element list.
NameList = Annotated[
    list[str],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value, json_schema_input_type=str | list[str]),
]


class StrictConfig(BaseModel):
    """An immutable configuration section that rejects unknown keys.

    The docstring under a field is its description in the JSON Schema and in `clickmill models`.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, dict) and cls.model_config["extra"] == "forbid":
            valid_keys = [field.alias or name for name, field in cls.model_fields.items()]
            for key in values:
                if key not in valid_keys:
                    raise ValueError(f"unknown key '{key}'. {format_suggestion(str(key), valid_keys)}")
        return values

    @classmethod
    def from_dict(cls, values: Any, source_name: str, context: object = None) -> Self:
        """Validate user-supplied `values`. `context` is passed to the validators.

        Raises UserError with the first validation error, as `source_name: key.path: message`.
        """
        try:
            return cls.model_validate(values, context=context)
        except ValidationError as error:
            first_error = error.errors()[0]
            # A union's tag, such as <category>, is not a key that the user wrote.
            key_path = ".".join(str(key) for key in first_error["loc"] if not str(key).startswith("<"))
            message = first_error["msg"].removeprefix("Value error, ").replace("Field required", "this key is required")
            raise UserError(": ".join(filter(None, [source_name, key_path, message]))) from None


class VersionedRecord(BaseModel):
    """A record that is stored as JSON with a `format` version.

    Unknown keys are ignored, so a renamed field needs a new `FORMAT_VERSION` and a step in `migrate_fields`.
    """

    model_config = ConfigDict(defer_build=True)

    FORMAT_VERSION: ClassVar[int] = 1

    def to_json(self) -> bytes:
        return json.dumps({"format": self.FORMAT_VERSION, **self.model_dump(mode="json", by_alias=True)}).encode()

    @classmethod
    def from_json(cls, content: bytes, source_name: str) -> Self:
        """Parse and migrate a record. Raises UserError, naming `source_name`, if its format is unsupported."""
        record = json.loads(content)
        stored_format = record.pop("format", None)
        if stored_format not in range(1, cls.FORMAT_VERSION + 1):
            raise UserError(
                f"{source_name} has format {stored_format}, but this version of Clickmill supports formats up to "
                f"{cls.FORMAT_VERSION}. Upgrade Clickmill."
            )
        return cls.model_validate(cls.migrate_fields(record, stored_format))

    @classmethod
    def migrate_fields(cls, record: dict[str, Any], stored_format: int) -> dict[str, Any]:
        """Convert the fields of a record that was written in `stored_format` to the current format."""
        return record


def compute_config_hash(config: Any) -> str:
    """Hash a JSON-serializable value to 16 hex digits. The hash is stable across releases and ignores key order."""
    return hashlib.sha256(json.dumps(config, sort_keys=True, default=str).encode()).hexdigest()[:16]
