"""Writes through our table give what pyiceberg's give, in aligned files."""

import pyarrow as pa
import pytest
from pyiceberg.exceptions import ValidationException
from pyiceberg.io.pyarrow import schema_to_pyarrow
from pyiceberg.table import Transaction
from pyiceberg.types import StringType

import lakehouse_offload as lo
from tests.lakes import IcebergLake, in_order, is_aligned, numbered, of_every_type

NAN = float("nan")


@pytest.fixture
def lake(tmp_path):
    return IcebergLake(tmp_path)


def empty_table(lake, rows, partition_by=(), **options):
    lake.create(rows.slice(0, 0), partition_by, **options)
    return lake.offloaded()


def partitions(table):
    return sorted(
        (task.file.file_path.partition("/data/")[2].rpartition("/")[0], task.file.record_count)
        for task in table.scan().plan_files()
    )


def test_every_type_is_written_as_pyiceberg_reads_it(lake):
    rows = of_every_type()
    table = empty_table(lake, rows)
    table.append(rows, snapshot_properties={"by": "test"})
    assert in_order(lake.offloaded_rows()) == in_order(rows)
    assert in_order(lake.rows().drop_columns("points")) == in_order(rows.drop_columns("points"))
    assert lake.rows().schema.field("text").type == pa.string()
    summary = table.current_snapshot().summary
    assert (summary.operation.value, summary["by"]) == ("append", "test")
    assert all(map(is_aligned, lake.files()))


@pytest.mark.parametrize(
    "partition_by",
    [
        ["flag", "text", "cents"],
        ["day", "instant", "bytes"],
        [("id", "bucket[2]"), ("text", "truncate[2]"), ("cents", "truncate[100]")],
        [("day", "month"), ("local", "hour"), ("instant", "day"), ("wide", "bucket[9]")],
        ["point.name", ("small", "void")],
    ],
    ids=str,
)
def test_partitions_are_those_of_pyiceberg(lake, tmp_path, partition_by):
    rows = pa.concat_tables([of_every_type()] * 2)
    (tmp_path / "plain").mkdir()
    plain = IcebergLake(tmp_path / "plain").create(rows, partition_by)
    table = empty_table(lake, rows, partition_by)
    table.append(rows.to_reader(2))
    assert partitions(table) == partitions(plain)
    assert in_order(lake.offloaded_rows()) == in_order(rows)


def test_columns_match_by_name_or_by_id_and_may_be_missing(lake):
    table = empty_table(lake, numbered(0, 1))
    with_ids = numbered(1, 2).cast(schema_to_pyarrow(table.schema()))
    table.update_schema().rename_column("text", "note").add_column("more", StringType()).commit()
    table.append(pa.table({"note": ["n"], "id": pa.array([0], pa.int32())}))
    table.append(with_ids)
    assert lake.rows().sort_by("id").to_pylist() == [
        {"id": 0, "part": None, "note": "n", "more": None},
        {"id": 1, "part": "p1", "note": "row 919", "more": None},
    ]


@pytest.mark.parametrize(
    ("condition", "kept"),
    [
        ("x < 9.0", [1, 3]),
        ("x is nan", [0, 2, 3]),
        ("x != 1.0", [0, 3]),
        ("x is null or x = 5.0", [0, 1]),
        ("x > 0.0 and id > 0", [0, 1, 3]),
        ("true", []),
    ],
)
@pytest.mark.parametrize("partition_by", [[], ["x"]], ids=str)
def test_a_filtered_overwrite_removes_just_what_a_scan_returns(lake, condition, kept, partition_by):
    rows = pa.table({"id": [0, 1, 2, 3], "x": [1.0, NAN, 5.0, None]})
    table = empty_table(lake, rows, partition_by)
    table.append(rows)
    matching = lake.offloaded_rows(condition)["id"].to_pylist()
    table.overwrite(pa.table({"id": [9], "x": [0.1]}), condition)
    assert lake.ids() == [*kept, 9] == sorted({0, 1, 2, 3, 9} - set(matching))
    assert all(map(is_aligned, lake.files()))


def test_an_overwrite_reaches_files_of_earlier_specs_and_writers(lake):
    lake.create(numbered(0, 6), ["part"]).update_spec().remove_field("part").commit()
    table = lake.offloaded()
    table.overwrite(numbered(6, 7), "ID < 2", case_sensitive=False)
    assert lake.ids() == [2, 3, 4, 5, 6]
    assert table.current_snapshot().summary["total-records"] == "5"


@pytest.mark.parametrize("column", ["text", "day", "instant", "cents", "flag", "x"])
def test_dynamic_overwrite(lake, column):
    rows = of_every_type().append_column("x", pa.array([0.1, NAN, None])).select(["id", column])
    table = empty_table(lake, rows, [column])
    table.append(rows)
    table.dynamic_partition_overwrite(rows.slice(1).set_column(0, "id", [[11, 12]]))
    assert sorted(lake.offloaded_rows()["id"].to_pylist()) == [0, 11, 12]


def test_upsert(lake):
    table = empty_table(lake, numbered(0, 3))
    table.append(numbered(0, 3))
    table.upsert(numbered(2, 4, parts=1), ["id"])
    assert lake.rows().sort_by("id")["part"].to_pylist() == ["p0", "p1", "p0", "p0"]
    assert all(map(is_aligned, lake.files()))


def test_a_transaction_sees_its_own_changes_and_commits_once(lake):
    table = empty_table(lake, numbered(0, 1))
    with table.transaction() as transaction:
        transaction.append(numbered(0, 6))
        transaction.update_schema().add_column("more", StringType()).commit()
        transaction.overwrite(pa.table({"id": [7], "more": ["m"]}), "id < 2")
        assert lake.ids() == []
    assert lake.ids() == [2, 3, 4, 5, 7]


def test_a_table_that_is_created_with_its_rows(lake):
    catalog = lo.load_catalog("test", **lake.properties)
    with catalog.create_table_transaction(lake.name, numbered(0, 1).schema) as transaction:
        transaction.append(numbered(0, 3))
    assert lake.ids() == [0, 1, 2]
    assert all(map(is_aligned, lake.files()))


def test_branches_and_tags(lake):
    table = lake.create(numbered(0, 3))
    start = table.current_snapshot().snapshot_id
    table.manage_snapshots().create_branch(start, "audit").create_tag(start, "first").commit()
    table = lake.offloaded()
    table.append(numbered(3, 5), branch="audit")
    table.overwrite(numbered(5, 6), "id = 0 or id = 3", branch="audit")
    assert sorted(table.scan().use_ref("audit").to_arrow()["id"].to_pylist()) == [1, 2, 4, 5]
    assert lake.ids() == [0, 1, 2]
    with pytest.raises(lo.OffloadError, match="is a tag"):
        table.append(numbered(6, 7), branch="first")


def test_concurrent_writes_are_retried_or_refused_as_by_pyiceberg(lake):
    lake.create(numbered(0, 3))
    appender, unrelated, overlapping = lake.offloaded(), lake.offloaded(), lake.offloaded()
    lake.append(numbered(10, 12))
    appender.append(numbered(20, 21))
    with pytest.raises(ValidationException):
        overlapping.overwrite(numbered(30, 31), "id >= 2")
    unrelated.overwrite(numbered(40, 41), "id = 0")
    assert lake.ids() == [1, 2, 10, 11, 20, 40]


def failing_stream():
    yield from numbered(0, 3).to_batches()
    raise ValueError("the stream broke")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (lambda: [1], "Expected pa.Table"),
        (lambda: pa.table({"id": [1], "other": [1]}), "more columns: other"),
        (lambda: pa.table({"id": ["1"]}), "Mismatch"),
        (
            lambda: pa.RecordBatchReader.from_batches(numbered(0, 1).schema, failing_stream()),
            "broke",
        ),
    ],
)
def test_bad_rows_change_nothing(lake, rows, message):
    lake.create(numbered(0, 3))
    files = lake.all_files()
    with pytest.raises(ValueError, match=message):
        lake.offloaded().overwrite(rows())
    assert lake.all_files() == files


def test_the_private_names_of_pyiceberg_that_we_use_still_exist(lake):
    table = lake.create(numbered(0, 1))
    transaction = Transaction(table)
    used = ["_stage", "_table", "_updates", "_requirements", "_snapshot_producers", "_failed"]
    assert [name for name in used if not hasattr(transaction, name)] == []
    assert callable(table._do_commit)


def test_a_handle_from_before_row_objects_were_enabled_flushes_them_too(cluster, tmp_path):
    properties = {
        **cluster.properties,
        "uri": f"sqlite:///{tmp_path}/c.db",
        "warehouse": f"file://{tmp_path}",
    }
    catalog = lo.load_catalog("c", **properties)
    catalog.create_namespace("db")
    row = pa.table({"id": [1], "text": ["last"]})
    early = catalog.create_table("db.t", row.schema)
    lo.enable_rows(catalog.load_table("db.t"), "id").upsert(
        pa.table({"id": [1], "text": ["first"]})
    )
    assert early.upsert(row, ["id"]).rows_updated == 1
    assert catalog.load_table("db.t").scan().to_arrow().to_pylist() == row.to_pylist()
