"""`lo.DeltaTable` takes deltalake's arguments and gives its results."""

import math
from datetime import date, datetime, timezone
from decimal import Decimal

import arro3.core
import deltalake
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
from deltalake.exceptions import TableNotFoundError
from pyarrow import fs
from pyarrow.compute import field

import lakehouse_offload as lo
from tests.sides import assert_same_rows

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

ROWS = pa.table(
    {
        "id": range(6),
        "year": [2023, 2024, None] * 2,
        "name": ["a", "b", None, "d", "e", "f"],
        "day": [date(2024, 1, day + 1) for day in range(6)],
        "price": pa.array([Decimal(n) / 4 for n in range(6)], pa.decimal128(9, 2)),
        "tags": [[{"text": "x"}], [], None] * 2,
    }
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a table")
    for part in (ROWS.slice(0, 3), ROWS.slice(3)):
        deltalake.write_deltalake(folder, part, partition_by=["year"], mode="append")
    return folder


@pytest.mark.parametrize("engine", ["pyarrow", "datafusion"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"columns": ["name", "id"]},
        {"filters": [("year", "=", 2024), ("id", ">", 1)]},
        {"filters": [[("name", "in", ["a", None])], [("day", ">=", date(2024, 1, 6))]]},
        {"filters": [("name", "not in", {"a", "b"})], "columns": ["id"]},
        {"filters": [("price", "<=", 0.5)]},
        {"filters": [("id", "=", 99)]},
    ],
    ids=str,
)
def test_tables_and_frames_equal_deltalakes(options, engine, path):
    ours, theirs = lo.DeltaTable(path), deltalake.DeltaTable(path)
    found, expected = (t.to_pyarrow_table(engine=engine, **options) for t in (ours, theirs))
    assert found.schema == expected.schema
    assert_same_rows(found, expected)
    found, expected = (t.to_pandas(engine=engine, **options) for t in (ours, theirs))
    assert found.dtypes.equals(expected.dtypes)
    assert sorted(found["id"]) == sorted(expected["id"])


@pytest.mark.parametrize(
    "options",
    [
        {"as_large_types": True},
        {"schema": pa.schema({"name": pa.large_string(), "id": pa.int32(), "year": pa.int64()})},
        {"parquet_read_options": ds.ParquetReadOptions(dictionary_columns=["name"])},
        {"file_pruning_predicate": "year = 2024 and id > 3"},
        {"file_pruning_predicate": [("year", "in", ["2023"])]},
        {"partitions": [("year", "=", "2024")]},
    ],
    ids=lambda options: next(iter(options)),
)
def test_datasets_equal_deltalakes(options, path):
    found, expected = (
        table(path).to_pyarrow_dataset(**options).to_table(filter=field("name") != "d")
        for table in (lo.DeltaTable, deltalake.DeltaTable)
    )
    assert found.schema == expected.schema
    assert_same_rows(found, expected)


def test_a_callers_filesystem_is_used(path, tmp_path):
    table = lo.DeltaTable(path)
    at_table, elsewhere = (
        fs.SubTreeFileSystem(str(p), fs.LocalFileSystem()) for p in (path, tmp_path)
    )
    assert_same_rows(table.to_pyarrow_table(filesystem=at_table), ROWS)
    with pytest.raises(lo.OffloadError, match="cannot read"):
        table.to_pyarrow_table(filesystem=elsewhere)


@pytest.mark.parametrize("columns", [None, [], ["name"]], ids=str)
@pytest.mark.parametrize("predicate", [None, "id > 2", "id > 2 and upper(name) != 'D'"])
def test_scan_equals_deltalakes(columns, predicate, path):
    reader = lo.DeltaTable(path).scan(columns, predicate)
    assert isinstance(reader, arro3.core.RecordBatchReader)
    found, expected = (
        pa.table(reader),
        pa.table(deltalake.DeltaTable(path).scan(columns, predicate)),
    )
    assert (found.schema, len(found)) == (expected.schema, len(expected))
    assert_same_rows(found, expected)


def test_time_travel(path):
    table = lo.DeltaTable(path, version=0)
    old = table.to_pyarrow_dataset()
    assert (table.names_version, len(table.to_pyarrow_table())) == (True, 3)
    table.update_incremental()
    assert (table.names_version, len(table.to_pyarrow_table()), old.count_rows()) == (False, 6, 3)
    table.load_as_version(datetime(2100, 1, 1, tzinfo=timezone.utc))
    assert (table.names_version, len(table.to_pyarrow_table())) == (True, 6)


@pytest.mark.parametrize(("version", "count"), [(0, 3), (None, 6)])
def test_wrapping_keeps_the_version(version, count, path):
    table = lo.offload(deltalake.DeltaTable(path, version), {"offload.mode": "never"})
    with lo.profile() as profile:
        assert len(table.to_pyarrow_table()) == count
    assert profile.row_groups_local == count
    assert table.names_version == (version is not None)
    assert lo.offload(table).settings.mode == "never"


def test_writes_through_the_handle_are_seen(tmp_path):
    table = lo.DeltaTable.create(tmp_path, ROWS.schema)
    assert table.to_pyarrow_table() == ROWS.slice(0, 0)
    deltalake.write_deltalake(table, ROWS, mode="append")
    table.delete("id < 4")
    assert_same_rows(table.to_pyarrow_table(), ROWS.slice(4))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"filters": field("x") < 9}, [1.0, 5.0]),
        ({"filters": [("x", "<", 9)]}, [1.0, 5.0]),
        ({"filters": field("x").is_nan()}, [math.nan]),
        ({"filters": (field("x") != 1) & (field("x") != 5)}, [math.nan]),
        ({"filters": "x > 9", "engine": "datafusion"}, [math.nan]),
        ({"filters": "x < 9", "engine": "datafusion"}, [1.0, 5.0]),
    ],
    ids=str,
)
def test_statistics_do_not_hide_nan(options, expected, side, tmp_path):
    deltalake.write_deltalake(tmp_path, pa.table({"x": [1, math.nan, 5]}))
    table = side.place(lo.DeltaTable(tmp_path, properties=side.properties))
    with side.reading():
        assert_same_rows(table.to_pyarrow_table(**options), pa.table({"x": expected}))


def test_tables_on_ceph(ceph_location, ceph_properties, storage_options):
    options = storage_options if ceph_location.startswith("s3") else None
    rows = ROWS.set_column(2, "name", [["a b", "é/%", None, "+", "+", ""]])
    deltalake.write_deltalake(ceph_location, rows, partition_by=["name"], storage_options=options)
    properties = {**ceph_properties, "offload.mode": "always"}
    table = lo.DeltaTable(ceph_location, storage_options=options, properties=properties)
    assert all(
        task.location.startswith(f"{ceph_location}/name=") for task in table.source().tasks()
    )
    with pytest.raises(lo.OffloadError):
        table.scan()
    lo.copy_to_pool(table)
    with lo.profile() as profile:
        assert_same_rows(table.to_pyarrow_table(), rows)
    assert profile.row_groups_offloaded == 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"engine": "spark"}, "unknown engine"),
        ({"filters": "id = 1"}, "require engine"),
        ({"filters": field("id") == 1, "engine": "datafusion"}, "require engine"),
        ({"filters": [("id", "~", 1)]}, "bad filter"),
        ({"filters": [("id", "~", 1)], "engine": "datafusion"}, "bad filter"),
        ({"columns": ["nmae"], "engine": "datafusion"}, "did you mean 'name'"),
        ({"partitions": [("nope", "=", "1")]}, "nope"),
    ],
)
def test_bad_arguments(options, message, path):
    with pytest.raises(lo.OffloadError, match=message):
        lo.DeltaTable(path).to_pyarrow_table(**options)


def test_a_missing_table_is_both_our_error_and_deltalakes(tmp_path):
    with pytest.raises(TableNotFoundError, match="no Delta table") as caught:
        lo.DeltaTable(tmp_path)
    assert isinstance(caught.value, lo.OffloadError)
