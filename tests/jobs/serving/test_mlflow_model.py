"""A registered version as an MLflow model, in this process and through `mlflow models serve`."""

import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import mlflow
import numpy as np
import pandas as pd
import pytest
import requests
import yaml
from mlflow.exceptions import MlflowException

from tests.commands import run_clickmill
from tests.shop import get_date, make_impressions

MODEL_URI = "models:/shop@champion"
LARGE_ID = 2**62 + 1  # float64 cannot represent it.
SERVER_TIMEOUT_SECONDS = 300
SPEC = """
tables:
  shown:
    path: shown-*.parquet
    columns: {view: string, at: timestamp, user: long, ad: long, slot: int, age: int, topics: array<string>, click: int}
  ads: {path: ads.parquet, key: ad, columns: {ad: long, price: double}}
impressions: {from: shown, join: [ads], key: [view, ad], time: at, user: user, item: ad, page: view, label: click,
  predict: slot < 3}
history: {refresh: 1d}
features:
  user_id: {category: user}
  ad_id: {category: ad}
  age: {category: age}
  topics: {tags: topics}
  price: {number: price}
  hour: {category: hour(at)}
  ad_ctr: {feedback: ad, in_page: true}
model: {name: lr}
train: {epochs: 2, batch_size: 256, learning_rate: 0.05, precision: fp32}
"""


def make_rows(day_index, page_count=300):
    rows = make_impressions(day_index, page_count).reset_index(drop=True)
    return rows.assign(
        user=rows["user"] + LARGE_ID,
        age=(rows["user"] % 5).astype("Int32").mask(rows["user"] % 3 == 0),
        topics=[None if ad % 5 == 0 else ["a", "b", "c"][: ad % 4] for ad in rows["ad"]],
    )


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A store with a champion, the next day's `rows`, and their `expected` scores from `clickmill score`."""
    directory = tmp_path_factory.mktemp("mlflow")
    data_directory, store, rows = directory / "data", directory / "the store", make_rows(2, 12)
    data_directory.mkdir()
    (directory / "shop.yaml").write_text(SPEC)
    pd.DataFrame({"ad": range(30), "price": np.arange(30.0)}).to_parquet(data_directory / "ads.parquet")
    for day_index in range(2):
        make_rows(day_index).to_parquet(data_directory / f"shown-{day_index}.parquet")
    arguments = [directory / "shop.yaml", "--data", data_directory, "--store", store]
    assert run_clickmill("refresh", *arguments, "--date", get_date(1), "--json").json["promoted"]
    rows.to_parquet(directory / "rows.parquet")
    paths = ["--input", directory / "rows.parquet", "--output", directory / "scores.parquet"]
    assert run_clickmill("score", *arguments, *paths).text
    expected = rows.merge(pd.read_parquet(directory / "scores.parquet"), how="left")["score"].to_numpy()
    assert np.isnan(expected).sum() == len(rows) // 3
    return SimpleNamespace(store=store, tracking_uri=f"sqlite:///{store}/mlflow.db", rows=rows, expected=expected)


@pytest.fixture(scope="module")
def model(project):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", project.tracking_uri)
        return mlflow.pyfunc.load_model(MODEL_URI)


@pytest.fixture
def server_url(project):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    environment = os.environ | {
        "MLFLOW_TRACKING_URI": project.tracking_uri,
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    command = shlex.split(f"mlflow models serve -m {MODEL_URI} --env-manager local --port {port}")
    with subprocess.Popen(command, env=environment, start_new_session=True) as process:
        try:
            wait_until_listening(process, port)
            yield f"http://127.0.0.1:{port}/invocations"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def wait_until_listening(process, port):
    deadline = time.monotonic() + SERVER_TIMEOUT_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with socket.socket() as client:
            if client.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.1)
    pytest.fail(f"The server did not start. Its exit status is {process.returncode}.")


def assert_scores_equal(actual, expected):
    np.testing.assert_allclose(np.array(actual, dtype=float), expected, rtol=0, atol=1e-5)


def get_epoch_seconds(rows):
    return rows["at"].astype("datetime64[s]").astype("int64")


INPUT_CONVERSIONS = {
    "with the label": lambda rows: rows,
    "NaN for a missing integer": lambda rows: rows.astype({"age": float}),
    "None for a missing integer": lambda rows: rows.assign(age=rows["age"].to_numpy(object, na_value=None)),
    "time zone": lambda rows: rows.assign(at=rows["at"].dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")),
    "epoch seconds": lambda rows: rows.assign(at=get_epoch_seconds(rows)),
    "strings": lambda rows: rows.astype({"at": str, "user": str}),
    "categorical": lambda rows: rows.astype({"view": "category", "ad": "category"}),
    "Arrow types": lambda rows: rows.convert_dtypes(dtype_backend="pyarrow"),
    "NumPy lists": lambda rows: rows.assign(
        topics=rows["topics"].map(lambda tags: np.array(tags, object), na_action="ignore")
    ),
    "NaN for a missing list": lambda rows: rows.assign(topics=rows["topics"].fillna(np.nan)),
    "repeated index": lambda rows: rows.set_index("slot", drop=False),
    "joined column": lambda rows: rows.assign(price=rows["ad"]),
    "dict": lambda rows: rows.to_dict("list"),
}


@pytest.mark.parametrize("conversion", INPUT_CONVERSIONS)
def test_scores_equal_batch_scores(conversion, model, project):
    assert_scores_equal(model.predict(INPUT_CONVERSIONS[conversion](project.rows)), project.expected)


def test_optional_column_replaces_the_lookup(model, project):
    assert not np.allclose(model.predict(project.rows.assign(price=0.0)), project.expected, equal_nan=True)


def test_large_id_that_was_rounded_to_a_float_is_rejected(model, project):
    rows = project.rows.astype({"user": object})
    rows.loc[:2, "user"] = None
    with pytest.raises(MlflowException, match="user"):
        model.predict(rows)


def test_model_has_a_signature_and_no_pickle(model, project):
    inputs = model.metadata.get_input_schema()
    assert {"view", "at", "user", "ad", "slot", "age", "topics"} == set(inputs.required_input_names())
    assert inputs.optional_input_names() == ["price"]
    assert model.metadata.metadata["column_types"]["topics"] == "array<string>"
    (mlmodel_file,) = project.store.rglob("MLmodel")
    assert yaml.safe_load(mlmodel_file.read_text())["flavors"].keys() == {"python_function"}
    paths = [path for path in mlmodel_file.parent.rglob("*") if path.is_file()]
    pickle_headers = tuple(bytes([0x80, protocol, 0x95]) for protocol in (4, 5))
    assert not [
        path for path in paths if path.suffix in (".pkl", ".pt") or path.read_bytes().startswith(pickle_headers)
    ]


def test_mlflow_server_scores_and_reports_bad_requests(server_url, project):
    def post(**body):
        return requests.post(server_url, json=body, timeout=SERVER_TIMEOUT_SECONDS)

    rows = project.rows.assign(age=project.rows["age"].to_numpy(object, na_value=None))
    iso_rows, epoch_rows = rows.assign(at=rows["at"].dt.strftime("%FT%TZ")), rows.assign(at=get_epoch_seconds(rows))
    for body in (
        {"dataframe_records": iso_rows.to_dict("records")},
        {"dataframe_split": epoch_rows.to_dict("split", index=False)},
        {"inputs": iso_rows.to_dict("list")},
    ):
        response = post(**body)
        assert response.status_code == 200, response.text
        assert "NaN" not in response.text
        assert_scores_equal(response.json()["predictions"], project.expected)

    stale_records = rows.assign(at=f"{get_date(9)}T00:00:00Z").to_dict("records")
    response = post(dataframe_records=stale_records)
    assert response.status_code == 400
    assert "allow_stale" in response.json()["message"]
    assert post(dataframe_records=stale_records, params={"allow_stale": True}).status_code == 200
