import os

import pyarrow as pa
import pytest

from ctr_models.common import files
from jobs.storage.delta import DeltaFile, RecordedTable
from schemas.base import VersionedRecord
from schemas.errors import UserError


class ExampleRecord(VersionedRecord):
    text: str


@pytest.mark.parametrize("variable", ["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"])
def test_delta_table_on_s3_needs_only_the_standard_variables(s3, monkeypatch, variable):
    endpoint = os.environ["AWS_ENDPOINT_URL"]
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setenv(variable, endpoint)
    table = RecordedTable(files.normalize_location(f"s3a://{s3.bucket}/table/"), ExampleRecord)
    rows = pa.table({"id": [1, 2]})
    for name in ("first", "second"):
        size = files.write_parquet(f"{table.path}/{name}.parquet", rows)
        table.commit(rows.schema, [DeltaFile(f"{name}.parquet", size, 2)], ExampleRecord(text=name), None)
    assert table.load_latest() == (1, ExampleRecord(text="second"))
    assert [table.list_data_files(version) for version in (0, 1)] == [{"first.parquet"}, {"second.parquet"}]
    files.remove_path(table.path)
    assert not files.list_files(table.path)


def test_atomic_output_on_s3_leaves_no_temporary_object(s3):
    with files.open_atomic_output(f"{s3.url}/scores/output") as file:
        file.write(b"complete")
    with pytest.raises(TypeError), files.open_atomic_output(f"{s3.url}/scores/output") as file:
        file.writelines([b"partial", None])
    assert list(files.list_files(s3.url)) == ["scores/output"]
    assert files.read_bytes(f"{s3.url}/scores/output") == b"complete"


def test_rejected_credentials_raise_a_user_error(s3):
    s3.intercept = lambda environ: "403 Forbidden"
    with pytest.raises(UserError, match=rf"Cannot use {s3.url}/store.*credentials"):
        files.list_files(f"{s3.url}/store")
