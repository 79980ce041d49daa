"""The workflow of `schema`."""

from typing import Any

from schemas.spec import Spec


def get_spec_schema() -> dict[str, Any]:
    """Return the JSON Schema of a spec."""
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **Spec.model_json_schema()}
