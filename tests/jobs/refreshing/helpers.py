"""Helpers for tests that refresh a `ShopProject`."""

from pathlib import Path

from ctr_models.bundle import read_bundle_info
from ctr_models.common.checksums import add_record_checksum
from jobs.feature_table.catalog import load_manifest
from jobs.registry.model_registry import ModelRegistry
from schemas.timing import to_epoch_day
from tests.commands import run_clickmill
from tests.shop import get_date


def get_champion(shop):
    return ModelRegistry(shop.store, "shop").get_champion()


def count_labels(shop, spec, day_index):
    """Return the number of labelled rows that the feature table of `spec` has on the given day."""
    day = to_epoch_day(get_date(day_index))
    return sum(file.labelled for file in load_manifest(spec, shop.store).files if file.day == day)


def run_store_command(shop, command_name, *options):
    """Run a command that takes no --data."""
    return run_clickmill(command_name, shop.spec_file, "--store", shop.store.root, *options)


def update_bundle_record(bundle, **fields):
    """Replace `fields` of `bundle.json`, and recompute its checksum."""
    info = read_bundle_info(bundle).model_copy(update=fields)
    Path(bundle, "bundle.json").write_bytes(add_record_checksum(info.to_json()))
