"""Schemas change under pending rows, which are not rewritten."""

from decimal import Decimal

import deltalake
import pyarrow as pa
import pytest
from pyiceberg.types import DecimalType, DoubleType, IntegerType, LongType, StringType

import lakehouse_offload as lo
from lakehouse_offload.rowstore import flush
from tests.delta.builder import TableBuilder
from tests.lakes import DeltaLake, IcebergLake, numbered
from tests.rows.helpers import by_id, current, raw_objects

SCHEMA = pa.schema(
    {
        "id": pa.int32(),
        "n": pa.int32(),
        "x": pa.float32(),
        "d": pa.decimal128(5, 2),
        "gone": pa.string(),
        "point": pa.struct({"a": pa.int32(), "b": pa.string()}),
    }
)
ROW = {"id": 1, "n": 2, "x": 0.5, "d": Decimal("-1.25"), "gone": "g", "point": {"a": 1, "b": "b"}}


@pytest.fixture
def iceberg(tmp_path, cluster):
    lake = IcebergLake(tmp_path, cluster=cluster)
    lake.create(pa.Table.from_pylist([{**ROW, "n": 0}], SCHEMA))
    return lake


def test_iceberg(iceberg):
    rows = lo.enable_rows(iceberg.offloaded(), "id")
    rows.upsert([ROW])
    before, snapshot = raw_objects(rows.table), rows.table.current_snapshot()
    with rows.table.update_schema() as schema:
        for name, kind in [("id", LongType()), ("n", LongType()), ("x", DoubleType())]:
            schema.update_column(name, kind)
        schema.update_column("d", DecimalType(20, 2))
        schema.delete_column("gone")
        schema.delete_column(("point", "b"))
        schema.add_column("plain", StringType())
        schema.add_column("five", IntegerType(), default_value=5)
    with rows.table.transaction() as transaction, transaction.update_schema() as schema:
        schema.add_column("gone", StringType())
        schema.add_column(("point", "b"), StringType(), default_value="new")
        schema.rename_column("id", "key")
        schema.rename_column(("point", "a"), "z")
    assert (raw_objects(rows.table), rows.table.current_snapshot()) == (before, snapshot)
    wanted = {
        **{name: ROW[name] for name in ("n", "x", "d")},
        **{"key": 1, "plain": None, "five": 5, "gone": None, "point": {"z": 1, "b": "new"}},
    }
    assert rows.get({"key": 1}) == wanted
    assert iceberg.offloaded_rows("five = 5 and gone is null").to_pylist() == [wanted]
    rows.update({"key": 1}, {"n": 2**40, "five": None})
    rows.flush()
    assert iceberg.rows().to_pylist() == [{**wanted, "n": 2**40, "five": None}]


def test_delta_with_column_mapping(tmp_path, cluster):
    builder = TableBuilder(tmp_path / "t", SCHEMA, features=["columnMapping"])
    builder.append(pa.Table.from_pylist([{**ROW, "n": 0}], builder.schema))
    lake = DeltaLake(tmp_path, cluster=cluster)
    rows = lo.enable_rows(lake.offloaded(), "id")
    rows.upsert([ROW])
    fields = {field.name: field for field in builder.schema}
    builder.version, builder.configuration = lake.version(), lake.open().metadata().configuration
    fields |= {"id": fields["id"].with_name("key"), "gone": pa.field("gone", pa.string())}
    builder.set_schema(fields.values())
    wanted = {"key": 1, **{name: ROW[name] for name in ("n", "x", "d", "point")}, "gone": None}
    assert rows.get({"key": 1}) == wanted
    assert lake.offloaded_rows().to_pylist() == [wanted]
    rows.flush()
    assert lake.rows().to_pylist() == [wanted]


def test_delta_by_name_and_type(tmp_path, cluster):
    lake = DeltaLake(tmp_path, cluster=cluster)
    rows = lo.enable_rows(lake.create(pa.Table.from_pylist([ROW], SCHEMA)), "id")
    rows.update({"id": 1}, {"n": 3})
    later = {
        "id": "int64",
        "N": "float64",
        "d": pa.decimal128(9, 4),
        "gone": "int64",
        "new": "bool",
    }
    empty = pa.schema(later).empty_table()
    deltalake.write_deltalake(lake.location, empty, mode="overwrite", schema_mode="overwrite")
    assert current(lake) == {1: {"id": 1, "N": 3.0, "d": ROW["d"], "gone": None, "new": None}}


@pytest.mark.parametrize("pending", [True, False])
def test_a_changed_key_is_reported(iceberg, pending):
    rows = lo.enable_rows(iceberg.offloaded(), "id")
    rows.upsert([ROW] if pending else [])
    rows.table.update_schema().delete_column("id").commit()
    rows.table.update_schema().add_column("id", IntegerType()).commit()
    calls = [lambda: rows.get({"id": 1}), *([iceberg.offloaded_rows, rows.flush] * pending)]
    for call in calls:
        with pytest.raises(lo.UnsupportedError, match=r"key column 'id' .* was dropped"):
            call()
    lo.disable_rows(rows.table, discard=pending)
    assert iceberg.offloaded_rows()["n"].to_pylist() == [0]


def test_a_column_added_during_a_flush_keeps_its_values(iceberg, monkeypatch):
    rows = lo.enable_rows(iceberg.offloaded(), "id")
    rows.upsert([ROW])
    require_flushed = flush.require_flushed

    def after_the_table_is_loaded(*arguments):
        monkeypatch.undo()
        iceberg.open().update_schema().add_column("late", StringType()).commit()
        rows.update({"id": 1}, {"late": "kept"})
        require_flushed(*arguments)

    monkeypatch.setattr(flush, "require_flushed", after_the_table_is_loaded)
    rows.flush()
    assert iceberg.rows()["late"].to_pylist() == ["kept"]


def test_an_old_handle_keeps_its_columns_or_says_why_not(tmp_path, cluster):
    lake = IcebergLake(tmp_path, cluster=cluster)
    lake.create(numbered(0, 2))
    rows = lo.enable_rows(lake.offloaded(), "id")
    old = lake.offloaded()
    rows.table.update_schema().add_column("new", StringType()).delete_column("text").commit()
    rows.update({"id": 0}, {"part": "moved"})
    rows.flush()
    assert by_id(old.scan(selected_fields=("id", "part")).to_arrow())[0]["part"] == "moved"
    with pytest.raises(lo.ConflictError, match=r"'text' .* load the table again"):
        old.scan().to_arrow()


def test_a_column_that_is_left_out_gets_its_write_default(iceberg):
    rows = lo.enable_rows(iceberg.offloaded(), "id")
    rows.table.update_schema().add_column("size", StringType(), default_value="old").commit()
    rows.table.update_schema().set_default_value("size", "new").commit()
    rows.upsert([ROW])
    assert rows.get({"id": 1})["size"] == "new"
