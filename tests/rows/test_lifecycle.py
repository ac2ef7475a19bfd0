"""Enabling and disabling rows, verifying where they are, and cleaning up after dropped tables."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pyarrow as pa
import pytest

import lakehouse_offload as lo
from lakehouse_offload._native import RowWrite
from lakehouse_offload.rows import keys
from tests.delta.builder import TableBuilder
from tests.lakes import LAKES, DeltaLake, IcebergLake, numbered
from tests.rows.helpers import by_id, current, objects_of, set_definition

NOW = timedelta()


@pytest.mark.parametrize("kind", LAKES)
def test_without_ceph(kind, tmp_path):
    lake = LAKES[kind](tmp_path)
    table = lake.create(numbered(0, 3))
    with pytest.raises(lo.OffloadError, match="row objects need Ceph"):
        lo.enable_rows(table, ["id"])
    with pytest.raises(lo.OffloadError, match="row objects need Ceph"):
        lo.enable_rows(lake.offloaded(**{"offload.pool": "p"}), ["id"])
    with pytest.raises(lo.InvalidInputError, match="call enable_rows"):
        lo.open_rows(table)


def test_unfit_keys_are_refused(lake, monkeypatch):
    columns = {"id": [1, 2, 3], "twice": ["a", "b", "a"], "null": [1, None, 2], "x": [0.5, 1, 2]}
    lake.create(pa.table(columns))
    version = lake.version()
    monkeypatch.setattr(keys, "_KEYS_PER_PASS", 1)
    for key, message in [
        (["twice"], "duplicate keys, such as twice='a'"),
        (["id", "null"], "holds nulls"),
        (["x"], "a key is made of"),
        (["di"], "unknown column"),
        (["id", "id"], "twice"),
        ([], "name one column"),
        (None, "name one column"),
    ]:
        with pytest.raises(lo.OffloadError, match=message):
            lo.enable_rows(lake.offloaded(), key)
    assert lake.version() == version
    assert lo.enable_rows(lake.offloaded(), ["twice", "id"]).key == ["twice", "id"]


@pytest.mark.parametrize(
    "properties",
    [
        {"delta.appendOnly": "true"},
        {"delta.setTransactionRetentionDuration": "interval 1 days"},
    ],
)
def test_delta_tables_that_cannot_be_flushed_are_refused(tmp_path, cluster, properties):
    table = DeltaLake(tmp_path, cluster=cluster).create(numbered(0, 3), properties=properties)
    with pytest.raises(lo.UnsupportedError, match=next(iter(properties))):
        lo.enable_rows(table, "id")


def test_a_flush_applies_a_deletion_vector(tmp_path, cluster):
    builder = TableBuilder(
        tmp_path / "t", numbered(0, 3).schema, features=["columnMapping", "deletionVectors"]
    )
    builder.append(numbered(0, 3).cast(builder.schema))
    builder.delete(0, [1])
    lake = DeltaLake(tmp_path, cluster=cluster)
    rows = lo.enable_rows(lake.offloaded(), "id")
    rows.delete({"id": 2})
    rows.flush()
    assert lake.ids() == [0]


def test_an_empty_table(lake):
    lake.create(numbered(0, 1).slice(0, 0))
    rows = lo.enable_rows(lake.offloaded(), "id")
    rows.delete({"id": 1})
    assert (rows.get({"id": 1}), current(lake)) == (None, {})
    assert rows.flush().rows_deleted == 1
    rows.upsert(numbered(0, 2))
    rows.flush()
    rows.delete(numbered(0, 2).select(["id"]))
    rows.flush()
    assert (lake.files(), current(lake)) == ([], {})


def test_enabling_twice_gives_the_same_objects(lake):
    lake.create(numbered(0, 3))
    handles = [lake.offloaded() for _ in range(3)]
    with ThreadPoolExecutor() as pool:
        enabled = list(pool.map(lambda table: lo.enable_rows(table, "id", objects=2), handles))
    assert len({objects_of(rows.table).definition for rows in enabled}) == 1
    with pytest.raises(lo.ConflictError, match="keyed by id"):
        lo.enable_rows(lake.offloaded(), "text")


def test_disabling_and_enabling_again(lake, rows):
    objects = objects_of(rows.table)
    rows.update({"id": 1}, {"text": "kept"})
    objects.write_all(RowWrite.close())  # as an interrupted `disable` leaves them
    with pytest.raises(lo.OffloadError, match="being disabled"):
        rows.delete({"id": 1})
    assert lo.disable_rows(lake.offloaded()).rows_written == 1
    assert (objects.usage(), lo.status(rows.table).rows) == ([], None)
    lo.enable_rows(lake.offloaded(), "id")
    rows.update({"id": 1}, {"text": "discarded"})
    assert current(lake)[1]["text"] == "discarded"
    lo.disable_rows(rows.table, discard=True)
    assert current(lake)[1]["text"] == by_id(lake.rows())[1]["text"] == "kept"


def test_unreachable_objects_are_an_error_in_every_mode(lake, rows):
    definition = objects_of(rows.table).definition
    for mode in ("auto", "always", "never"):
        for wrong, message in [
            ({"offload.pool": "other"}, "but offload.pool is 'other'"),
            ({"offload.ceph.conf": "/no/ceph.conf"}, "cannot reach the row objects"),
        ]:
            with pytest.raises(lo.UnreadableError, match=message):
                lo.to_dataset(lake.offloaded(**wrong, **{"offload.mode": mode})).count_rows()
    text = definition.to_text()
    for changed, message in [
        (text.replace('"format_version": 2', '"format_version": 3'), "upgrade"),
        (text[:-9], "malformed"),
        (text.replace(definition.fsid, "another"), "in the Ceph cluster another"),
    ]:
        set_definition(lake, changed)
        with pytest.raises(lo.OffloadError, match=message):
            current(lake)
    assert "another" in lo.status(rows.table).rows.problem
    lo.disable_rows(rows.table, discard=True)
    assert len(current(lake)) == 30


def test_a_copy_of_a_delta_table_does_not_share_its_rows(tmp_path, cluster):
    lake = DeltaLake(tmp_path, cluster=cluster)
    lo.enable_rows(lake.create(numbered(0, 3)), "id").delete({"id": 0})
    copy, moved = (DeltaLake(tmp_path, f"{tmp_path}/{name}", cluster) for name in ("copy", "moved"))
    shutil.copytree(lake.location, copy.location)
    shutil.move(lake.location, moved.location)
    with pytest.warns(lo.OffloadWarning, match="was copied from"):
        assert sorted(current(copy)) == [0, 1, 2]
    lo.resolve_rows(copy.offloaded(), keep=False)
    assert lo.gc(copy.offloaded(), delete=True, grace=NOW).leftovers == []
    assert (sorted(current(copy)), sorted(current(moved))) == ([0, 1, 2], [1, 2])


def test_gc_finds_the_objects_of_dropped_tables(lake, rows, tmp_path, cluster):
    rows.delete({"id": 0})
    objects = objects_of(rows.table)
    neighbour = type(lake)(tmp_path, f"{tmp_path}/u", cluster)
    if isinstance(lake, IcebergLake):
        neighbour.name = "db.u"
        lake.catalog.rename_table(lake.name, "db.renamed")
    neighbour.create(numbered(0, 1))
    table = lo.enable_rows(neighbour.offloaded(), "id").table
    assert lo.gc(table, delete=True, grace=NOW).leftovers == []
    if isinstance(lake, IcebergLake):
        lake.catalog.drop_table("db.renamed")
    else:
        shutil.rmtree(lake.location)
    assert lo.gc(table, delete=True).leftovers == []
    (found,) = lo.gc(table, delete=True, grace=NOW).leftovers
    assert (found.kind, found.location.split()[0]) == ("row objects", lake.name)
    assert len(objects.usage()) == 3
    lo.discard_rows(lake.name, catalog=getattr(lake, "catalog", None), properties=lake.properties)
    assert (objects.usage(), objects.read_history()) == ([], {})
    assert lo.gc(table, grace=NOW).leftovers == []
    assert list(current(neighbour)) == [0]


@pytest.mark.parametrize("appends", [0, 1, 3])
def test_rows_never_reach_the_table_that_replaces_theirs(lake, rows, appends, monkeypatch):
    rows.update({"id": 0}, {"text": "pending"})
    if isinstance(lake, IcebergLake):
        lake.catalog.drop_table(lake.name)
    shutil.rmtree(lake.location)
    with monkeypatch.context() as later:
        later.setattr("lakehouse_offload.rows.table._FRESH_SECONDS", 0)
        with pytest.raises(lo.OffloadError, match=r"does not exist|no Delta table"):
            rows.update({"id": 0}, {"text": "dropped"})
    lake.create(numbered(100, 101))
    for number in range(101, 101 + appends):
        lake.append(numbered(number, number + 1))
    monkeypatch.setattr("lakehouse_offload.rows.table._FRESH_SECONDS", 1000)
    for call in (rows.flush, lambda: rows.get({"id": 1}), lambda: rows.table.delete("id = 100")):
        with pytest.raises(lo.OffloadError, match=r"UUID does not match|replaced by another"):
            call()
    assert lake.ids() == list(range(100, 101 + appends))
