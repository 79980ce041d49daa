import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]


def test_the_pins_meet_the_projects_requirements():
    """If this fails, run `make requirements`."""
    pins = dict(line.split("==") for line in (ROOT / "infra/requirements.txt").read_text().splitlines())
    config = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project = config["project"]
    lists = [project["dependencies"], *project["optional-dependencies"].values(), config["dependency-groups"]["dev"]]
    for requirement in (Requirement(line) for lines in lists for line in lines):
        assert pins[canonicalize_name(requirement.name)] in requirement.specifier


@pytest.mark.parametrize(
    ("variables", "index"),
    [
        ({}, "file:///from-config"),
        ({"PIP_INDEX_URL": "file:///from-pip"}, "file:///from-pip"),
        ({"PIP_INDEX_URL": "file:///from-pip", "UV_DEFAULT_INDEX": "file:///from-uv"}, "file:///from-uv"),
    ],
)
def test_uv_inherits_pips_settings(tmp_path, variables, index):
    (tmp_path / "pip.conf").write_text("[global]\nindex-url = file:///from-config\ncert = /company.pem\n")
    # `env` under uv's name prints the variables that uv would get.
    (tmp_path / "uv").write_text(f"#!/bin/sh\nexec {shutil.which('env')}\n")
    (tmp_path / "uv").chmod(0o755)
    path = f"{tmp_path}:{ROOT}/.venv/bin:/usr/bin:/bin"
    environment = {"PATH": path, "PIP_CONFIG_FILE": str(tmp_path / "pip.conf"), **variables}
    uv_environment = subprocess.check_output(["bash", ROOT / "infra/uv.sh"], env=environment, text=True).splitlines()
    assert {f"UV_DEFAULT_INDEX={index}", "SSL_CERT_FILE=/company.pem"} <= set(uv_environment)
