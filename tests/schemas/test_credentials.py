"""The test URLs use a scheme that no library supports, so no host is contacted even if a check is missing."""

import pytest

from ctr_models.common import files
from schemas.errors import UserError
from tests.commands import run_clickmill
from tests.schemas.specs import SHOP_SPEC_YAML, write_spec

URLS_WITH_CREDENTIALS = ["none://id:s3cret@bucket/a", "none://id:s3/s3cret@bucket", "none://bucket/a?signature=s3cret"]


@pytest.mark.parametrize("url", URLS_WITH_CREDENTIALS)
def test_url_with_credentials_is_rejected_and_not_printed(tmp_path, url):
    (tmp_path / "other").mkdir()
    spec, store = write_spec(tmp_path), tmp_path / "store"
    spec_with_url = write_spec(tmp_path / "other", SHOP_SPEC_YAML.replace("path: log.csv", f"path: '{url}'"))
    for arguments in (
        ["init", url],
        ["ingest", url, "--data", tmp_path, "--store", store],
        ["ingest", spec, "--data", url, "--store", store],
        ["ingest", spec, f"--data={url}", "--store", store],
        ["ingest", spec, "--data", tmp_path, f"--store={url}"],
        ["ingest", spec_with_url, "--data", tmp_path, "--store", store],
        ["run", spec, "--data", tmp_path, "--store", store, "--set", f"model.word_vectors={url}"],
        ["run", spec, "--data", tmp_path, "--store", store, "--set", "model.word_vectors", url],
    ):
        result = run_clickmill(*arguments)
        assert "AWS_SECRET_ACCESS_KEY" in result.error_message
        assert "s3cret" not in result.stderr
    assert not store.exists()
    with pytest.raises(UserError, match="AWS_SECRET_ACCESS_KEY"):
        files.normalize_location(url)


@pytest.mark.parametrize("location", ["none://bucket/logs@2024/a", "none://host:8020/a", "/data/who?@here:1"])
def test_location_without_credentials_is_accepted(location):
    assert files.normalize_location(location) == location
