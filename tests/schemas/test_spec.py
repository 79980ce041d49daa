import json

import pytest
from jsonschema import Draft202012Validator

from schemas.loading import JSON_SCHEMA_PATH, list_builtin_specs, load_spec, parse_yaml
from tests.commands import run_clickmill
from tests.schemas.specs import SHOP_SPEC_YAML, load_shop_spec, write_spec


def test_definition_hash_is_stable_across_releases(tmp_path):
    """The hash identifies stored feature tables, so a change forces every user to rebuild them."""
    assert load_shop_spec(tmp_path).definition_hash == "aa0320261c85ebd7"


@pytest.mark.parametrize(
    "override",
    [
        "name=other",
        "model={name: lr}",
        "train.seed=1",
        "split.method=random",
        "encoding.bins=8",
        "exclude.days=[2024-03-01]",
        "features.price.encode={transform: log}",
        "features.price.in_page=false",
        "features.ad_ctr.feedback=[ad]",
        "tables.log.max_unreadable=0.5",
    ],
)
def test_definition_hash_ignores_keys_that_do_not_affect_features(tmp_path, override):
    assert load_shop_spec(tmp_path, override).definition_hash == load_shop_spec(tmp_path).definition_hash


def test_definition_hash_ignores_key_order(tmp_path):
    reordered = json.dumps(parse_yaml(SHOP_SPEC_YAML, "shop"), sort_keys=True)
    assert load_spec(str(write_spec(tmp_path, reordered))).definition_hash == load_shop_spec(tmp_path).definition_hash


def test_definition_hash_changes_with_keys_that_affect_features(tmp_path):
    overrides = [
        "name=same",
        "history.refresh=1h",
        "history.lag=1h",
        "contexts.clicked=6",
        "events.visited.length=4",
        "features.ad_ctr.half_life=1d",
        "features.price={category: price}",
        "impressions.predict=price > 0",
        "tables.log.time_zone=Asia/Tokyo",
    ]
    assert len({load_shop_spec(tmp_path, override).definition_hash for override in overrides}) == len(overrides)


def test_json_schema_file_is_up_to_date():
    assert JSON_SCHEMA_PATH.read_text() == run_clickmill("schema").text, (
        "Run: clickmill schema > schemas/spec.schema.json"
    )


def get_schema_error_paths(text):
    """Validate YAML against the JSON Schema as an editor does, with dates as strings."""
    schema = json.loads(JSON_SCHEMA_PATH.read_text())
    raw_spec = json.loads(json.dumps(parse_yaml(text, "spec"), default=str))
    return [list(error.path) for error in Draft202012Validator(schema).iter_errors(raw_spec)]


def test_json_schema_accepts_builtin_specs_and_reports_typos():
    for name in list_builtin_specs():
        assert get_schema_error_paths((JSON_SCHEMA_PATH.parent / "builtin" / f"{name}.yaml").read_text()) == [], name
    assert get_schema_error_paths(SHOP_SPEC_YAML) == []
    assert get_schema_error_paths(SHOP_SPEC_YAML.replace("lag:", "lagg:")) == [["history"]]
    assert get_schema_error_paths(SHOP_SPEC_YAML.replace("{number:", "{numbr:")) == [["features", "price"]]
