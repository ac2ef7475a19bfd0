"""What Iceberg writes record: partition values, their summaries, manifests and defaults."""

import datetime as dt
import json
import struct
from decimal import Decimal
from uuid import UUID

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg import types as t
from pyiceberg.avro.file import AvroFile
from pyiceberg.io.fsspec import SCHEME_TO_FS
from pyiceberg.schema import Schema
from pyiceberg.transforms import parse_transform

import lakehouse_offload as lo
from lakehouse_offload.formats.iceberg.read.manifests import live_entries, manifests_of
from lakehouse_offload.formats.iceberg.write.transforms import transformed
from lakehouse_offload.model.values import to_values
from lakehouse_offload.writing.sort import values_at

NAN, INF = float("nan"), float("inf")
MERGING = {"commit.manifest-merge.enabled": "true", "commit.manifest.min-count-to-merge": "2"}
AWKWARD = {
    "double": pa.array([0.1, -0.0, 0.0, NAN, INF, -INF, 1e300, 5e-324, None]),
    "float": pa.array([0.1, 0.0, -0.0, NAN, -INF, None], pa.float32()),
    "decimal": pa.array([Decimal("-" + "9" * 36 + ".99"), Decimal(0), None], pa.decimal128(38, 2)),
    "uuid": pa.array([b"\xff" * 16, b"\0" * 16, None], pa.uuid()),
    "binary": pa.array([b"\xff\0/", b"", None], pa.large_binary()),
    "fixed": pa.array([b"\xff\0", b"ab", None], pa.binary(2)),
    "string": pa.array(["a/b=😀", "", "null", None], pa.large_string()),
    "date": pa.array([-(2**31), 2**31 - 1, -1, None], pa.date32()),
    "time": pa.array([86_399_999_999, 0, None], pa.time64("us")),
    "timestamp": pa.array([-(2**63), 2**63 - 1, -1, None], pa.timestamp("us", "UTC")),
}
DATES = pa.array(
    [-(2**31), -366, -365, -32, -31, -1, 0, 30, 31, 364, 365, 2**31 - 1, None], pa.date32()
)
HOURS = [-8761, -8760, -745, -744, -25, -24, -1, 0, 1, 24, 744, 8760]
MOMENTS = pa.array(
    [*(h * 3600 * 10**6 - d for h in HOURS for d in (0, 1)), None], pa.timestamp("us")
)


def partitioned(catalog, rows, *fields, properties=None):
    table = catalog.create_table("db.t", rows.schema, properties=properties or {})
    with table.update_spec() as spec:
        for number, (name, transform) in enumerate(fields):
            spec.add_field(name, transform, f"p{number}")
    return table


def manifests(table):
    return manifests_of(table.io, table.current_snapshot())


def partitions(table):
    files = (e.data_file for manifest in manifests(table) for e in live_entries(table.io, manifest))
    return {file.file_path: repr(file.partition) for file in files}


def by_id(rows):
    values = to_values(rows["x"].combine_chunks())
    return dict(zip(rows["id"].to_pylist(), map(repr, values), strict=True))


@pytest.mark.parametrize(
    ("kind", "version"), [*((kind, "2") for kind in AWKWARD), ("double", "1"), ("uuid", "1")]
)
def test_partition_values_survive_merges_and_dynamic_overwrites(catalog, kind, version):
    rows = pa.table({"id": range(len(AWKWARD[kind])), "x": AWKWARD[kind]})
    properties = {**MERGING, "format-version": version, "write.summary.partition-limit": "99"}
    table = partitioned(catalog, rows, ("x", "identity"), properties=properties)
    table.append(rows)
    before = partitions(table)
    replacement = rows.slice(1, 1).set_column(0, "id", [[99]])
    table.dynamic_partition_overwrite(replacement)
    after = partitions(table)
    assert len(manifests(table)) == 1
    assert len(set(before.values())) == rows.num_rows == len(after.items() & before.items()) + 1
    assert sorted(after.values()) == sorted(before.values())
    expected = pa.concat_tables([rows.slice(0, 1), rows.slice(2), replacement])
    assert by_id(table.scan().to_arrow()) == by_id(expected)


def test_a_dynamic_overwrite_takes_just_its_partitions_from_older_specs(catalog):
    rows = pa.table({"id": range(6), "x": [0.0, -0.0, NAN, None, 0.0, 1.0], "y": list("aaabba")})
    table = catalog.create_table("db.t", rows.schema, properties={"format-version": "1"})
    table.append(rows)
    table.update_spec().add_identity("id").commit()
    table.update_spec().remove_field("id").add_identity("x").add_identity("y").commit()
    table.dynamic_partition_overwrite(rows.take([0, 2, 3]).set_column(0, "id", [[10, 12, 13]]))
    assert sorted(table.scan().to_arrow()["id"].to_pylist()) == [1, 4, 5, 10, 12, 13]


@pytest.mark.parametrize(
    ("transform", "values"),
    [
        *((unit, MOMENTS) for unit in ("hour", "day", "month", "year", "bucket[30]")),
        *((unit, DATES) for unit in ("day", "month", "year")),
        ("day", pa.array(range(-50, 50), pa.date32())),  # Too many gaps to list as ranges.
        ("truncate[10]", pa.array([-11, -10, -1, -9, 0, 9, 10, None, None])),
        ("truncate[1]", pa.array(["a", "ab", "", "", "é", "éa", None, "b"])),
        ("truncate[50]", pa.array(map(Decimal, ["-0.01", "-0.50", "0.00", "0.49", "1.00"]))),
        ("bucket[2]", AWKWARD["uuid"]),
    ],
)
def test_a_dynamic_overwrite_replaces_just_the_partitions_of_a_transform(
    catalog, transform, values
):
    ids = range(2 * len(values))
    zeros = [0.0] * len(values) + [-0.0] * len(values)
    rows = pa.table({"id": ids, "x": pa.concat_arrays([values, values]), "y": zeros})
    table = catalog.create_table("db.t", rows.schema)
    table.append(rows)
    table.update_spec().add_field("x", transform, "p").add_identity("y").commit()
    table.append(rows)
    field = table.spec().fields[0]
    keys = transformed(
        field.transform, table.schema().find_type("x"), values_at(rows.to_batches()[0], ("x",))
    )
    places = list(zip(to_values(keys), map(repr, zeros), strict=True))
    chosen = [*ids[::3], ids[-1]]
    table.dynamic_partition_overwrite(rows.take(chosen).set_column(0, "id", [[-1] * len(chosen)]))
    kept = [n for n in ids if places[n] not in {places[at] for at in chosen}]
    assert kept
    assert sorted(table.scan().to_arrow()["id"].to_pylist()) == [-1] * len(chosen) + sorted(
        2 * kept
    )


def test_summaries_enclose_both_zeros_and_leave_out_nan(catalog):
    rows = pa.table({"x": [0.0, NAN, -0.0], "y": [-0.0, None, 0.0]})
    table = partitioned(catalog, rows, ("x", "identity"), ("y", "identity"))
    table.append(rows)
    zeros = struct.pack("<d", -0.0), struct.pack("<d", 0.0)
    assert [
        (one.contains_null, one.contains_nan, one.lower_bound, one.upper_bound)
        for one in manifests(table)[0].partitions
    ] == [(False, True, *zeros), (True, False, *zeros)]


def test_avro_types_have_distinct_names(catalog):
    cents = pa.array([Decimal("-99.99")], pa.decimal128(4, 2))
    rows = pa.table({"x": cents, "y": cents})
    table = partitioned(catalog, rows, ("x", "identity"), ("y", "truncate[1000]"))
    table.append(rows)
    with AvroFile(table.io.new_input(manifests(table)[0].manifest_path)) as file:
        text = file.header.meta["avro.schema"]
    named = []
    json.loads(text, object_hook=lambda node: named.append(node.get("size") and node["name"]))
    assert len(set(filter(None, named))) == 2
    assert table.scan("y < 0").to_arrow().to_pylist() == rows.to_pylist()


@pytest.mark.parametrize(
    ("micros", "units"),
    [
        (-1, [-1, -1, -1, -1]),
        (0, [0, 0, 0, 0]),
        (-86_400_000_001, [-1, -1, -2, -25]),
        (-152_323_200_500_000, [-5, -58, -1764, -42313]),  # 1965-03-04T23:59:59.5
        (-62_135_596_800_000_001, [-1970, -23629, -719163, -17259889]),  # The end of the year 0
        (146_097 * 86_400_000_000 * 100, [40_000, 480_000, 14_609_700, 350_632_800]),
    ],
)
def test_times_are_rounded_down(micros, units):
    values = pa.array([0, micros, None], pa.timestamp("us")).slice(1)
    assert [
        transformed(parse_transform(name), t.TimestampType(), values).to_pylist()
        for name in ("year", "month", "day", "hour")
    ] == [[unit, None] for unit in units]


def test_large_binaries_are_truncated(catalog):
    rows = pa.table({"x": pa.array([b"abc"], pa.large_binary())})
    table = partitioned(catalog, rows, ("x", "truncate[2]"))
    table.append(rows)
    assert [task.file.partition[0] for task in table.scan().plan_files()] == [b"ab"]


def test_manifests_merge_once_there_are_enough(catalog):
    rows = pa.table({"id": [1]})
    properties = {**MERGING, "commit.manifest.min-count-to-merge": "3"}
    table = catalog.create_table("db.t", rows.schema, properties=properties)
    counts = []
    for _ in range(5):
        start = table.current_snapshot()
        table.append(rows)
        counts.append(len(manifests(table)))
    assert counts == [1, 2, 1, 2, 1]
    entries = live_entries(table.io, manifests(table)[0])
    assert [entry.sequence_number for entry in entries] == [5, 4, 3, 2, 1]
    added = table.incremental_append_scan(from_snapshot_id_exclusive=start.snapshot_id)
    assert added.to_arrow().num_rows == 1


def test_a_column_that_is_left_out_gets_its_write_default(catalog):
    def number(field_id, name, **options):
        return t.NestedField(field_id, name, t.LongType(), initial_default=1, **options)

    schema = Schema(
        t.NestedField(1, "id", t.LongType(), required=True),
        t.NestedField(2, "s", t.StructType(number(3, "a"), number(4, "b", write_default=2))),
        number(5, "must", write_default=3, required=True),
        t.NestedField(6, "day", t.DateType(), write_default=dt.date(1969, 1, 2)),
        t.NestedField(7, "key", t.UUIDType(), write_default=UUID(int=7)),
    )
    table = catalog.create_table("db.t", pa.schema([]))
    with table.update_schema(allow_incompatible_changes=True) as update:
        for field in schema.fields:
            default = field.write_default
            update.add_column(field.name, field.field_type, None, field.required, default)
    table.update_schema().set_default_value("must", 4).set_default_value("s.b", 5).commit()
    table.append(pa.table({"id": [1], "s": [{"a": 0}]}))
    assert table.scan().to_arrow().to_pylist() == [
        {"id": 1, "s": {"a": 0, "b": 5}, "must": 4, "day": dt.date(1969, 1, 2), "key": UUID(int=7)}
    ]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"x": [1]}, "required column 'id' is missing"),
        ({"id": pa.array([None], pa.int64())}, "'id' is required"),
        ({"id": [1], "s": [{"a": "text"}]}, "'s.a' is long in the table, and string"),
        ({"id": [1], "s": [{"b": 1}]}, "more columns: s.b"),
        ({"id": [[1]]}, "'id' is long"),
        ({"id": pa.array([1], pa.timestamp("ns"))}, "'id' has nanoseconds"),
    ],
)
def test_a_column_that_does_not_fit_is_named(catalog, columns, message):
    struct = pa.struct([("a", pa.int64())])
    schema = pa.schema([pa.field("id", pa.int64(), False), ("x", pa.int64()), ("s", struct)])
    with pytest.raises(lo.OffloadError, match=message):
        catalog.create_table("db.t", schema).append(pa.table(columns))


def test_any_file_io_takes_aligned_files(catalog_properties, monkeypatch, tmp_path):
    from fsspec.implementations.memory import MemoryFileSystem

    monkeypatch.setitem(SCHEME_TO_FS, "memory", lambda *_: MemoryFileSystem())
    io = {"py-io-impl": "pyiceberg.io.fsspec.FsspecFileIO", "warehouse": f"memory://{tmp_path}"}
    with lo.load_catalog("test", **{**catalog_properties, **io}) as catalog:
        catalog.create_namespace("db")
        table = catalog.create_table("db.t", pa.schema([("id", pa.int64())]))
        table.append(pa.table({"id": [1, 2]}))
        table.delete("id = 1")
    assert table.scan().to_arrow()["id"].to_pylist() == [2]
    (task,) = table.scan().plan_files()
    with table.io.new_input(task.file.file_path).open() as stream:
        assert "parquet-cpp" not in pq.read_metadata(stream).created_by


def test_dynamic_overwrites_conflict_only_over_the_same_partition(catalog):
    partitioned(catalog, pa.table({"x": [0]}), ("x", "truncate[10]"))
    first, second, third = (catalog.load_table("db.t") for _ in range(3))
    first.dynamic_partition_overwrite(pa.table({"x": [1]}))
    second.dynamic_partition_overwrite(pa.table({"x": [11]}))
    with pytest.raises(lo.OffloadError, match="added rows"):
        third.dynamic_partition_overwrite(pa.table({"x": [2]}))
    assert sorted(third.refresh().scan().to_arrow()["x"].to_pylist()) == [1, 11]


def test_a_dynamic_overwrite_keeps_the_days_between_those_of_each_group(catalog):
    days = pa.array(range(80), pa.date32())
    rows = pa.table({"x": days, "y": [0, 1] * 40})
    table = partitioned(catalog, rows, ("x", "day"), ("y", "identity"))
    table.append(pa.table({"x": days, "y": [1, 0] * 40}))
    table.dynamic_partition_overwrite(rows)
    assert table.scan().count() == 160
