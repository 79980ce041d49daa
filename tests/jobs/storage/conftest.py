import os
import threading
from types import SimpleNamespace

import boto3
import pytest
from moto.server import create_backend_app
from werkzeug.serving import make_server

from ctr_models.common import files


@pytest.fixture
def s3(monkeypatch, request):
    """A single-threaded mock S3 server on loopback, with its `url`, `bucket` and `client`.

    A test can set `intercept` to a function that modifies a request's WSGI environment, or returns an error status.
    """
    app, bucket = create_backend_app("s3"), f"test-{abs(hash(request.node.nodeid))}"
    mock = SimpleNamespace(url=f"s3://{bucket}", bucket=bucket, intercept=lambda environ: None)

    def handle_request(environ, start_response):
        if status := mock.intercept(environ):
            start_response(status, [("Content-Length", "0")])
            return []
        return app(environ, start_response)

    server = make_server("127.0.0.1", 0, handle_request)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    settings = {"ACCESS_KEY_ID": "dummy", "SECRET_ACCESS_KEY": "dummy", "REGION": "us-east-1"}
    settings |= {"ENDPOINT_URL": f"http://127.0.0.1:{server.port}", "EC2_METADATA_DISABLED": "true"}
    for name, value in settings.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    mock.client = boto3.Session().client("s3", "us-east-1")
    mock.client.create_bucket(Bucket=bucket)
    yield mock
    server.shutdown()
    files._get_s3_filesystem.cache_clear()
    os.environ.pop("AWS_ALLOW_HTTP", None)
