import json

import numpy as np
import pyarrow as pa
import pytest

from ctr_models.encoding.categorical import CategoricalEncoder
from ctr_models.encoding.id_map import IdMap
from jobs.analysis.screening.indicators import encode_indicators
from jobs.analysis.screening.report import build_screening_page, format_screening
from jobs.analysis.screening.screener import count_id_collisions, screen_table
from jobs.storage.store import Store
from schemas.training import EncodingConfig
from tests.tables import make_rows, make_spec, write_table


def screen_synthetic_table(directory, max_rows=100_000, **column_factories):
    rows, items = make_rows(10_000, days=5, signals=["ad", "price", "title"])
    replacements = {name: make_column(rows) for name, make_column in column_factories.items()}
    rows = pa.table({name: rows[name] for name in rows.column_names} | replacements)
    return screen_table(
        make_spec(split={"fractions": [0.6, 0.2, 0.2]}),
        Store(str(directory)),
        write_table(directory, rows, items),
        max_rows,
    )


def test_true_signals_rank_first_and_no_leak_is_reported(tmp_path):
    screening = screen_synthetic_table(tmp_path, max_rows=6000, device=lambda rows: pa.nulls(len(rows), pa.int64()))
    columns = {entry.name: entry for entry in screening.columns}
    assert (screening.rows, screening.sampled_from) == (6000, pytest.approx(8000, abs=3))
    assert (
        set(list(columns)[:3])
        == {name for name, entry in columns.items() if entry.l1_weight}
        == {"ad", "price", "title"}
    )
    assert screening.leaks == []
    assert (columns["ad"].distinct, columns["device"].coverage) == (60, 0)
    assert columns["title"].coverage == pytest.approx(0.8, abs=0.02)
    assert sum(entry.rows for entry in columns["ad"].ctr_by_value) == 6000
    low_price, high_price = columns["price"].ctr_by_value[3], columns["price"].ctr_by_value[-5]
    assert low_price.ctr > 2 * high_price.ctr
    json.dumps(screening.model_dump(), allow_nan=False)


def test_an_injected_leak_is_reported(tmp_path):
    screening = screen_synthetic_table(
        tmp_path, ad_ctr_clicks=lambda rows: 3.0 * rows["label"].to_numpy() + rows["ad_ctr"].to_numpy()
    )
    assert screening.leaks == ["ad_ctr"]
    build_screening_page("synthetic", screening).write_html(f"{tmp_path}/report.html")
    for output in (format_screening(screening), (tmp_path / "report.html").read_text("utf-8")):
        assert "looks like a leak: alone it reaches an AUC of 1.000" in output


def test_screening_ignores_the_test_rows(tmp_path):
    def flip_test_labels(rows):
        return np.where(np.arange(len(rows)) > 8010, 1 - rows["label"].to_numpy(), rows["label"]).astype(np.int8)

    assert screen_synthetic_table(tmp_path / "flipped", label=flip_test_labels) == screen_synthetic_table(
        tmp_path / "original"
    )


def test_collisions_count_the_ids_that_share_an_embedding_row():
    ids = np.repeat([11, 12, 13, 14, 15, 16], [1, 2, 3, 4, 5, 5])
    indicators = encode_indicators(pa.chunked_array([ids]))
    assert count_id_collisions(indicators, EncodingConfig(min_count=3)).model_dump() == {"ids": 2, "share": 3 / 20}
    assert count_id_collisions(indicators, EncodingConfig(min_count=1, max_ids=3)).model_dump() == {
        "ids": 3,
        "share": 6 / 20,
    }
    rows, _ = CategoricalEncoder(missing=0, buckets=7).encode_ids(
        pa.array(indicators.ids), IdMap(np.empty(0), np.empty(0))
    )
    collision_count = sum(rows.tolist().count(row) > 1 for row in rows)
    assert 0 < count_id_collisions(indicators, EncodingConfig(buckets=7)).ids == collision_count < 6
