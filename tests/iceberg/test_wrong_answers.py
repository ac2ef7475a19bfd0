"""Queries that plain pyiceberg gets wrong, with their right values."""

from decimal import Decimal
from uuid import UUID

import pyarrow as pa
import pytest
from pyiceberg import types as t

from tests.iceberg.answers import schema_of
from tests.iceberg.builder import TableBuilder
from tests.iceberg.samples import NAN


def ids(table, row_filter, **options):
    return sorted(table.scan(row_filter, ("id",), **options).to_arrow()["id"].to_pylist())


def partitioned(folder, values, **options):
    built = TableBuilder(folder, schema_of(id=t.LongType(), x=t.LongType()))
    built.partition_by(("x", "identity"))
    built.append([{"id": n, "x": x} for n, x in enumerate(values)], **options)
    return built.table()


@pytest.mark.parametrize("row_filter", ["x is nan", "x != 1", "not x < 9"])
def test_statistics_do_not_hide_nan(offload, create, row_filter):
    assert ids(offload(create(id=[0, 1], x=[1.0, NAN])), row_filter) == [1]


def test_nan_fails_a_comparison(offload, create):
    assert ids(offload(create(id=[0, 1, 2], x=[1.0, NAN, 5.0])), "x < 9.0") == [0, 2]


def test_a_null_partition_under_or(offload, tmp_path):
    assert ids(offload(partitioned(tmp_path, [1, 5, None, None])), "x < 2 or id = 2") == [0, 2]


def test_count_agrees_with_the_rows_of_a_null_partition(offload, tmp_path):
    table = offload(partitioned(tmp_path, [1, 2, None]))
    assert ids(table, "x != 1") == [1]
    assert table.scan("x != 1").count() == 1


def test_nulls_of_an_added_column_fail_in_old_and_new_files(offload, create):
    table = create(id=[0])
    table.update_schema().add_column("y", t.LongType()).commit()
    table.append(pa.table({"id": [1, 2, 3], "y": [None, 1, 2]}))
    assert ids(offload(table), "y != 1") == [3]


def test_a_filter_on_an_unselected_partition_column_that_files_lack(offload, tmp_path):
    assert ids(offload(partitioned(tmp_path, [1, 2, 2], omit=["x"])), "x = 2") == [1, 2]


def test_time_travel_binds_a_column_since_renamed(offload, create):
    table = create(id=[0, 1], x=[5, 6])
    then = table.current_snapshot().snapshot_id
    table.update_schema().rename_column("x", "y").commit()
    assert ids(offload(table), "x = 6", snapshot_id=then) == [1]


def test_time_travel_binds_a_column_since_dropped_and_added_again(offload, create):
    table = create(id=[0, 1], x=[5, 6])
    then = table.current_snapshot().snapshot_id
    table.update_schema().delete_column("x").commit()
    table.update_schema().add_column("x", t.LongType()).commit()
    table = offload(table)
    assert ids(table, "x = 6", snapshot_id=then) == [1]
    assert ids(table, "x = 6") == []


def test_a_float_promoted_to_double_compares_as_it_reads(offload, create):
    table = create(id=[0, 1], x=pa.array([0.1, 0.05], pa.float32()))
    table.update_schema().update_column("x", t.DoubleType()).commit()
    assert ids(offload(table), "x > 0.1") == [0]


def test_a_widened_decimal_takes_wide_literals(offload, create):
    table = create(id=[0, 1], x=pa.array([Decimal("1.50"), None], pa.decimal128(5, 2)))
    table.update_schema().update_column("x", t.DecimalType(20, 2)).commit()
    assert ids(offload(table), "x < 123456789.00") == [0]


def test_uuid_equality(offload, create):
    table = create(id=[0, 1], x=pa.array([UUID(int=1).bytes, UUID(int=2).bytes], pa.uuid()))
    assert ids(offload(table), f"x = '{UUID(int=2)}'") == [1]


def test_a_null_list_of_structs_stays_null(offload, tmp_path):
    element = t.StructType(t.NestedField(3, "a", t.LongType()))
    built = TableBuilder(tmp_path, schema_of(x=t.ListType(2, element, element_required=False)))
    built.append([{"x": None}, {"x": []}, {"x": [{"a": 1}, None]}])
    rows = offload(built.table()).scan().to_arrow()
    assert rows["x"].to_pylist() == [None, [], [{"a": 1}, None]]


def test_count_respects_the_limit(offload, create):
    table = offload(create(id=[0, 1, 2]))
    assert table.scan(limit=1).count() == 1
    assert table.scan("id > 0", limit=1).count() == 1


def test_a_long_string_that_the_manifest_bounds_omit(offload, plain_catalog):
    rows = pa.table({"id": [0, 1, 2, 3], "x": ["a", "b", "c", "z" * 5000]})
    table = plain_catalog.create_table(
        "db.t", rows.schema, properties={"write.parquet.row-group-limit": 2}
    )
    table.append(rows)
    assert ids(offload(table), "x > 'b'") == [2, 3]
