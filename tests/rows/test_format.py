"""The bytes of row objects. The samples were stored by format version 1, and must never change."""

import dataclasses
import json
import struct
from pathlib import Path

import pyarrow as pa
import pytest

import lakehouse_offload as lo
from lakehouse_offload import _native
from lakehouse_offload.ceph.connection import CephError, connect
from lakehouse_offload.rowstore.definition import Definition, KeyPart
from lakehouse_offload.rowstore.objects import NAMESPACE
from tests.lakes import LAKES, IcebergLake, in_order, numbered, of_every_type
from tests.rows.helpers import (
    current,
    forget,
    objects_of,
    overwrite_object,
    raw_objects,
    set_definition,
)

SAMPLES = Path(__file__).with_name("samples")
HEADER_BYTES, INDEX_ENTRIES = 128, 256
REQUESTS_OF_VERSION_1 = {
    "write_rows": "04000000ecffffff000000000000004014000000010002000c0013001000040012000c00f6ffffff"
    "0c00000000000600080004000100000004000000f0ffffff1c00000014000000010000000c000d00040000000c00"
    "080000000000080000000100000000000000",
    "find_row": "04000000f4ffffff100000000100000008000a000800040000000000",
}


def slots(content):
    index = content[HEADER_BYTES : HEADER_BYTES + 12 * INDEX_ENTRIES]
    entries = struct.iter_unpack("<III", index)
    return [range(offset, offset + capacity) for _, offset, capacity in entries if offset]


def test_an_update_changes_one_slot_in_place(lake):
    lake.create(numbered(0, 1))
    rows = lo.enable_rows(lake.offloaded(), "id", objects=1)
    rows.upsert(numbered(0, 100))
    (before,) = raw_objects(rows.table)
    rows.update({"id": 50}, {"text": "a marker"})
    (after,) = raw_objects(rows.table)
    (slot,) = (s for s in slots(after) if b"a marker" in after[s.start : s.stop])
    changed = {at for at, pair in enumerate(zip(before, after, strict=True)) if len(set(pair)) > 1}
    assert changed & set(slot)
    assert changed <= {*slot, *range(HEADER_BYTES)}

    rows.update({"id": 50}, {"text": "x" * 500})
    (moved,) = raw_objects(rows.table)
    assert set(slots(moved)) ^ set(slots(after)) == {slot, range(len(after), len(moved))}
    rows.flush()
    assert len(raw_objects(rows.table)[0]) == HEADER_BYTES + 12 * INDEX_ENTRIES


def sample_table(lake):
    """The samples hold the rows of `of_every_type`, and a tombstone for the key 3."""
    given = of_every_type()
    lake.create(given.take([2, 2]).set_column(0, "id", pa.array([0, 3])))
    return lo.enable_rows(lake.offloaded(), "id", objects=2)


@pytest.mark.parametrize("kind", LAKES)
def test_stored_samples_are_still_read_and_written(kind, tmp_path, cluster):
    lake = LAKES[kind](tmp_path, cluster=cluster)
    rows = sample_table(lake)
    for number in range(2):
        overwrite_object(rows.table, number, (SAMPLES / f"{kind}-v1.{number}").read_bytes())
    assert [rows.get({"id": number}) is None for number in range(4)] == [False] * 3 + [True]
    rows.update({"id": 1}, {"flag": True})
    assert in_order(lo.to_dataset(rows.table).to_table()) == in_order(of_every_type())


def of_version_1(lake):
    """Return the objects of a table that is just as version 1 left it, with the samples pending."""
    table = sample_table(lake).table
    objects = objects_of(table)
    fields = json.loads(objects.definition.to_text()) | {"format_version": 1}
    del fields["sequence"], fields["enabled_at"]
    set_definition(lake, json.dumps(fields))
    kind = "iceberg" if isinstance(lake, IcebergLake) else "delta"
    for number in range(2):
        overwrite_object(table, number, (SAMPLES / f"{kind}-v1.{number}").read_bytes())
    with connect(objects.settings).ioctx(objects.definition.pool, NAMESPACE) as pool:
        pool.remove_object(objects.history_name.name)
    forget()
    return objects


def test_rows_of_version_1_count_as_written_when_they_are_migrated(lake):
    objects = of_version_1(lake)
    lake.delete("id = 0")
    assert objects.header(0).version == 1
    assert in_order(lo.to_dataset(lake.offloaded()).to_table()) == in_order(of_every_type())
    assert [header.version for header in objects.each(objects.header)] == [2, 2]
    assert lo.open_rows(lake.offloaded()).flush().rows_written == 3
    assert lake.ids() == [0, 1, 2]
    assert in_order(lo.to_dataset(lake.offloaded()).to_table()) == in_order(of_every_type())


def test_a_client_of_version_1_is_refused(lake):
    objects = of_version_1(lake)
    before = raw_objects(lake.offloaded())
    for method, request in REQUESTS_OF_VERSION_1.items():
        with pytest.raises(CephError) as raised:
            connect(objects.settings).execute(objects.name_of(0), method, bytes.fromhex(request), 1)
        assert _native.row_refusal(raised.value.errno) == "WrongVersion"
    assert raw_objects(lake.offloaded()) == before


def test_a_stored_definition_is_still_read():
    text = (
        '{"format_version": 1, "table_id": "t", "places": ["/t"], "fsid": "f", "pool": "p", '
        f'"generation": "{"a" * 32}", "objects": 2, '
        '"key": [{"label": "1", "kind": "integer", "name": "id"}]}'
    )
    found = Definition.from_text(text, "t")
    key = (dataclasses.astuple(KeyPart("1", "integer", "id")),)
    assert dataclasses.astuple(found) == ("t", ("/t",), "f", "p", "a" * 32, 2, key, None, ())
    assert found.marker == f"lakehouse-offload.rows.flushed.{'a' * 32}"


def test_a_damaged_object_is_an_error_and_no_answer(lake, rows):
    rows.upsert(numbered(0, 30))
    sound = raw_objects(rows.table)
    for damage in (
        lambda b: b"JUNK" + b[4:],
        lambda b: b[:-700],
        lambda b: b[:128] + b"\xff" * 9000,
    ):
        for number, content in enumerate(sound):
            overwrite_object(rows.table, number, damage(content))
        for call in (lambda: current(lake), rows.flush, lambda: rows.upsert(numbered(0, 30))):
            with pytest.raises(lo.OffloadError, match="damaged"):
                call()
    assert len(objects_of(rows.table).usage()) == 3
