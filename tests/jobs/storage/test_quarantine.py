"""Which spec's validation result determines whether a day is quarantined."""

import json

import pytest

from ctr_models.common import files
from jobs.storage.quarantine import (
    CheckFailure,
    DayValidation,
    FailureReason,
    InputFingerprint,
    ValidationRecord,
    load_quarantined_days,
)
from tests.shop import ShopProject

OTHER_FEATURES = "features.person={category: user}"


@pytest.fixture
def shop(tmp_path):
    return ShopProject(tmp_path)


def save_validation(shop, spec, created_at, reason=None, row_count=1000):
    validation = DayValidation(
        delivery=InputFingerprint(tables="t", content=str(row_count), row_counts={"shown": row_count}),
        fault=reason,
        failures=[CheckFailure(reason=reason, message="")] if reason else [],
        checked_at=created_at,
    )
    source = spec.tables["shown"].path
    ValidationRecord(days={7: validation}, source=source, definition=spec.definition_hash, created_at=created_at).save(
        shop.store, spec.name
    )


def is_quarantined(shop, spec):
    return 7 in load_quarantined_days(shop.store, spec)


@pytest.mark.parametrize(
    ("first_path", "second_path", "expected"),
    [
        ("log", "log", True),
        ("log", "./log/", True),
        ("log", "log/*.csv", True),
        ("log/a-*.csv", "log/*", True),
        ("log/a-*.csv", "log/b-*.csv", False),
        ("log", "log2", False),
    ],
)
def test_quarantine_applies_to_specs_that_read_the_same_files(shop, first_path, second_path, expected):
    save_validation(shop, shop.load_spec(f"tables.shown.path={first_path}"), 1, FailureReason.CTR_SHIFT)
    second_spec = shop.load_spec("name=second", f"tables.shown.path={second_path}", OTHER_FEATURES)
    assert is_quarantined(shop, second_spec) == expected


@pytest.mark.parametrize("overrides", [[], [OTHER_FEATURES]])
def test_later_spec_cannot_release_a_day(shop, overrides):
    first_spec, second_spec = shop.load_spec(), shop.load_spec("name=second", *overrides)
    save_validation(shop, first_spec, 1, FailureReason.CTR_SHIFT)
    save_validation(shop, second_spec, 2, row_count=1010)
    assert is_quarantined(shop, first_spec)
    assert "spec 'shop'" in load_quarantined_days(shop.store, second_spec)[7].fault


@pytest.mark.parametrize(("overrides", "expected"), [([], False), ([OTHER_FEATURES], True)])
def test_later_spec_quarantines_only_in_an_unshared_feature_table(shop, overrides, expected):
    first_spec, second_spec = shop.load_spec(), shop.load_spec("name=second", *overrides)
    save_validation(shop, first_spec, 1)
    save_validation(shop, second_spec, 2, FailureReason.CTR_SHIFT)
    assert (is_quarantined(shop, first_spec), is_quarantined(shop, second_spec)) == (False, expected)


def test_retired_spec_does_not_block_a_redelivered_day(shop):
    save_validation(shop, shop.load_spec(), 1, FailureReason.LOW_VOLUME, row_count=400)
    save_validation(shop, shop.load_spec("name=successor"), 2)
    assert not is_quarantined(shop, shop.load_spec("name=successor"))


def test_record_without_a_source_takes_it_from_a_bundle(shop):
    record = {"format": 1, "days": {"7": {"delivery": {"tables": "t", "content": "c"}, "fault": "it is clickless"}}}
    files.write_bytes(f"{shop.store.get_refreshes_directory('shop')}/verdicts.json", json.dumps(record).encode())
    bundle = json.dumps({"spec": shop.load_spec().to_dict()}).encode()
    files.write_bytes(f"{shop.store.get_models_directory('shop')}/run/bundle.json", bundle)
    assert is_quarantined(shop, shop.load_spec())
    assert is_quarantined(shop, shop.load_spec("name=second", OTHER_FEATURES))
    assert not is_quarantined(shop, shop.load_spec("name=other", "tables.shown.path=other.csv"))
