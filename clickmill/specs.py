"""Spec inference, as in `clickmill init`."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from clickmill.arguments import Location, to_list
from jobs.dataframes.conversion import DataFrame
from jobs.dataframes.staging import write_frame
from jobs.spec_inference import draft
from jobs.spec_inference.roles import InferenceOptions
from schemas.errors import UserError
from schemas.loading import parse_yaml


@dataclass(frozen=True)
class InferredSpec:
    yaml: str
    """The text of a spec file, with comments on what was inferred."""

    def __repr__(self) -> str:
        return self.yaml

    def to_dict(self) -> dict[str, Any]:
        """Return the spec's keys, which `Project` accepts."""
        return parse_yaml(self.yaml, "The inferred spec")


def infer_spec(
    data: Location | Mapping[str, DataFrame],
    *,
    label: str | None = None,
    table: str | None = None,
    clicks: str | None = None,
    time: str | None = None,
    time_format: str | None = None,
    user: str | None = None,
    item: str | None = None,
    page: str | None = None,
    key: str | Sequence[str] = (),
) -> InferredSpec:
    """Infer a spec from a directory of raw files, or from in-memory DataFrames by table name.

    The keyword arguments override the inferred roles, like the options of `clickmill init`.
    """
    options = InferenceOptions(label, table, clicks, time, time_format, user, item, page, tuple(to_list(key)))
    if not isinstance(data, Mapping):
        return InferredSpec(draft.infer_spec(os.fspath(data), options))
    with tempfile.TemporaryDirectory(prefix="clickmill-") as directory:
        for name, frame in data.items():
            if not name.isidentifier():
                raise UserError(f"data: the table name {name!r} must consist of letters, digits and underscores.")
            write_frame(frame, f"{directory}/{name}", f"data['{name}']")
        return InferredSpec(draft.infer_spec(directory, options))
