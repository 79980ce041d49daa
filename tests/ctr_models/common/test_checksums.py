"""Every file of a bundle is damaged in turn. Loading or warm-starting must reject it by name."""

import json
import re
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from ctr_models.bundle import load_bundle
from ctr_models.distributed.launch import prepare_run
from schemas.errors import UserError
from tests.release.archive import unpack_release
from tests.runs import MODEL_CONFIG, make_job, train_job
from tests.tables import make_rows, make_table

WARM_START_FILES = ("current.safetensors", "adam.safetensors")
TREES = {"trees": 3, "leaves": 4}
# The members cover every kind of bundle file, and two levels of nesting.
BLEND = {"name": "blend", "members": [{"name": "gbdt-fm", "size": 2, **TREES}, {"name": "lr-owlqn", "iterations": 5}]}


def truncate_file(path):
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2])


def zero_second_half(path):
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))


def change_one_value(path):
    """Flip one bit, so that the file still parses."""
    content = bytearray(path.read_bytes())
    index = len(content) - 1 if path.suffix == ".safetensors" else list(re.finditer(rb"[2-9]", content))[2].start()
    content[index] ^= 1
    path.write_bytes(content)


@contextmanager
def apply_damage(path, damage):
    original = path.read_bytes()
    damage(path)
    yield
    path.write_bytes(original)


def list_files(bundle):
    paths = sorted(path for path in Path(bundle).rglob("*") if path.is_file())
    assert len(paths) >= 3
    return paths


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return make_table(tmp_path_factory.mktemp("table"), 900)


@pytest.fixture(scope="module")
def network_bundle(table, tmp_path_factory):
    return train_job(table, tmp_path_factory.mktemp("network")).output


@pytest.fixture(scope="module")
def blend_bundle(table, tmp_path_factory):
    return train_job(table, tmp_path_factory.mktemp("blend"), model=BLEND).output


@pytest.fixture(scope="module")
def release_bundles(tmp_path_factory):
    return unpack_release(tmp_path_factory.mktemp("release")).get_bundles()


@pytest.mark.parametrize("damage", [Path.unlink, truncate_file, zero_second_half, change_one_value])
def test_loading_rejects_each_damaged_file_that_it_reads(blend_bundle, damage):
    rows = make_rows(30, seed=1)[0]
    expected = load_bundle(blend_bundle).score(rows)
    for path in list_files(blend_bundle):
        with apply_damage(path, damage):
            if path.name in WARM_START_FILES:
                np.testing.assert_array_equal(load_bundle(blend_bundle).score(rows), expected)
            else:
                with pytest.raises(UserError, match=re.escape(str(path))):
                    load_bundle(blend_bundle)


@pytest.mark.parametrize("damage", [Path.unlink, change_one_value])
def test_warm_start_rejects_each_damaged_file(table, network_bundle, damage, tmp_path):
    job = make_job(table, tmp_path, model=MODEL_CONFIG, warm_start=network_bundle)
    for path in list_files(network_bundle):
        with apply_damage(path, damage), pytest.raises(UserError, match=re.escape(str(path))):
            prepare_run(job)
    prepare_run(job)


def test_reformatted_record_and_unrelated_files_are_accepted(network_bundle):
    rows, record = make_rows(30, seed=1)[0], Path(network_bundle, "bundle.json")
    expected = load_bundle(network_bundle).score(rows)
    stray_file = next(Path(network_bundle).glob("weights/*/fields")) / ".DS_Store"
    stray_file.write_text("not a tensor")
    with apply_damage(record, lambda path: path.write_text(json.dumps(json.loads(path.read_text()), indent=2))):
        np.testing.assert_array_equal(load_bundle(network_bundle).score(rows), expected)
    stray_file.unlink()


@pytest.mark.parametrize("name", ["blend", "gbdt-fm", "lr-owlqn"])
@pytest.mark.parametrize("damage", [Path.unlink, truncate_file, zero_second_half])
def test_bundle_without_checksums_rejects_files_that_do_not_parse(release_bundles, name, damage):
    for path in list_files(release_bundles[name]):
        if path.name in WARM_START_FILES or (damage is zero_second_half and path.suffix == ".safetensors"):
            continue
        # Without checksums, the names of an embedding table's shards are not recorded.
        location = path.parent if path.parent.name == "fields" else path
        with apply_damage(path, damage), pytest.raises(UserError, match=re.escape(str(location))):
            load_bundle(release_bundles[name])


@pytest.mark.parametrize("damage", [Path.unlink, truncate_file])
def test_warm_start_without_checksums_rejects_damaged_optimizer_state(table, release_bundles, damage, tmp_path):
    bundle = release_bundles["deepfm"]
    path = next(bundle.glob("weights/*/adam.safetensors"))
    with apply_damage(path, damage), pytest.raises(UserError, match=re.escape(str(path))):
        prepare_run(make_job(table, tmp_path, warm_start=str(bundle)))
