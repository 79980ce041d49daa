"""MLflow's `python_function` flavor for a bundle: the files that make it an MLflow model, and their loader.

Stored `MLmodel` files name this module, so it cannot be renamed.
"""

import json
import os
import platform
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

import numpy as np
import yaml
lazy import pandas as pd
lazy from mlflow.artifacts import download_artifacts
lazy from mlflow.exceptions import MlflowException

from ctr_models.common import files
from jobs.registry.sources import BUNDLE_CONFIG_KEY, MLMODEL_FILE, REQUIREMENTS_FILE
from jobs.serving.export_record import InputColumn, load_export_record
from schemas.errors import UserError
lazy from jobs.serving.ranker import Ranker

# In the bundle's directory.
EXPORT_DIRECTORY = "export"
_ERROR_FILE = "export-error.txt"  # The reason why the bundle has no export.
MLFLOW_MODEL_PATHS = (MLMODEL_FILE, REQUIREMENTS_FILE, EXPORT_DIRECTORY, _ERROR_FILE)

_SERVING_VARIABLE = "_MLFLOW_IS_IN_SERVING_ENVIRONMENT"  # Set by MLflow's scoring server.


class RankerModel:
    """The implementation behind MLflow's `PyFuncModel`."""

    def __init__(self, ranker: Ranker) -> None:
        self._ranker = ranker

    def get_raw_model(self) -> Ranker:
        return self._ranker

    def predict(self, rows: pd.DataFrame, params: Mapping[str, Any]) -> np.ndarray:
        """Return the click probabilities [N] of N raw `rows`, which contain complete pages."""
        try:
            scores = self._ranker.score_pages(rows, allow_stale=params["allow_stale"])
        except UserError as error:
            # The scoring server hides the message of any other exception.
            raise MlflowException.invalid_parameter_value(str(error)) from error
        # NaN is not valid JSON. The server writes a masked value as null.
        return np.ma.masked_invalid(scores) if os.environ.get(_SERVING_VARIABLE) else scores


def _load_pyfunc(path: str, model_config: Mapping[str, str] | None = None) -> RankerModel:
    """MLflow's entry point. `path` is the bundle, or has only an `MLmodel` file whose `model_config` names it."""
    bundle = (model_config or {}).get(BUNDLE_CONFIG_KEY, path)
    if "://" in bundle:  # The store has moved to S3 since the version was registered.
        bundle = download_artifacts(bundle)
    if files.exists(f"{bundle}/{_ERROR_FILE}"):
        raise UserError(f"This version cannot be served: {files.read_bytes(f'{bundle}/{_ERROR_FILE}').decode()}")
    return RankerModel(Ranker.load(f"{bundle}/{EXPORT_DIRECTORY}"))


def is_mlflow_model(bundle: str) -> bool:
    """Whether `bundle` has an `MLmodel` file and an export."""
    return files.exists(f"{bundle}/{MLMODEL_FILE}") and not files.exists(f"{bundle}/{_ERROR_FILE}")


def write_mlflow_model(bundle: str) -> None:
    """Describe the export in `bundle` as an MLflow model."""
    _write_model_files(bundle, load_export_record(f"{bundle}/{EXPORT_DIRECTORY}").input_columns)
    files.remove_path(f"{bundle}/{_ERROR_FILE}")


def write_unservable_model(bundle: str, reason: str) -> None:
    """Make `bundle` an MLflow model whose loader raises `reason`."""
    _write_if_changed(f"{bundle}/{_ERROR_FILE}", reason)
    _write_model_files(bundle, [])


def _write_model_files(bundle: str, columns: Sequence[InputColumn]) -> None:
    # `mlflow.models.Model` would cost seconds of imports in every refresh, and write a new UUID each time.
    flavor = {"loader_module": __name__, "python_version": platform.python_version()}
    model: dict[str, Any] = {"flavors": {"python_function": flavor}}
    if columns:
        model["signature"] = _make_signature(columns)
        model["metadata"] = {"column_types": {column.name: column.type for column in columns}}
    _write_if_changed(f"{bundle}/{REQUIREMENTS_FILE}", f"clickmill>={version('clickmill')}\n")
    _write_if_changed(f"{bundle}/{MLMODEL_FILE}", yaml.safe_dump(model, sort_keys=False))


def _make_signature(columns: Sequence[InputColumn]) -> dict[str, str]:
    """Declare each column as `any`, so that MLflow checks only its presence and the Ranker parses its values.

    MLflow's own types reject missing integers, int64 values for an `integer`, integers for a `double` and time zones,
    and read an epoch number as nanoseconds.
    """
    schemas = {
        "inputs": [{"type": "any", "name": column.name, "required": column.is_required} for column in columns],
        "outputs": [{"type": "tensor", "tensor-spec": {"dtype": "float64", "shape": [-1]}}],
        "params": [{"type": "boolean", "name": "allow_stale", "default": False, "shape": None}],
    }
    return {name: json.dumps(schema) for name, schema in schemas.items()}


def _write_if_changed(location: str, text: str) -> None:
    if not files.exists(location) or files.read_bytes(location) != text.encode():
        files.write_bytes(location, text.encode())
