import math
import os
import pickle
from decimal import Decimal

import deltalake
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from pyarrow.compute import field

import lakehouse_offload as lo
from lakehouse_offload.formats.parquet.source import ParquetSource
from tests.sides import assert_same_rows

ROWS = pa.table(
    {"id": range(6), "year": [2023, 2024, None] * 2, "city": ["a b", "é/%", None, "x", "x", "x"]}
)


def write_partitioned(folder, filesystem=None):
    options = {"partitioning": ["year", "city"], "partitioning_flavor": "hive"}
    ds.write_dataset(ROWS, folder, format="parquet", filesystem=filesystem, **options)


@pytest.mark.parametrize(
    "condition",
    [ds.scalar(True), field("year") == 2024, field("city").is_null() | (field("id") == 1)],
    ids=str,
)
def test_hive_folder(condition, side, tmp_path):
    write_partitioned(tmp_path)
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / ".part-0.parquet.crc").write_text("not data")
    dataset = side.place(lo.open_parquet(tmp_path, side.properties))
    expected = ds.dataset(tmp_path, partitioning="hive").to_table()
    with side.reading():
        assert dataset.to_table(filter=condition) == expected.filter(condition)


def test_partitions_are_pruned_unopened(tmp_path):
    write_partitioned(tmp_path)
    dataset = lo.open_parquet(tmp_path)
    for location in dataset.files:
        if "year=2024" not in location:
            os.remove(location)
    assert sorted(dataset.to_table(filter=field("year") == 2024)["id"].to_pylist()) == [1, 4]


def test_folder_on_s3(s3_prefix, ceph_properties):
    from pyiceberg.io.pyarrow import PyArrowFileIO

    filesystem = PyArrowFileIO(ceph_properties).fs_by_scheme("s3", "lake")
    write_partitioned(s3_prefix.removeprefix("s3://"), filesystem)
    dataset = lo.open_parquet(s3_prefix + "/", {**ceph_properties, "offload.mode": "always"})
    lo.copy_to_pool(dataset)
    with lo.profile() as profile:
        assert_same_rows(dataset.to_table(), ROWS)
    assert profile.row_groups_offloaded == 6


@pytest.mark.parametrize(
    "values",
    [
        pa.array(["a", None, "b"]).dictionary_encode(),
        pa.array([["a"], None, []], pa.list_(pa.dictionary("int8", "string"))),
        pa.array(["a", None, "b"], pa.large_string()),
        pa.array(["a", None, "b"], pa.string_view()),
        pa.array([[1, 2], [3, 4], [5, None]], pa.list_(pa.int8(), 2)),
        pa.array([[1], None, []], pa.large_list(pa.int8())),
        pa.array([1, None, 2**64 - 1], pa.uint64()),
        pa.array([1, None, 2], pa.timestamp("s", "Asia/Tokyo")),
        pa.array([1, None, 2], pa.timestamp("ns")),
        pa.array([1, None, 2], pa.duration("ms")),
        pa.array([1, None, 2], pa.time32("s")),
        pa.array([0, None, 86_400_000], pa.date64()),
        pa.array([Decimal(1), None, Decimal(10**50)], pa.decimal256(60, 0)),
        pa.array([Decimal(1), None, Decimal(2)], pa.decimal32(5, 1)),
        pa.array([b"a" * 16, None, b"b" * 16], pa.uuid()),
        pa.array(["{}", None, "1"], pa.json_()),
        pa.nulls(3),
    ],
    ids=lambda values: str(values.type),
)
def test_arrow_types_come_back(values, side, tmp_path):
    path = tmp_path / "rows.parquet"
    pq.write_table(pa.table({"id": range(3), "v": values}), path)
    dataset, expected = side.place(lo.open_parquet(path, side.properties)), ds.dataset(path)
    assert dataset.schema == expected.schema
    assert dataset.to_table().to_pylist() == expected.to_table().to_pylist()
    rows = expected.to_table()
    conditions = [field("v").is_null()]
    if not (pa.types.is_nested(values.type) or hasattr(values, "storage") or values.null_count > 1):
        conditions.append(field("v") == rows["v"][2])
    for condition in conditions:
        found = dataset.to_table(["id"], condition)
        assert found == ds.dataset(rows).to_table({"id": field("id"), "c": condition}).filter(
            field("c")
        ).select(["id"])


def test_list_views_are_read_as_lists(tmp_path):
    values = [[1], None, []]
    pq.write_table(pa.table({"v": pa.array(values, pa.list_view(pa.int8()))}), tmp_path / "a")
    assert lo.open_parquet(tmp_path).to_table()["v"].to_pylist() == values


def test_files_that_differ_are_read_in_the_first_ones_schema(tmp_path):
    pq.write_table(pa.table({"a": [1], "b": ["x"]}), tmp_path / "1.parquet")
    pq.write_table(pa.table({"c": [0], "a": pa.array([2], pa.int8())}), tmp_path / "2.parquet")
    assert lo.open_parquet(tmp_path).to_table() == pa.table({"a": [1, 2], "b": ["x", None]})


@pytest.mark.parametrize("condition", [field("x").is_nan(), field("x") != 1], ids=str)
def test_statistics_do_not_hide_nan(condition, side, tmp_path):
    pq.write_table(pa.table({"x": [1.0, math.nan]}), tmp_path / "rows.parquet")
    dataset = side.place(lo.open_parquet(tmp_path, side.properties))
    with side.reading():
        assert_same_rows(dataset.to_table(filter=condition), pa.table({"x": [math.nan]}))


@pytest.mark.parametrize("spelling", ["{}/", "file://{}", "~/data", "data", "./data/../data"])
def test_spellings_of_a_path(spelling, tmp_path, monkeypatch):
    write_partitioned(tmp_path / "data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    dataset = lo.open_parquet(spelling.format(tmp_path / "data"))
    monkeypatch.chdir("/")
    assert_same_rows(pickle.loads(pickle.dumps(dataset)).to_table(), ROWS)


@pytest.mark.parametrize(
    ("name", "message"), [("missing", "no file or folder"), ("notes.txt", "as Parquet")]
)
def test_bad_paths(name, message, tmp_path):
    (tmp_path / "notes.txt").write_text("no Parquet here")
    with pytest.raises(lo.OffloadError, match=message):
        ParquetSource(tmp_path / name)


def test_a_delta_table_is_not_read_as_plain_files(tmp_path):
    deltalake.write_deltalake(tmp_path / "t", pa.table({"id": [1]}))
    for folder in (tmp_path, tmp_path / "t"):
        with pytest.raises(lo.InvalidInputError, match="/t is a Delta table"):
            lo.open_parquet(folder)


def test_loose_files_on_ceph_are_pointed_to_copy(cephfs_dir, ceph_properties):
    pq.write_table(pa.table({"id": range(100)}), path := cephfs_dir / "a b.parquet")
    with pytest.warns(lo.OffloadWarning, match=f"lakehouse-offload copy '{path}'"):
        lo.open_parquet(path, ceph_properties).to_table()
