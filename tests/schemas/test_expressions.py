"""Tests of expression parsing, of the function lists against Spark's registry, and of the label guard."""

import re
import subprocess
import sys

import pytest

from schemas.errors import UserError
from schemas.expressions import check_expression, find_column_names
from tests.schemas.specs import load_shop_spec, write_spec


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("A + `b c` + `d``e` -- f", {"a", "b c", "d`e"}),
        (r"""concat('a\'', b, "c", r'\', d) /* e */""", {"b", "d"}),
        ("regexp_extract(_file, 'x', 1)", {"_file"}),
        ("transform(a, x -> X.f + b) [0] + size(x)", {"a", "b", "x"}),
        ("aggregate(a, 0, (total, x) -> total + size(filter(b, y -> y > x)))", {"a", "b"}),
        ("date_trunc(unit, at)", {"unit", "at"}),
        ("timestampdiff(HOUR, a, b) + datediff(day, a)", {"a", "b", "day"}),
        ("like = 1 and not desc like 'x' and values not in (1, end)", {"like", "desc", "values", "end"}),
        ("show * call >>> 2", {"show", "call"}),
        ("cast(a as array<array<array<int>>>)", {"a"}),
        ("case when date > date '2024-01-01' then any else if end", {"date", "any", "if"}),
        ("a not like any ('x', b)", {"a", "b"}),
        ("xxhash64(*)", {"*"}),
    ],
)
def test_find_column_names(expression, expected):
    assert find_column_names(expression) == expected


def test_builtin_functions_are_classified_as_in_spark(spark):
    """Compare `check_expression` with Spark's analyzer on the documented examples of every built-in function."""
    registry, mismatches, accepted_count = spark._jsparkSession.sessionState().functionRegistry(), [], 0
    identifiers = registry.listFunction().iterator()
    while identifiers.hasNext():
        info = registry.lookupFunction(identifiers.next()).get()
        if info.getGroup() in ("agg_funcs", "window_funcs", "generator_funcs"):
            with pytest.raises(ValueError, match=r"aggregate|window|generator"):
                check_expression(f"{info.getName()}(x)", ["x"])
            continue
        for example in re.findall(r"> SELECT (.*);", info.getExamples()):
            try:
                check_expression(f"array({example})", [])
                accepted_count += 1
            except ValueError as error:
                if "valid Spark SQL" in str(error) and not re.search(r"\bfrom\b", example, re.IGNORECASE):
                    mismatches.append(example)
                continue
            if info.getGroup() in ("misc_funcs", "math_funcs") and "time" not in example.lower():
                plan = spark.sql(f"SELECT {example}")._jdf.queryExecution().analyzed()
                mismatches += [] if plan.deterministic() else [example]
    assert mismatches == []
    assert accepted_count > 700


@pytest.mark.parametrize(
    "override_template",
    [
        'tables.log.derive={{x: "{}"}}',
        'tables.visits.derive={{x: "{}"}}',
        'features.x={{cross: [ad, "{}"]}}',
        'impressions.label="{}"',
        'impressions.position="{}"',
        'impressions.predict="{}"',
        'exclude.where="{}"',
    ],
)
@pytest.mark.parametrize(
    ("expression", "reason"),
    [
        ("lead(ad) IGNORE NULLS OVER (ORDER BY at)", "window function"),
        ("first(ad) /* */ over w", "window function"),
        ("1 + `MAX`(ad)", "aggregate function"),
        ("ad in (select 1)", "subquery"),
        ("exists (select 1)", "subquery"),
        ("explode(array(ad))", "generator"),
        ("builtin.rand(1) < 0.5", "non-deterministic"),
        ("at < current_date", "current time"),
        ("unix_timestamp() > 0", "current time"),
        ("at < timestamp 'now'", "current time"),
        ("try_reflect('java.lang.Math', 'random')", "Java method"),
        ("identifier('h' || 'it')", "computed name"),
        ("_c0_5 + 0", "not a declared column"),
        ("ad +", "valid Spark SQL"),
    ],
)
def test_every_key_rejects_disallowed_expressions(tmp_path, override_template, expression, reason):
    with pytest.raises(UserError, match=rf"{override_template.partition('=')[0]}.*{reason}"):
        load_shop_spec(tmp_path, override_template.format(expression))


COLUMNS_OVERRIDE = (
    "tables.log.columns={page: long, at: timestamp, user: long, ad: long, price: double, hit: int, bot: boolean, "
    "played: long, duration: long, slot: int, hits: array<int>, ads_shown: array<long>, entry: string}"
)
HUMAN_CLICK_LABEL = "impressions.label=hit = 1 and not bot"


@pytest.mark.parametrize(
    ("overrides", "source"),
    [
        ([HUMAN_CLICK_LABEL], "hit"),
        ([HUMAN_CLICK_LABEL], "bot"),
        ([HUMAN_CLICK_LABEL, "impressions.known_before=bot"], "hit"),
        ([HUMAN_CLICK_LABEL, "impressions.predict=hit is not null", "impressions.key=[page, ad, hit]"], "hit"),
        ([HUMAN_CLICK_LABEL, "tables.log.derive={a: hit + 1, b: a}"], "b"),
        (["tables.log.derive={y: hit = 1 and not bot}", "impressions.label=y"], "hit"),
        (["tables.log.derive={copy: hit, hit: hit > 0}"], "copy"),
        (["tables.log.derive={digest: xxhash64(*)}"], "digest"),
        (["tables.log.explode={y: hits, twin: hits}", "impressions.label=y"], "twin"),
        (["tables.log.explode={y: hits}", "tables.log.derive={top: array_max(hits)}", "impressions.label=y"], "top"),
        (["impressions.label=hit + played > 0"], "played"),
        (["impressions.label=played > duration"], "played"),
        (["impressions.label=duration < played"], "played"),
        (["impressions.label=played < duration"], "played"),
        (["impressions.label=duration > played", "impressions.known_before=duration"], "played"),
        (["impressions.label=ads.ad is not null", "features.brand={category: ad}"], "brand"),
        (["impressions.join=[{table: ads, on: hit}]", "features.brand={category: ad}"], "brand"),
        (["tables.log.key=[page, ad]", "impressions.join=[ads, {table: log, as: again}]"], "again.hit"),
        ([], "to_json(log)"),
        ([], "hash(log.*)"),
        ([], "hash(*)"),
        ([], "log['HIT']"),
        ([], r"concat('\'', hit, '')"),
        ([], "transform(array(1), x -> x + hit)[0]"),
    ],
)
def test_feature_that_reads_an_outcome_is_rejected(tmp_path, overrides, source):
    quoted = source.replace("'", "''")
    with pytest.raises(UserError, match=r"features\.x: .*the label"):
        load_shop_spec(tmp_path, COLUMNS_OVERRIDE, *overrides, f"features.x={{category: '{quoted}'}}")


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        ([HUMAN_CLICK_LABEL, "impressions.position=hit"], "position"),
        ([HUMAN_CLICK_LABEL, "impressions.position=slot - hit"], "position"),
        ([HUMAN_CLICK_LABEL, "tables.log.derive={item: ad * 2 + hit}", "impressions.item=item"], "item"),
        (["impressions.user=hit"], "user"),
        (["impressions.known_before=hit"], "known_before"),
    ],
)
def test_role_that_reads_an_outcome_is_rejected(tmp_path, overrides, key):
    with pytest.raises(UserError, match=rf"impressions\.{key}: .*the label"):
        load_shop_spec(tmp_path, COLUMNS_OVERRIDE, *overrides)


@pytest.mark.parametrize(
    ("overrides", "source"),
    [
        ([HUMAN_CLICK_LABEL, "impressions.known_before=bot"], "bot"),
        (["impressions.label=hit = 1 and user <> 7"], "user"),
        (["impressions.label=played > duration"], "duration"),
        (["impressions.label=played / duration >= 0.5"], "duration"),
        (["impressions.label=if(duration <= 18, played >= duration, played >= 18)"], "duration"),
        (["tables.log.derive={y: played > 0.9 * duration}", "impressions.label=y"], "log(duration)"),
        (["impressions.label=hit = slot", "impressions.position=slot"], "slot"),
        (
            [
                "tables.log.explode={item: ads_shown}",
                "tables.log.derive={y: 'array_contains(hits, item)', shown: size(ads_shown)}",
                "impressions.item=item",
                "impressions.label=y",
            ],
            "shown",
        ),
        (
            [
                "tables.log.derive={item: 'left(entry, 2)', y: \"endswith(entry, '1')\"}",
                "impressions.item=item",
                "impressions.label=y",
            ],
            "item",
        ),
        ([], "to_json(ads)"),
        ([], "transform(hits, hit -> hit + 1)[0]"),
    ],
)
def test_feature_known_before_the_impression_is_accepted(tmp_path, overrides, source):
    spec = load_shop_spec(tmp_path, COLUMNS_OVERRIDE, *overrides, f"features.x={{category: '{source}'}}")
    assert "x" in spec.features


def test_spec_without_expressions_does_not_import_sqlglot(tmp_path):
    code = "import sys, schemas.loading as loading; loading.load_spec(sys.argv[1]); sys.exit('sqlglot' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, write_spec(tmp_path)], check=True)
