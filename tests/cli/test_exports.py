"""`-o FILE`, and results too wide for the terminal."""

import datetime as dt
import json
from decimal import Decimal

import openpyxl
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

from lakehouse_offload.cli.main import cli

ROWS = pa.table(
    {
        "text": ["=1+1", "", None, 'a,"b"\r\né', "<r><t>x</t></r>", "007"],
        "big": [2**63 - 1, 1, None, -5, 10**15 - 1, 10**15 + 1],
        "price": pa.array([0, Decimal("1e-9"), None, 10**20, 2, 3], pa.decimal128(38, 10)),
        "real": [0.1 + 0.2, float("inf"), None, 1e300, -0.0, 1.0],
        "at": pa.array([1, 10**6, None, -(2**62), 0, 0], pa.timestamp("ns")),
        "day": [dt.date(2026, 1, 31), dt.date(1, 1, 1), None, *[dt.date(2000, 1, 1)] * 3],
    }
)


def run(*arguments, **options):
    return CliRunner().invoke(cli, list(map(str, arguments)), **options)


@pytest.fixture(params=["scan", "sql"])
def export(request, tmp_path):
    pq.write_table(ROWS, source := tmp_path / "source.parquet")

    def written(name):
        table = source if request.param == "scan" else f"from '{source}'"
        result = run(request.param, table, "-o", tmp_path / name)
        assert (result.exit_code, result.stdout) == (0, ""), result.output
        return tmp_path / name

    return written


def test_parquet_csv_and_json_keep_every_value(export):
    assert pq.read_table(export("out.PARQUET")) == ROWS
    options = pyarrow.csv.ConvertOptions(
        column_types=ROWS.schema, strings_can_be_null=True, quoted_strings_can_be_null=False
    )
    assert pyarrow.csv.read_csv(export("out.csv"), convert_options=options) == ROWS
    lines = [json.loads(line) for line in export("out.jsonl").read_bytes().splitlines()]
    for name in ("text", "big"):
        assert [line[name] for line in lines] == ROWS[name].to_pylist()


def test_a_spreadsheet_has_text_where_it_would_change_a_value(export):
    sheet = openpyxl.load_workbook(export("out.xlsx")).active
    found = {name: values for name, *values in sheet.iter_cols(values_only=True)}
    assert (sheet["A2"].value, sheet["A2"].data_type) == ("=1+1", "s")
    assert found["text"][4:] == ["<r><t>x</t></r>", "007"]
    assert found["big"] == [str(2**63 - 1), 1, None, -5, 10**15 - 1, str(10**15 + 1)]
    assert found["real"][:4] == [0.1 + 0.2, "inf", None, 1e300]
    assert found["day"][:3] == [dt.datetime(2026, 1, 31), "0001-01-01", None]
    assert found["at"][:2] == [
        "1970-01-01 00:00:00.000000001",
        dt.datetime(1970, 1, 1, 0, 0, 0, 1000),
    ]


@pytest.mark.parametrize(
    ("query", "name", "message"),
    [
        ("from range(1048576)", "old.xlsx", "at most 1,048,575 rows"),
        ("select repeat('x', 40000) long", "old.xlsx", "characters in a cell (long)"),
        ("select if(range < 3e6, '1', 'x')::int from range(4000000)", "old.parquet", "convert"),
        ("select 1", "old.txt", ".parquet, .csv"),
    ],
)
def test_a_failure_leaves_the_old_file(query, name, message, tmp_path):
    (tmp_path / name).write_text("old")
    result = run("sql", query, "-o", tmp_path / name)
    assert result.exit_code != 0
    assert message in result.output + str(result.exception)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_what_only_a_query_gives(tmp_path):
    for rest, rows in (("", 1), ("limit 0", 0)):
        run("sql", f"select interval 1 day a, 2 a {rest}", "-o", tmp_path / "out.parquet")
        assert (
            pq.read_table(tmp_path / "out.parquet").to_pylist() == [{"a": "1 day", "a_1": 2}][:rows]
        )


def test_values_that_arrow_lacks_are_written_as_duckdb_shows_them():
    texts = {
        "date": "infinity",
        "timestamp": "-infinity",
        "timestamptz": "infinity",
        "bit": "101",
        "bignum": str(10**45),
        "uhugeint": str(2**128 - 1),
        "timetz": "01:02:03+04",
        "interval[]": "[1 day]",
        "variant": "a",
    }
    query = "select " + ", ".join(f"'{text}'::{kind} a" for kind, text in texts.items())
    assert run("sql", query).stdout.splitlines()[1].split(",") == list(texts.values())
    assert list(json.loads(run("sql", query, "-f", "json").stdout).values()) == list(texts.values())


def test_a_wide_result_names_the_columns_that_it_leaves_out():
    query = "select " + ", ".join(f"1234567890 as c{n}" for n in range(5))
    shown = run("sql", query, "-f", "table", env={"TTY_COMPATIBLE": "1", "COLUMNS": "40"}).output
    assert shown.count("1234567890") == 3
    assert shown.endswith("2 columns did not fit: c3, c4\n")
