import sys
from dataclasses import replace
from importlib import metadata

import pytest

from jobs.toolchain.environment import run_tool
from jobs.toolchain.horovod_wheel import HorovodBuild, extract_patched_source, get_or_build_wheel
from schemas.errors import UserError


@pytest.fixture
def build(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return HorovodBuild.from_environment(nccl=False)


def test_installed_horovod_matches_the_environment():
    assert metadata.version("horovod") in {HorovodBuild.from_environment(nccl).version for nccl in (False, True)}


def test_python_torch_and_flags_change_the_wheel_label(build):
    variants = [
        replace(build, python="cpython-399"),
        replace(build, torch="9.9"),
        HorovodBuild.from_environment(nccl=True),
    ]
    assert len({variant.label for variant in [build, *variants]}) == 4


def test_a_cached_wheel_needs_no_compiler(build, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UserError, match=r"sudo apt-get install g\+\+"):
        get_or_build_wheel(build)
    wheel = tmp_path / "clickmill/horovod" / build.label / "horovod.whl"
    wheel.touch()
    assert get_or_build_wheel(build) == wheel


def test_an_index_without_the_source_gives_one_clear_error(build, tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    with pytest.raises(UserError, match=r"(?s)could not be fetched.*horovod==0\.28\.1"):
        get_or_build_wheel(build)


def test_archive_with_wrong_checksum_is_rejected(tmp_path):
    archive = tmp_path / "horovod-0.28.1.tar.gz"
    archive.write_bytes(b"something else")
    with pytest.raises(UserError, match="is not the published file"):
        extract_patched_source(archive, tmp_path)


def test_mirror_password_is_redacted_in_errors():
    with pytest.raises(UserError) as error_info:
        run_tool(
            [sys.executable, "-c", "exit('ERROR: nothing at https://me:secret@mirror.invalid/x')"], "Download failed."
        )
    assert str(error_info.value) == "Download failed.\n  ERROR: nothing at https://mirror.invalid/x"
