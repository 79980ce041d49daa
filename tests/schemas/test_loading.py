import subprocess
import sys

import pytest

from jobs.ingestion.records import IngestionRecord
from schemas.errors import UserError
from schemas.loading import list_builtin_specs, load_spec
from schemas.spec import Spec
from tests.commands import run_clickmill
from tests.schemas.specs import SHOP_SPEC_YAML, load_shop_spec, write_spec


def get_ingest_error(directory, spec_yaml, *arguments):
    spec = write_spec(directory, spec_yaml)
    return run_clickmill("ingest", spec, "--data", directory, "--store", directory / "store", *arguments).error_message


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("history:", "histroy:", "unknown key 'histroy'. Did you mean 'history'?"),
        ("refresh:", "refesh:", "history: unknown key 'refesh'. Did you mean 'refresh'?"),
        ("{number: price}", "{number: price, inpage: true}", "features.price: unknown key 'inpage'"),
        ("{number: price}", "{numbr: price}", "features.price: expected one of the feature kinds category, number"),
        ("{refresh: 1d, lag: 0}", "{}", "history.refresh: this key is required"),
        ("refresh: 1d", "refresh: daily", "history.refresh: 'daily' is not a duration"),
        ("price: double", "price: float", "tables.log.columns.price: Input should be 'int', 'long', 'double'"),
        ("path: log.csv", "path: /data/log.csv", "tables.log.path: the path must be relative to --data"),
        ("path: log.csv", "path: *.csv", "line 4: a value that starts with * must be quoted"),
        ("  user: user\n", "  user: user\n  user: ad\n", "line 14: duplicate key 'user'"),
        ("  from: log", "\tfrom: log", "line 9: found character '\\t'"),
        ("history:", "exclude: {days: [2015-02-30]}\nhistory:", "day 30 must be in range 1..28"),
        ("history:", "train: !!python/name:os.getcwd\nhistory:", "could not determine a constructor"),
        (SHOP_SPEC_YAML, "", "is not a spec"),
    ],
)
def test_invalid_spec_is_reported_in_one_line(tmp_path, old, new, message):
    error_message = get_ingest_error(tmp_path, SHOP_SPEC_YAML.replace(old, new))
    assert message in error_message
    assert "shop.yaml" in error_message
    assert "\n" not in error_message


def test_missing_spec_file_or_column_is_reported(tmp_path):
    result = run_clickmill("ingest", "shopp.yaml", "--data", ".", "--store", tmp_path)
    assert "no spec 'shopp.yaml'" in result.error_message
    assert "no file log.csv" in get_ingest_error(tmp_path, SHOP_SPEC_YAML)
    (tmp_path / "log.csv").write_text("page,at,user,ad,prize,hit\n")
    assert "no file ads.csv" in get_ingest_error(tmp_path, SHOP_SPEC_YAML)
    (tmp_path / "ads.csv").write_text("ad,brand\n")
    assert "log.csv has no column 'price', which tables.log.columns names" in get_ingest_error(tmp_path, SHOP_SPEC_YAML)


@pytest.mark.parametrize(
    "content",
    [("\ufeff" + SHOP_SPEC_YAML).replace("\n", "\r\n"), SHOP_SPEC_YAML.encode("utf-16"), "---" + SHOP_SPEC_YAML],
)
def test_encoding_and_line_endings_do_not_change_the_spec(tmp_path, content):
    assert load_spec(str(write_spec(tmp_path, content))) == load_shop_spec(tmp_path)


def test_overrides_replace_values_in_order(tmp_path):
    spec = load_shop_spec(
        tmp_path, "train.seed=3", "contexts={page: 2, fields: price}", "contexts.page=4", "train.epochs=2"
    )
    assert (spec.name, spec.train.seed, spec.train.epochs) == ("shop", 3, 2)
    assert spec.context_lengths == {"page": 4, "visited": 3}
    assert load_shop_spec(tmp_path, "impressions.predict=price = 1").impressions.predict == "price = 1"
    for override, message in {"train.seed": "dotted.key=value", "impressions.key.a=1": "is not a mapping"}.items():
        assert message in get_ingest_error(tmp_path, SHOP_SPEC_YAML, "--set", override)
    assert "train: unknown key 'sede'" in get_ingest_error(tmp_path, SHOP_SPEC_YAML, "--set", "train.sede=1")


def test_override_does_not_modify_other_aliases_of_an_anchor(tmp_path):
    text = SHOP_SPEC_YAML.replace("price: {number: price}", "price: &same {number: price}\n  twin: *same")
    features = load_spec(str(write_spec(tmp_path, text)), ["features.twin.in_page=true"]).features
    assert (features["price"].in_page, features["twin"].in_page) == (False, True)


def test_switching_model_drops_hyperparameters(tmp_path):
    assert load_shop_spec(tmp_path, model="dcn").model.hyperparameters == {"depth": 2}
    model = load_shop_spec(tmp_path, model="lr").model
    assert (model.name, model.features, model.hyperparameters) == ("lr", ["brand", "price"], {})


@pytest.mark.parametrize("name", list_builtin_specs())
def test_builtin_spec_round_trips_through_dict(name):
    spec = load_spec(name)
    assert Spec.from_dict(spec.to_dict(), name) == spec


def test_record_with_unsupported_format_is_rejected():
    with pytest.raises(UserError, match="has format 99"):
        IngestionRecord.from_json(b'{"format": 99}', "record")


_RUN_COMMANDS_SCRIPT = """
import sys
from jobs.cli import main
options = "--data d --store s"
for line in ("--help", f"ingest no {options}", f"features no {options}", f"run no {options}", "train no --store s"):
    sys.argv = ["clickmill", *line.split()]
    try:
        main()
    except SystemExit:
        pass
print("Loaded:", *sorted({"numpy", "pandas", "pyarrow", "pyspark", "torch"} & set(sys.modules)))
"""


def test_help_and_spec_errors_import_no_heavy_library(tmp_path):
    command = [sys.executable, "-c", _RUN_COMMANDS_SCRIPT]
    result = subprocess.run(command, capture_output=True, text=True, check=True, cwd=tmp_path)
    assert result.stderr.count("There is no spec 'no'") == 4
    assert result.stdout.endswith("Loaded:\n")
