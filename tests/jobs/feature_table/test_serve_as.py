from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jobs.feature_table.retrieval import retrieve_features
from jobs.ingestion.pipeline import ingest_tables, read_scoring_input
from schemas.errors import UserError
from schemas.serving import make_serving_spec
from schemas.spec import Spec
from tests.shop import ShopProject, make_impressions

ZONE = "a'b\\n\" ${java.version} -- шина\n😀"
# By column: its type, its `serve_as`, the same value as logged, and another value.
COLUMNS = {
    "slot": ("int", -(2**31), -(2**31), 3),
    "ad": ("long", -(2**63), -(2**63), 3),
    "price": ("double", 1e-7, 1e-7, 3.0),
    "bid": ("double", 2, 2.0, 3.0),
    "zone": ("string", ZONE, ZONE, "b"),
    "top": ("boolean", True, True, False),
    "seen": ("timestamp", "2024-03-01 13:00:00.5", datetime(2024, 3, 1, 12, 0, 0, 500_000, UTC), datetime.now(UTC)),
}


def test_constants_give_the_features_of_the_same_logged_values(tmp_path, build_table, engine):
    (tmp_path / "data").mkdir()
    columns = {name: [logged, other, None] for name, (_, _, logged, other) in COLUMNS.items()}
    pq.write_table(pa.table(columns | {"id": [1, 2, 3], "click": [0, 1, 0]}), tmp_path / "data/log.parquet")
    features = {f"{name}_id": {"category": name, "serve_as": value} for name, (_, value, _, _) in COLUMNS.items()}
    features |= {
        "all_columns": {"cross": list(COLUMNS)},
        "amount": {"number": "log.price * bid + length(zone)"},
        "derived": {"category": "is_cheap"},
        "words": {"text": "zone"},
    }
    table = {
        "path": "log.parquet",
        "columns": {name: values[0] for name, values in COLUMNS.items()} | {"id": "long", "click": "int"},
        "derive": {"is_cheap": "price < 1 and id > 0"},
        "time_zone": "Europe/Berlin",
    }
    raw_spec = {"tables": {"log": table}, "features": features, "history": {"refresh": "10rows"}}
    spec = Spec.from_dict(raw_spec | {"impressions": {"from": "log", "key": "id", "label": "click"}}, "spec")

    def build_rows(spec):
        (file,) = build_table(spec).files
        return pq.read_table(file.path).sort_by("id").select(list(features)).to_pylist()

    logged_rows = build_rows(spec)
    assert all(logged_rows[0][name] != logged_rows[1][name] for name in features)
    assert build_rows(make_serving_spec(spec)) == [logged_rows[0]] * 3


def test_value_of_another_type_than_its_derived_column_is_rejected(tmp_path, build_table):
    shop = ShopProject(tmp_path)
    shop.write_day(0, make_impressions(0, page_count=2))
    spec = shop.load_spec("tables.shown.derive={is_top: slot = 1}", "features.top={category: is_top, serve_as: 1}")
    build_table(spec)
    tables = ingest_tables(spec, shop.data_directory, shop.store)
    rows = read_scoring_input(spec, f"{shop.data_directory}/shown-0.csv", tables, str(tmp_path / "input"))
    with pytest.raises(UserError, match="1 is not a value of 'is_top', which has type boolean"):
        retrieve_features(spec, shop.store, tables, rows, [], str(tmp_path / "output"), allow_stale=False)
