"""An Iceberg upsert matches keys of any type, and writes only what differs."""

import datetime as dt
import math
import random
import uuid
from decimal import Decimal

import pyarrow as pa
import pytest
from pyiceberg.schema import Schema
from pyiceberg.table import Table
from pyiceberg.types import LongType, NestedField, StringType, StructType

import lakehouse_offload as lo
from lakehouse_offload.errors import ConflictError
from lakehouse_offload.writing import keys

POINT = pa.struct([("x", pa.float64()), ("s", pa.string())])
# Each has four values that differ, as keys and as values.
VALUES = {
    "int": pa.array([None, -1, 0, 2**31 - 1], pa.int32()),
    "bool": pa.array([None, True, False]),
    "double": pa.array([math.nan, 0.1, None, -math.inf]),
    "float": pa.array([math.nan, 0.1, 0.0, math.inf], pa.float32()),
    "string": pa.array(["", None, "z" * 5000, "é"]),
    "binary": pa.array([b"", b"\0", b"\xff", b"\0\0"]),
    "fixed": pa.array([b"a" * 70, b"b" * 70, None], pa.binary(70)),
    "uuid": pa.array([uuid.UUID(int=n).bytes for n in (0, 1, 2**127, 3)], pa.uuid()),
    "decimal": pa.array([Decimal("-1.5"), Decimal(0), Decimal(10**20)], pa.decimal128(30, 1)),
    "date": pa.array([dt.date(1969, 1, 1), dt.date(1970, 1, 1), None]),
    "moment": pa.array([-1, 0, 1], pa.timestamp("us", "UTC")),
    "time": pa.array([0, 1, 2], pa.time64("us")),
    "struct": pa.array([None, {}, {"x": math.nan}, {"s": ""}], POINT),
    "list": pa.array([None, [], [None], [{}]], pa.list_(POINT)),
    "words": pa.array([["a", "b"], ["ab"], ["ab", ""], [""]]),
    "map": pa.array([None, [], [("a", None)], [("a", 0)]], pa.map_(pa.string(), pa.int64())),
}


def rows_of(table):
    return sorted(repr(tuple(row.values())) for row in table.scan().to_arrow().to_pylist())


def reprs(*rows):
    return sorted(map(repr, rows))


def counts(result):
    return result.rows_updated, result.rows_inserted


@pytest.mark.parametrize("name", VALUES)
def test_each_type_is_a_key_and_a_value(filled, name):
    values = VALUES[name]
    size = len(values)
    table = filled(pa.table({"k": values[:-1], "v": values[:-1]}))
    given = pa.table({"k": values, "v": pa.concat_arrays([values[1:], values[:1]])})
    assert counts(table.upsert(given, ["k"])) == (size - 1, 1)
    assert rows_of(table) == reprs(*(tuple(row.values()) for row in given.to_pylist()))
    snapshots = len(table.snapshots())
    assert counts(table.upsert(given, ["k"])) == (0, 0)
    assert len(table.snapshots()) == snapshots


def test_zeros_are_one_key_and_two_values(filled):
    table = filled(pa.table({"k": [0.0, 1.0], "v": [0.0, 0.0]}))
    assert counts(table.upsert(pa.table({"k": [-0.0, 1.0], "v": [5.0, -0.0]}), ["k"])) == (2, 0)
    assert rows_of(table) == reprs((-0.0, 5.0), (1.0, -0.0))


@pytest.mark.parametrize("mode", ["copy-on-write", "merge-on-read"])
@pytest.mark.parametrize("max_listed", [2, 10_000])
def test_random_upserts_follow_a_model(filled, plain_table, monkeypatch, mode, max_listed):
    monkeypatch.setattr(keys, "_MAX_LISTED", max_listed)
    monkeypatch.setattr(keys, "_MIN_JOIN_ROWS", 1)
    chance = random.Random(3)
    every_key = [(a, b) for a in range(60) for b in ("x", "y", None)]

    def table_of(model):
        return pa.Table.from_pylist([{"a": a, "b": b, "v": v} for (a, b), v in model.items()])

    model = dict.fromkeys(every_key[:150], 0)
    table = filled(table_of(model), **{"write.merge.mode": mode})
    marked = False
    for step in range(6):
        if step == 2:
            table.update_spec().add_identity("b").commit()
        given = {key: chance.randrange(2) for key in chance.sample(every_key, 30)}
        updated = sum(model.get(key, value) != value for key, value in given.items())
        result = table.upsert(table_of(given).select(["v", "b", "a"]), ["a", "b"])
        assert counts(result) == (updated, len(given.keys() - model.keys()))
        model |= given
        assert rows_of(table) == reprs(*((*key, value) for key, value in model.items()))
        marked |= any(task.delete_files for task in plain_table().scan().plan_files())
    assert rows_of(plain_table()) == rows_of(table)
    assert marked == (mode == "merge-on-read")


def test_a_file_is_rewritten_once_its_delete_files_pile_up(filled, plain_table):
    table = filled(
        pa.table({"k": range(100), "v": [0] * 100}), **{"write.merge.mode": "merge-on-read"}
    )
    piled = []
    for key in range(9):
        table.upsert(pa.table({"k": [key], "v": [1]}), ["k"])
        piled.append(max(len(task.delete_files) for task in plain_table().scan().plan_files()))
    assert piled == [1, 2, 3, 4, 5, 6, 7, 8, 0]
    assert rows_of(table) == reprs(*((key, int(key < 9)) for key in range(100)))


def test_options_and_left_out_columns(filled):
    table = filled(pa.table({"k": [1, 2], "v": ["a", "b"], "w": [7, 8]}))
    table.update_schema().rename_column("v", "u").commit()
    given = pa.table({"k": [2, 3], "u": ["B", "C"]})
    assert counts(table.upsert(given, ["K"], True, False, case_sensitive=False)) == (1, 0)
    given = pa.table({"k": [1, 3], "u": ["A", "C"]})
    assert counts(table.upsert(given, ["k"], when_matched_update_all=False)) == (0, 1)
    assert counts(table.upsert(given[:0], ["k"])) == (0, 0)
    assert rows_of(table) == reprs((1, "a", 7), (2, "B", 8), (3, "C", None))


def test_identifier_fields_are_the_default_key(catalog):
    inner = StructType(NestedField(3, "id", LongType(), required=True))
    fields = NestedField(1, "s", inner, required=True), NestedField(2, "v", StringType())
    table = catalog.create_table("db.t", Schema(*fields, identifier_field_ids=[3]))
    assert counts(table.upsert(pa.table({"s": [{"id": 1}], "v": ["a"]}))) == (0, 1)
    assert counts(table.upsert(pa.table({"s": [{"id": 1}], "v": ["b"]}))) == (1, 0)
    assert rows_of(table) == reprs(({"id": 1}, "b"))


def test_two_upserts_of_one_new_key_leave_one_row(catalog, filled):
    table = filled(pa.table({"k": ["a"], "j": [1], "v": [0]}))
    late, unrelated = catalog.load_table("db.t"), catalog.load_table("db.t")
    table.upsert(pa.table({"k": ["b"], "j": [2], "v": [1]}), ["k", "j"])
    unrelated.upsert(pa.table({"k": ["b", "c"], "j": [3, 2], "v": [1, 1]}), ["k", "j"])
    with pytest.raises(lo.OffloadError, match="added rows"):
        late.upsert(pa.table({"k": ["b"], "j": [2], "v": [2]}), ["k", "j"])
    assert table.refresh().scan().count() == 4


@pytest.mark.parametrize(
    ("columns", "arguments", "message"),
    [
        ({"k": [3, 3]}, (["k"],), "Duplicate rows found in source"),
        ({"k": [1]}, (["k"],), "Target table has duplicate rows"),
        ({"k": [2]}, (), "Join columns could not be found"),
        ({"k": [2]}, (["k"], False, False), "no upsert options"),
        ({"k": [2]}, (["kk"],), "did you mean 'k'"),
        ({"k": [2]}, (["v"],), "lacks the join column 'v'"),
    ],
)
def test_refusals_change_nothing(filled, tmp_path, columns, arguments, message):
    table = filled(pa.table({"k": [1, 1, 2], "v": [1, 2, 3]}))
    before = set(tmp_path.rglob("*"))
    with pytest.raises(ValueError, match=message) as raised:
        table.upsert(pa.table(columns), *arguments)
    assert isinstance(raised.value, lo.OffloadError)
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    "other",
    [lambda t: t.upsert(pa.table({"k": [1], "v": ["b"]}), "k"), lambda t: t.delete("k = 1")],
)
def test_rows_that_equal_only_those_of_an_outdated_handle_are_not_lost(catalog, other):
    rows = pa.table({"k": [1], "v": ["a"]})
    behind = catalog.create_table("db.t", rows.schema)
    behind.append(rows)
    catalog.load_table("db.t").append(pa.table({"k": [2], "v": ["a"]}))
    assert counts(behind.upsert(rows, "k")) == (0, 0)
    assert len(behind.refresh().snapshots()) == 2
    other(catalog.load_table("db.t"))
    with pytest.raises(ConflictError):
        behind.upsert(rows, "k")


def test_pyiceberg_can_inspect_and_change_a_table_with_our_delete_files(catalog):
    rows = pa.table({"k": range(5), "v": ["a"] * 5})
    table = catalog.create_table(
        "db.t", rows.schema, properties={"write.merge.mode": "merge-on-read"}
    )
    table.append(rows)
    table.upsert(pa.table({"k": [1], "v": ["b"]}), "k")
    plain = Table(table.name(), table.metadata, table.metadata_location, table.io, catalog)
    assert sorted(file["content"] for file in plain.inspect.entries()["data_file"].to_pylist()) == [
        0,
        0,
        1,
    ]
    plain.delete("k > 2")
    plain.upsert(pa.table({"k": [2], "v": ["c"]}), ["k"])
    assert rows_of(plain) == rows_of(table.refresh()) == reprs((0, "a"), (1, "b"), (2, "c"))
