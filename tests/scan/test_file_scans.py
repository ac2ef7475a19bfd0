"""File scans survive serialisation whole, and a damaged or hostile message is only refused."""

import json
import math
import random
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyroaring import BitMap64

import lakehouse_offload as lo
from lakehouse_offload.formats.parquet.source import ParquetSource
from lakehouse_offload.model.columns import columns_by_name
from lakehouse_offload.model.expression import ColumnRef, LiteralValue, arithmetic
from lakehouse_offload.model.predicate import Compare, Holds, In, KeyIn, StartsWith, all_of, passes
from lakehouse_offload.model.source import Deletes
from lakehouse_offload.scan.plan import serialising
from lakehouse_offload.scan.plan.file_scan import FileScan
from lakehouse_offload.scan.plan.serialising import decode_file_scans, encode_file_scans
from lakehouse_offload.scan.reduce.aggregation import Aggregation, Measure
from lakehouse_offload.scan.reduce.computation import Computation
from lakehouse_offload.scan.reduce.top import Top, TopKey
from lakehouse_offload.scan.run.execution import run_file_scans
from lakehouse_offload.scan.run.executor import Scan
from tests.lakes import of_every_type

ID = ColumnRef(pa.int64(), ("id",))
DOUBLED = arithmetic("*", ID, LiteralValue(pa.int64(), 2), pa.int64())
PREDICATE = all_of(
    [
        StartsWith(("text",), b"row"),
        In(("id",), (3, 4), negated=True),
        Holds(passes(Compare((), "<", 30), {(): DOUBLED})),
    ]
)
REDUCTIONS = {
    "rows": lambda columns: None,
    "sum": lambda columns: Aggregation(columns, [], [Measure("Sum", ID, pa.decimal128(38, 0))]),
    "top": lambda columns: Top(columns, [TopKey("id", descending=True, nulls_first=False)], 2),
    "computed": lambda columns: Computation(columns, ["doubled"], [DOUBLED]),
}


@pytest.fixture
def source(tmp_path):
    for start in (0, 10):
        ids = range(start, start + 10)
        rows = pa.table({"id": ids, "text": [f"row {n}" for n in ids]})
        pq.write_table(rows, tmp_path / f"{start}.parquet")
    return ParquetSource(tmp_path)


def rows_of(source, scans):
    sent = decode_file_scans(encode_file_scans(scans))
    return pa.Table.from_batches(run_file_scans(sent, "t", source.settings, source.open))


def with_deletes(source):
    keys = KeyIn((("id",), ("text",)), pa.table({"a": [1, 11], "b": ["row 1", None]}), True)
    deletes = Deletes(BitMap64([0, 2**40]), keys)
    scans = Scan(source, source.columns, PREDICATE).file_scans()
    return [replace(scan, deletes=deletes, columns=tuple(source.columns)) for scan in scans]


@pytest.mark.parametrize("reduction", REDUCTIONS.values(), ids=REDUCTIONS)
def test_serialised_file_scans_give_the_scans_rows(source, reduction):
    def scan():
        return Scan(source, source.columns, PREDICATE, reduction=reduction(source.columns))

    found = rows_of(source, list(scan().file_scans()))
    assert len(found) > 0
    if isinstance(scan().reduction, Top):
        assert found["id"].sort()[-2:].to_pylist() == [13, 14]
    else:
        assert found == scan().to_table()


def test_deletes_travel_as_positions_and_keys(source):
    assert rows_of(source, with_deletes(source))["id"].to_pylist() == [
        2,
        *range(5, 10),
        *range(11, 15),
    ]


def test_constants_of_every_type_survive():
    table = of_every_type()
    extras = [pa.array(["a", None]).dictionary_encode(), pa.array([b"u" * 16, None], pa.uuid())]
    extras += [pa.array(["a string that a view cannot hold"], pa.string_view()), pa.nulls(1)]
    extras += [pa.array([-0.0, math.nan]), pa.array([{}], pa.struct([]))]
    values = [value for column in [*table.columns, *extras] for value in column]
    constants = {(str(number),): value for number, value in enumerate(values)}
    scan = FileScan("f", columns_by_name(table.schema), constants=constants)
    (found,) = decode_file_scans(encode_file_scans([scan]))
    assert repr(found) == repr(scan)
    assert [value.type for value in found.constants.values()] == [value.type for value in values]


def test_what_files_share_is_written_once():
    columns = columns_by_name(pa.field(f"c{number}", pa.int64()) for number in range(500))
    keys = KeyIn((("c0",),), pa.table({"key": range(10_000)}), negated=True)
    scans = [
        FileScan(str(n), columns, columns=columns[:1], deletes=Deletes(None, keys))
        for n in range(50)
    ]
    assert len(encode_file_scans(scans)) < 1.2 * len(encode_file_scans(scans[:1]))
    first, *_, last = decode_file_scans(encode_file_scans(scans))
    assert last.output is first.output


def edited(message, **fields):
    head, text, data = message.split(b"\n", 2)
    trees = json.loads(text)
    trees[0]["FileScan"] |= fields
    return b"\n".join([head, json.dumps(trees).encode(), data])


@pytest.mark.parametrize(
    "fields",
    [
        {"location": 5},
        {"location": {"Popen": {"args": "true"}}},
        {"limit": -1},
        {"share": [1, 1]},
        {"content": {"bytes": 1 << 40}},
        {"reduction": {"Deletes": {"positions": None, "survivors": None, "columns": []}}},
        {"predicate": {"IsNull": {"path": ["missing"], "negated": False}}},
        {"field_of_a_later_release": 1},
    ],
)
def test_a_wrong_field_is_refused(source, fields):
    message = encode_file_scans([FileScan("f", tuple(source.columns))])
    assert decode_file_scans(edited(message))
    with pytest.raises(lo.InvalidInputError):
        decode_file_scans(edited(message, **fields))


def test_a_map_with_a_null_key_is_refused(monkeypatch):
    value = pa.scalar([(1, 2)], pa.map_(pa.int8(), pa.int8()))
    message = encode_file_scans([FileScan("f", (), constants={("m",): value})])
    assert decode_file_scans(message)[0].constants["m",] == value
    parts = serialising._array_parts

    def with_nulls(array):
        return parts(pa.nulls(1, pa.int8()) if array.type == pa.int8() else array)

    monkeypatch.setattr(serialising, "_array_parts", with_nulls)
    with pytest.raises(lo.InvalidInputError, match="keys may be null"):
        decode_file_scans(encode_file_scans([FileScan("f", (), constants={("m",): value})]))


def test_an_array_that_lacks_its_buffers_is_refused(monkeypatch):
    monkeypatch.setattr(serialising, "_array_parts", lambda one: [one.type, 1, [None] * 3, []])
    scan = FileScan("f", (), constants={("s",): pa.scalar("text", pa.string_view())})
    with pytest.raises(lo.InvalidInputError):
        decode_file_scans(encode_file_scans([scan]))


def test_another_version_and_endless_nesting_are_refused():
    head = encode_file_scans([]).partition(b"\n")[0]
    with pytest.raises(lo.UnsupportedError, match="same release"):
        decode_file_scans(head + b"0\n[]\n")
    with pytest.raises(lo.InvalidInputError):
        decode_file_scans(head + b"\n" + b"[" * 100_000)


def test_damaged_messages_are_decoded_or_refused(source):
    constants = {
        (name,): column[0]
        for name, column in zip("abcdefghijklmnopqrstuvwxyz", of_every_type().columns, strict=False)
    }
    message = encode_file_scans(
        [replace(scan, constants=constants) for scan in with_deletes(source)]
    )
    choose, refused = random.Random(1), 0
    for _ in range(600):
        damaged = bytearray(message)
        at = choose.randrange(len(message))
        damaged[at] = choose.choice(b"0123456789" if chr(message[at]).isdigit() else range(256))
        try:
            decode_file_scans(bytes(damaged))
        except lo.OffloadError:
            refused += 1
    assert 100 < refused < 600
