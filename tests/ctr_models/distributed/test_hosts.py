"""`--hosts`, through a fake `ssh` that records its arguments and runs the remote command on this machine."""

import json
import os
import re
import sys
from base64 import b64decode
from functools import partial

import pytest

from ctr_models.bundle import read_bundle_info
from ctr_models.distributed.launch import run_training
from ctr_models.distributed.launchers import launch_on_hosts
from ctr_models.distributed.ssh import is_forwarded
from schemas.errors import UserError
from tests.runs import make_job
from tests.tables import make_table

# A loopback address that no interface lists, so Horovod treats it as a remote host.
REMOTE_HOST = "127.0.0.2"
SECRET_NAMES = ["AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "MLFLOW_TRACKING_PASSWORD", "SHOP_DATABASE_LOGIN"]
RECORDING_SSH = """
import json, os, sys

with open(os.environ["SSH_LOG"], "a") as log:
    print(json.dumps(sys.argv[1:]), file=log)
# As under sshd, the remote command inherits none of the client's variables.
os.execve("/bin/sh", ["sh", "-c", sys.argv[-1]], {"PATH": os.defpath})
"""
REJECTING_SSH = "raise SystemExit('Host key verification failed.')"


@pytest.fixture
def install_ssh(tmp_path, monkeypatch):
    pytest.importorskip("horovod")

    def install_program(program):
        path = tmp_path / "bin/ssh"
        path.parent.mkdir()
        path.write_text(f"#!{sys.executable}\n{program}")
        path.chmod(0o755)
        monkeypatch.setenv("PATH", f"{path.parent}{os.pathsep}{os.environ['PATH']}")
        # Horovod caches its ssh and interface checks in the home directory.
        monkeypatch.setenv("HOME", str(tmp_path))

    return install_program


def test_ssh_checks_host_keys_and_receives_no_secret(install_ssh, tmp_path, monkeypatch):
    install_ssh(RECORDING_SSH)
    monkeypatch.setenv("SSH_LOG", str(tmp_path / "ssh.log"))
    monkeypatch.setenv("AWS_REGION", "eu-north-1")
    monkeypatch.setenv("HOROVOD_START_TIMEOUT", "120")
    for name in SECRET_NAMES:
        monkeypatch.setenv(name, "hunter2")
    job = make_job(make_table(tmp_path / "table", 600), tmp_path / "run")
    run_training(job, 1, partial(launch_on_hosts, f"{REMOTE_HOST}:1"))
    assert read_bundle_info(job.output).best_step

    commands = [" ".join(json.loads(line)) for line in (tmp_path / "ssh.log").read_text().splitlines()]
    assert any("horovod.runner.task_fn" in command for command in commands)
    assert any("AWS_REGION=eu-north-1" in command for command in commands)
    for command in commands:
        assert re.findall(r"StrictHostKeyChecking=(\w+)", command) == ["yes"]
        assert "hunter2" not in command
        # Horovod's RPC key is an attribute of its pickled settings.
        for encoded in re.findall(r"(?<= )(?:[A-Za-z0-9+/]{4}){20,}", command):
            assert b"Settings" not in b64decode(encoded)


def test_rejected_host_key_raises_user_error(install_ssh, tmp_path):
    install_ssh(REJECTING_SSH)
    with pytest.raises(UserError, match=rf"host key of {re.escape(REMOTE_HOST)} .* known_hosts"):
        launch_on_hosts(f"{REMOTE_HOST}:1", str(tmp_path / "run"), 1)


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("NCCL_DEBUG", "INFO", True),
        ("AWS_ENDPOINT_URL", "http://s3.test:8333", True),
        ("AWS_ENDPOINT_URL", "http://user:hunter2@s3.test:8333", False),
        ("AWS_ACCESS_KEY_ID", "id", False),
        ("TORCH_HUB_TOKEN", "hunter2", False),
        ("MLFLOW_TRACKING_URI", "http://mlflow.test", False),
    ],
)
def test_only_allowlisted_variables_without_credentials_are_forwarded(name, value, expected):
    assert is_forwarded(name, value) == expected
