from pathlib import Path

import pytest

from ctr_models.common import files


def test_failed_atomic_output_preserves_the_previous_content(tmp_path):
    path = tmp_path / "parent" / "file"
    files.write_bytes(str(path), b"previous")
    with pytest.raises(TypeError), files.open_atomic_output(str(path)) as file:
        file.writelines([b"partial", None])
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == b"previous"


def test_atomic_directory_appears_only_when_complete(tmp_path):
    directory = tmp_path / "directory"
    with files.create_atomically(str(directory)) as temporary_location:
        Path(temporary_location).mkdir()
        Path(temporary_location, "file").touch()
        assert not directory.exists()
    assert sorted(tmp_path.rglob("*")) == [directory, directory / "file"]
