import pytest

from schemas.errors import UserError
from schemas.serving import copy_fixed_values, find_slate_dependencies, make_serving_spec
from schemas.spec import Spec
from tests.schemas.specs import load_shop_spec

COLUMNS = (
    "tables.log.columns={page: long, at: timestamp, user: long, ad: long, price: double, hit: int, slot: int, "
    "position: int, date: int, top: boolean, zone: string, words: array<string>}"
)
FIXED_SLOT = "features.slot={category: slot, serve_as: 1}"
ONE = "cast(1 as int)"


def load_spec(directory, *overrides):
    return load_shop_spec(directory, COLUMNS, "impressions.position=slot", *overrides)


def rewrite_source(spec, source):
    raw_spec = spec.to_dict()
    raw_spec["features"]["probe"] = {"category": source}
    return make_serving_spec(Spec.from_dict(raw_spec, "spec")).features["probe"].category


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("log.slot", ONE),
        ("SLOT + log.`slot` * log[ 'slot' ]", f"{ONE} + {ONE} * {ONE}"),
        ("concat('slot', slot::string) -- slot", f"concat('slot', {ONE}::string) -- slot"),
        ("exists(words, slot -> slot = 'a') and slot > 1", f"exists(words, slot -> slot = 'a') and {ONE} > 1"),
        ("case when`slot`> 1 then ad end", f"case when {ONE}> 1 then ad end"),
        ("position + date", "cast(2 as int) + cast(3 as int)"),
        ("ad + 1", "ad + 1"),
        ("lower_slot", f"(({ONE} + `log`.`ad`\n) - 1\n)"),
        ("file_slot", "file_slot"),
        ("1 + Floor( log.price )", "1 + cast(4 as int)"),
        ("floor(price + 1)", "floor(price + 1)"),
    ],
)
def test_fixed_sources_are_replaced_in_expressions(tmp_path, source, expected):
    spec = load_spec(
        tmp_path,
        FIXED_SLOT,
        "features.position={category: position, serve_as: 2}",
        "features.date={number: date, serve_as: 3}",
        "features.band={category: floor(price), serve_as: 4}",
        "tables.log.derive={ad_slot: slot + ad, lower_slot: ad_slot - 1, file_slot: 'concat(_file, slot)'}",
    )
    assert rewrite_source(spec, source) == expected


def test_serving_spec_rewrites_keys_and_keeps_roles(tmp_path):
    spec = load_spec(tmp_path, FIXED_SLOT, "features.ad_ctr={feedback: [ad, slot], prior_by: slot}")
    serving_spec = make_serving_spec(spec)
    assert serving_spec.features["ad_ctr"].sources == ["ad", ONE, ONE]
    assert serving_spec.impressions == spec.impressions
    assert make_serving_spec(serving_spec) == serving_spec


def test_serve_as_changes_no_hash(tmp_path):
    fixed, logged = load_spec(tmp_path, FIXED_SLOT), load_spec(tmp_path, "features.slot={category: slot}")
    assert (fixed.definition_hash, fixed.feature_hashes) == (logged.definition_hash, logged.feature_hashes)


@pytest.mark.parametrize(
    ("current", "expected"),
    [("{category: slot, serve_as: 2}", 2), ("{category: slot}", None), ("{category: position, serve_as: 2}", 1)],
)
def test_trained_spec_takes_current_value_of_same_source(tmp_path, current, expected):
    spec = copy_fixed_values(load_spec(tmp_path, FIXED_SLOT), load_spec(tmp_path, f"features.slot={current}"))
    assert spec.features["slot"].serve_as == expected


@pytest.mark.parametrize(
    ("feature", "message"),
    [
        ("other={category: ad, serve_as: top}", "'top' is not a value of 'ad', which has type long"),
        ("other={category: position, serve_as: true}", "Use a 32-bit integer"),
        ("other={category: position, serve_as: 3000000000}", "Use a 32-bit integer"),
        ("other={category: top, serve_as: 1}", "Use true or false"),
        ("other={category: zone, serve_as: 01}", "Use a string in quotes"),
        ("other={category: at, serve_as: noon}", "Use a timestamp"),
        ("other={category: words, serve_as: a}", "Use a scalar column"),
        ("other={number: price, serve_as: .nan}", "not a finite number"),
        ("other={number: price * 2, serve_as: a}", "'a' is not a number"),
        ("other={number: price, serve_as: 1, in_page: true}", "Remove `in_page`"),
        ("other={number: log.slot, serve_as: 2}", "2 conflicts with 1, which features.slot sets"),
        ("other={tags: words, serve_as: a}", "unknown key 'serve_as'"),
        ("brand={category: brand, serve_as: a}", "Remove it from contexts.fields"),
    ],
)
def test_invalid_serve_as_is_rejected(tmp_path, feature, message):
    with pytest.raises(UserError, match=message):
        load_spec(tmp_path, FIXED_SLOT, f"features.{feature}")


def test_slate_dependencies(tmp_path):
    overrides = [
        "tables.log.derive={is_top: slot = 1, file_slot: 'concat(_file, slot)'}",
        "tables.slots={path: slots.csv, key: slot, columns: {slot: int, width: int}}",
        "impressions.join=[ads, slots]",
        "features.size={page: size}",
        "features.price={number: price, in_page: true}",
        "features.top={category: is_top}",
        "features.file={category: file_slot}",
        "features.width={number: width}",
        "contexts={page: 2, clicked: 2, fields: brand, numbers: price}",
    ]
    expected = {"size", "price_rank", "price_ratio", "file", "width", "_context_page", "_context_page_price"}
    assert set(find_slate_dependencies(load_spec(tmp_path, *overrides, FIXED_SLOT))) == expected
    logged = find_slate_dependencies(load_spec(tmp_path, *overrides, "features.slot={category: slot}"))
    assert set(logged) == expected | {"slot", "top"}
    assert logged["top"] == "reads the position (slot)"
