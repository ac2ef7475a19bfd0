"""The statistics of our files neither stop nor mislead other readers."""

import math

import duckdb
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest


def written(filled, values, **properties):
    (task,) = filled(pa.table({"v": values}), **properties).scan().plan_files()
    return task.file.file_path.removeprefix("file://")


@pytest.mark.parametrize("length", [64, 65, 256, 257, 5000])
def test_fixed_length_bounds_are_whole_or_absent(filled, length):
    values = pa.array([b"a" * length, b"\xff" * length, None], pa.binary(length))
    path = written(filled, values)
    query = "select octet_length(stats_min_value::blob) from parquet_metadata(?)"
    assert duckdb.execute(query, [path]).fetchall() == [(length if length <= 256 else None,)]
    assert pq.read_table(path, filters=pc.field("v") == values[1]).num_rows == 1


@pytest.mark.parametrize(
    "values",
    [
        [math.nan, math.nan, 1.0, math.nan, -math.nan, 2.0, -0.0, -0.0, 0.0, 0.0, None, math.nan],
        ["a" * 63 + "é", "a" * 70, "\U0010ffff" * 20, "\U0010ffff" * 21, "", None],
        [b"\xff" * 70, b"\xff" * 71, b"\0" * 70, b""],
    ],
    ids=["floats", "strings", "bytes"],
)
def test_pyarrow_polars_and_duckdb_skip_no_row_group_with_awkward_bounds(filled, values):
    path = written(filled, values, **{"write.parquet.row-group-limit": "2"})
    for value in {value for value in values if value is not None and value == value}:
        expected = values.count(value)
        assert pq.read_table(path, filters=pc.field("v") == value).num_rows == expected
        assert len(pl.scan_parquet(path).filter(pl.col("v") == value).collect()) == expected
        query = "select count(*) from read_parquet(?) where v = ?"
        assert duckdb.execute(query, [path, value]).fetchall() == [(expected,)]
