"""Format detection and parsing of raw files, as the scan tasks run them but without an engine."""

import csv
import gzip
import io
import json
import random
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake

from jobs.ingestion.discovery import find_raw_files
from jobs.ingestion.formats import readers
from jobs.ingestion.formats.detection import resolve_file_schemas
from jobs.ingestion.formats.parsing import count_rows, get_parsed_schema, parse_split
from jobs.ingestion.formats.readers import SPLIT_BYTES, plan_splits
from schemas.errors import UserError
from schemas.tables import TableConfig

COLUMNS = {"AdID": "long", "title": "string", "price": "double"}
ROWS = [(1, "Обувь, 38", 1.5), (2, None, None)]
CSV_TEXT = 'AdID,title,price\n1,"Обувь, 38",1.5\n2,,\n'


def read_rows(path, columns, split_bytes=SPLIT_BYTES, **settings):
    """Parse the files at `path`. Returns the accepted rows as tuples, and the rejected rows as (detail, text)."""
    table = TableConfig(path=path.name, columns=columns, **settings)
    schemas = resolve_file_schemas("log", table, find_raw_files(str(path.parent), path.name))
    splits = [split for schema in schemas for split in plan_splits(schema, table, split_bytes)]
    batches = [batch for split in splits for batch in parse_split(split, table)]
    rows = pa.Table.from_batches(batches, get_parsed_schema(table)).to_pylist()
    accepted = [tuple(row[name] for name in table.column_names) for row in rows if not row["_reason"]]
    return accepted, [(row["_detail"], row["_text"]) for row in rows if row["_reason"]]


def write_file(tmp_path, content, name="log.csv"):
    path = tmp_path / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.mark.parametrize(
    "content",
    [
        CSV_TEXT,
        CSV_TEXT.rstrip(),
        "\ufeff" + CSV_TEXT.replace("\n", "\r\n"),
        CSV_TEXT.replace("\n", "\r"),
        "Export of 3 May, all ads\n\n" + CSV_TEXT,
        CSV_TEXT.replace("\n2", "\n\n,,\n  \n2") + "\n\n",
        "sep=;\nAdID;title;price\n1;Обувь, 38;1,5\n2;;\n",
        " Price |extra| ad_id |TITLE\n1.5|x|001|Обувь, 38\n|y|2.0|\n",
        "AdID\ttitle\tprice\n1\tОбувь, 38\t1.5\n2\t\t\n",
        '"AdID","title","price"\n"1","Обувь, 38","1.5"\n"2","",""\n',
        'AdID, title, price\n1, "Обувь, 38", 1.5\n2, , \n',
        '{"AdID": 1, "title": "Обувь, 38", "price": 1.5}\n\n{"AdID": 2}\n',
        '{"adid": "1", "title": "Обувь, 38", "price": "1,5"}\n{"adid": 2.0, "price": null}\n',
    ],
)
def test_format_variants_parse_to_the_same_rows(tmp_path, content):
    assert read_rows(write_file(tmp_path, content), COLUMNS) == (ROWS, [])
    write_file(tmp_path, gzip.compress(content.encode()), "compressed.csv.gz")
    assert read_rows(tmp_path / "compressed.csv", COLUMNS) == (ROWS, [])


@pytest.mark.parametrize("encoding", ["cp1251", "utf-16"])
def test_non_utf8_file_requires_the_encoding_setting(tmp_path, encoding):
    path = write_file(tmp_path, CSV_TEXT.encode(encoding))
    assert read_rows(path, COLUMNS, encoding=encoding) == (ROWS, [])
    try:
        message = read_rows(path, COLUMNS)[1][0][0]
    except UserError as error:
        message = str(error)
    assert "encoding" in message


def test_literal_quotes_and_quoted_fields_can_be_mixed(tmp_path):
    titles = {
        '"open': '"open',
        'monitor 17"': 'monitor 17"',
        '"Romeo" shoes': '"Romeo" shoes',
        '"say ""hi"""': 'say "hi"',
        '"two\nlines"': "two\nlines",
        '"a\ttab"': "a\ttab",
        '"': '"',
        r'"say \"hi\""': 'say "hi"',
    }
    text = "AdID\ttitle\tprice\n" + "".join(f"{ad}\t{title}\t1\n" for ad, title in enumerate(titles))
    assert read_rows(write_file(tmp_path, text), COLUMNS) == (
        [(ad, title, 1) for ad, title in enumerate(titles.values())],
        [],
    )


@pytest.mark.parametrize("split_bytes", [7, 64, 1001])
def test_each_row_is_read_once_for_any_split_size(tmp_path, split_bytes):
    rng = random.Random(split_bytes)
    fragments = ["x", ",", "\n", '"', "я", "1,b,2"]
    rows = [(ad, f"a{''.join(rng.choices(fragments, k=6))}z", 0.5) for ad in range(80)]
    text = io.StringIO()
    csv.writer(text).writerows([COLUMNS, *rows])
    assert read_rows(write_file(tmp_path, "A title\n" + text.getvalue()), COLUMNS, split_bytes) == (rows, [])
    lines = "".join(json.dumps(dict(zip(COLUMNS, row, strict=True))) + "\n" for row in rows)
    assert read_rows(write_file(tmp_path, lines, "log.jsonl"), COLUMNS, split_bytes) == (rows, [])
    table = pa.Table.from_pylist([dict(zip(COLUMNS, row, strict=True)) for row in rows])
    pq.write_table(table, tmp_path / "log.parquet", row_group_size=9)
    assert read_rows(tmp_path / "log.parquet", COLUMNS, split_bytes) == (rows, [])


def test_gzip_chunks_end_at_row_boundaries(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "SPLIT_BYTES", 1 << 20)
    rows = [(ad, "line\n" * 20 + "end", 1.0) for ad in range(25_000)]
    text = "AdID,title,price\n" + "".join(f'{ad},"{title}",1\n' for ad, title, _ in rows)
    assert read_rows(write_file(tmp_path, gzip.compress(text.encode(), 1), "log.csv.gz"), COLUMNS) == (rows, [])


def test_unreadable_rows_keep_their_text_and_row_numbers(tmp_path):
    path = write_file(tmp_path, "1,a,1\n\n2,b\nx,c,1\n4,d,1,9\n5,e,1\n")
    accepted, rejected = read_rows(path, COLUMNS, header=False)
    assert accepted == [(1, "a", 1), (5, "e", 1)]
    assert rejected == [
        ("it has 2 fields, not 3", "2,b"),
        ("'AdID' has the value 'x', which is not of type long", "x,c,1"),
        ("it has 4 fields, not 3", "4,d,1,9"),
    ]
    table = TableConfig(path="log.csv", columns=COLUMNS, header=False)
    (schema,) = resolve_file_schemas("log", table, find_raw_files(str(tmp_path), "log.csv"))
    (split,) = plan_splits(schema, table)
    (batch,) = parse_split(replace(split, first_row=10), table)
    assert dict(zip(batch["_row"].to_pylist(), batch["AdID"].to_pylist(), strict=True))[14] == 5


@pytest.mark.parametrize("split_bytes", [100_000, 1 << 24])
def test_oversized_value_is_rejected_instead_of_truncated(tmp_path, split_bytes):
    path = write_file(tmp_path, f"AdID,price,title\n1,1,a\n2,1,{'b' * 900_000}\n3,1,c\n")
    accepted, rejected = read_rows(path, COLUMNS, split_bytes)
    assert accepted == [(1, "a", 1), (3, "c", 1)]
    assert "longer than the limit" in rejected[0][0]


@pytest.mark.parametrize(
    "middle",
    ["", "\n", "\r\n", "\r", " \n", ",\n", "user,ad\n", " user , ad\n", "x\n", 'x,"y\nz"\n', "é,x\n", "x,y\rx,y\n"],
)
@pytest.mark.parametrize("ending", ["", "\n", "\r\n", "\n\n"])
def test_row_count_equals_the_number_of_parsed_rows(tmp_path, middle, ending):
    write_file(tmp_path, f"user,ad\nu1,a1\r\n{middle}u2,a2{ending}")
    table = TableConfig(path="log.csv", columns={"user": "string", "ad": "string"})
    (schema,) = resolve_file_schemas("log", table, find_raw_files(str(tmp_path), "log.csv"))
    (split,) = plan_splits(schema, table)
    assert count_rows(split, table) == sum(map(len, parse_split(split, table)))


def test_repeated_header_is_skipped(tmp_path):
    accepted, rejected = read_rows(
        write_file(tmp_path, "user,ad\nu1,a1\nuser,ad\nu2,a2\n"), {"user": "string", "ad": "string"}
    )
    assert (accepted, rejected) == ([("u1", "a1"), ("u2", "a2")], [])


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        ("AdID,titel,price\n1,a,1\n", {}, "log.csv has no column 'title'.*Did you mean 'titel'"),
        ("AdID,title,price,price\n1,a,1,2\n", {}, "2 columns named 'price'"),
        ("1,a\n", {"header": False}, "rows of 2 fields"),
        (b"PK\x03\x04\x14\x00\x00", {}, "neither Parquet nor text"),
        (b"PAR1 and no more", {}, "Cannot read"),
    ],
)
def test_mismatched_or_unsupported_file_raises(tmp_path, content, settings, message):
    with pytest.raises(UserError, match=message):
        read_rows(write_file(tmp_path, content), COLUMNS, **settings)


def test_parallel_lists_are_exploded_together(tmp_path):
    pages = [
        {"page": {"id": 1}, "ads": [{"id": 7, "click": 1}, {"id": 8, "click": 0}]},
        {"page": {"id": 2}, "ads": []},
        {"page": {"id": 3}, "ads": [{"id": 9, "click": None}]},
    ]
    pq.write_table(pa.Table.from_pylist(pages), tmp_path / "log.parquet")
    columns = {"page.id": "long", "ads.id": "array<long>", "ads.click": "array<int>"}
    for path in (tmp_path / "log.parquet", write_file(tmp_path, "\n".join(map(json.dumps, pages)), "log.jsonl")):
        accepted, rejected = read_rows(
            path, columns, explode={"ad": "ads.id", "click": "ads.click"}, element_number="position"
        )
        assert accepted == [(1, 1, 7, 1), (1, 2, 8, 0), (3, 1, 9, None)]
        assert len(rejected) == 1
    unequal_lists_path = write_file(tmp_path, "page.id\tads.id\tads.click\n1\t7,8\t1\n2\t9\t0\n")
    accepted, rejected = read_rows(unequal_lists_path, columns, explode={"ad": "ads.id", "click": "ads.click"})
    assert (accepted, rejected) == ([(2, 9, 0)], [("its lists differ in length", "1\t7,8\t1")])


def test_hive_directories_become_columns(tmp_path):
    write_file(tmp_path, "ad\n5\n", "log/day=2/p.csv")
    write_file(tmp_path, gzip.compress(b"ad\n5\n"), "log/day=10/p.csv.gz")
    assert read_rows(tmp_path / "log", {"ad": "long", "day": "int"}) == ([(5, 2), (5, 10)], [])


def test_delta_table_is_read_at_its_latest_version(tmp_path):
    path = tmp_path / "log"
    write_deltalake(path, pa.table({"ad": [1, 2, 3], "site": ["a b/c", "d", "d"]}), partition_by="site")
    DeltaTable(path).delete("ad = 2")
    write_deltalake(path, pa.table({"ad": [4], "site": ["d"], "price": [1.5]}), mode="append", schema_mode="merge")
    accepted, _ = read_rows(path, {"ad": "long", "site": "string", "price": "double"})
    assert sorted(accepted) == [(1, "a b/c", None), (3, "d", None), (4, "d", 1.5)]
