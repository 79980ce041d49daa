"""Loads a spec from YAML and applies the command line's overrides."""

import re
from collections.abc import Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import yaml

from schemas.credentials import check_no_credentials
from schemas.errors import UserError
from schemas.spec import Spec

JSON_SCHEMA_PATH = Path(__file__).with_name("spec.schema.json")
_BUILTIN_DIRECTORY = Path(__file__).with_name("builtin")
_BOOLEAN_TAG = "tag:yaml.org,2002:bool"
_BOOLEAN_PATTERN = re.compile("^(?:true|false)$", re.IGNORECASE)


class _StrictYamlLoader(yaml.SafeLoader):
    """Rejects duplicate keys, and parses YAML 1.1 booleans such as `on` and `no` as strings."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen_keys = set()
        for key, _ in node.value:
            if str(key.value) in seen_keys:
                raise yaml.MarkedYAMLError(problem=f"duplicate key '{key.value}'", problem_mark=key.start_mark)
            seen_keys.add(str(key.value))
        return super().construct_mapping(node, deep)


_StrictYamlLoader.yaml_implicit_resolvers = {
    first_character: [(tag, _BOOLEAN_PATTERN if tag == _BOOLEAN_TAG else pattern) for tag, pattern in resolvers]
    for first_character, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}


def list_builtin_specs() -> list[str]:
    return sorted(file.stem for file in _BUILTIN_DIRECTORY.glob("*.yaml"))


def parse_yaml(text: str | bytes, source_name: str) -> Any:
    """Parse a YAML document. Raises UserError, naming `source_name` and the line, if it is invalid."""
    try:
        return yaml.load(text, _StrictYamlLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        # YAML parses an unquoted glob such as *.csv as an alias.
        problem = "a value that starts with * must be quoted" if "alias" in str(error.context) else error.problem
        raise UserError(f"{source_name}{line}: {problem}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{source_name} is not valid YAML in UTF-8: {' '.join(str(error).split())}") from None


def apply_override(raw_spec: dict[str, Any], assignment: str) -> None:
    """Apply a `dotted.key=YAML` assignment to `raw_spec` in place. The new value replaces the old; it is not merged."""
    key_path, equals_sign, value = assignment.partition("=")
    if not equals_sign:
        raise UserError(f"--set {assignment}: expected the form dotted.key=value.")
    *parent_keys, last_key = key_path.strip().split(".")
    section = raw_spec
    for key in parent_keys:
        child = section.get(key) or {}
        if not isinstance(child, dict):
            raise UserError(f"--set {key_path}: '{key}' is not a mapping. Set its entire value.")
        section[key] = dict(child)  # Copied, because a YAML anchor can alias one mapping under several keys.
        section = section[key]
    section[last_key] = parse_yaml(value, f"--set {key_path}")


def switch_model(raw_spec: dict[str, Any], name: str) -> None:
    """Set `model.name` in place. If the name changes, drop every other key of `model` except `features`."""
    model = raw_spec.get("model") or {}
    if isinstance(model, dict) and model.get("name") != name:
        raw_spec["model"] = {"name": name} | {key: model[key] for key in ("features",) if key in model}


def read_spec(source: str) -> dict[str, Any]:
    """Parse the built-in spec or YAML file `source`, without validating it. `name` defaults to the file's name."""
    check_no_credentials(source, "SPEC")
    file = _BUILTIN_DIRECTORY / f"{source}.yaml" if source in list_builtin_specs() else Path(source)
    if not file.is_file():
        raise UserError(f"There is no spec '{source}'. Pass a YAML file or one of: {', '.join(list_builtin_specs())}.")
    raw_spec = parse_yaml(file.read_bytes(), source)
    if not isinstance(raw_spec, dict):
        raise UserError(f"{source} is not a spec: expected a mapping with keys such as `tables` and `features`.")
    raw_spec.setdefault("name", re.sub(r"[^A-Za-z0-9]+", "-", Path(source).stem).strip("-") or "model")
    return raw_spec


def load_spec(source: str | Mapping[str, Any], overrides: Sequence[str] = (), model: str | None = None) -> Spec:
    """Load and validate a spec. Raises UserError if it is missing or invalid.

    Args:
        source: The name of a built-in spec, the path of a YAML file, or the spec's keys, which are not modified.
        overrides: `dotted.key=YAML` assignments, applied in order after `model`.
        model: A model name that replaces the spec's.
    """
    raw_spec = read_spec(source) if isinstance(source, str) else deepcopy(dict(source))
    if model:
        switch_model(raw_spec, model)
    for assignment in overrides:
        apply_override(raw_spec, assignment)
    check_no_credentials(raw_spec)
    return Spec.from_dict(raw_spec, source if isinstance(source, str) else "The spec")
