"""Renders a draft spec as YAML with comments."""

import io
import re
import sys
from typing import Any

from ruamel.yaml import YAML, CommentedMap, RoundTripRepresenter, ScalarNode

from schemas.loading import parse_yaml

KeyPath = tuple[str, ...]
_MAX_FLOW_WIDTH = 110


class _SpecRepresenter(RoundTripRepresenter):
    def represent_scalar(self, tag: Any, value: Any, style: Any = None, anchor: Any = None) -> ScalarNode:
        """Quote all but simple strings. ruamel.yaml quotes for YAML 1.2, but specs are loaded as YAML 1.1."""
        is_simple = re.fullmatch(r"(?!\d{4}-)\w[\w./*<>=-]*", value) and parse_yaml(value, "") == value
        return super().represent_scalar(tag, value, '"' if tag.endswith(":str") and not is_simple else style, anchor)


def render_yaml(
    raw_spec: dict[str, Any], header: list[str], key_comments: dict[KeyPath, str], footers: dict[str, list[str]]
) -> str:
    """Render `raw_spec` with a blank line between its sections.

    Args:
        header: The comment lines at the start of the document.
        key_comments: End-of-line comments, by key path.
        footers: The comment lines at the end of each section, by top-level key.
    """
    lines = [_format_comment(text) for text in header]
    for key, section in raw_spec.items():
        lines += ["", _dump_yaml(_to_block_mapping({key: section}, (), key_comments))]
        lines += [f"  {_format_comment(text)}" for text in footers.get(key, ())]
    return "\n".join(lines)


def _format_comment(text: str) -> str:
    """Replace non-printable characters, so that a line break in a column or file name cannot end the comment."""
    return "# " + "".join(character if character.isprintable() else " " for character in text)


def _dump_yaml(mapping: dict[str, Any]) -> str:
    """Dump without line wrapping, in flow style unless a mapping specifies block style."""
    yaml, stream = YAML(), io.StringIO()
    yaml.Representer, yaml.default_flow_style, yaml.width = _SpecRepresenter, True, sys.maxsize
    yaml.dump(mapping, stream)
    return stream.getvalue().removesuffix("\n")


def _to_block_mapping(mapping: dict[str, Any], path: KeyPath, key_comments: dict[KeyPath, str]) -> CommentedMap:
    """Use block style for sections, tables and mappings that do not fit on one line."""
    block = CommentedMap(mapping)
    block.fa.set_block_style()
    for key, value in mapping.items():
        line_width = 2 * len(path) + len(_dump_yaml({key: value})) - len("{}")
        if isinstance(value, dict) and (path in ((), ("tables",)) or line_width > _MAX_FLOW_WIDTH):
            block[key] = _to_block_mapping(value, (*path, key), key_comments)
        if comment := key_comments.get((*path, key)):
            block.yaml_add_eol_comment(comment, key)
    return block
