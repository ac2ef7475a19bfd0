"""Pending rows when their table is replaced, restored, moved or out of sight."""

import re
import shutil
import time
import uuid
from datetime import datetime, timedelta, timezone
from pathlib import Path

import deltalake
import pyarrow as pa
import pytest
from pyiceberg.table.update import RemoveSnapshotRefUpdate

import lakehouse_offload as lo
from lakehouse_offload.ceph.connection import connect
from lakehouse_offload.rowstore import flush, lineage
from lakehouse_offload.rowstore.objects import NAMESPACE, RowObjects
from tests.lakes import DeltaLake, IcebergLake, numbered, of_every_type
from tests.rows.helpers import by_id, current, expire, objects_of, restore, version_of

NOW = timedelta()
SET_ASIDE = {
    1: {"id": 1, "part": "p1", "text": "pending", "_deleted": False},
    2: {"id": 2, "part": None, "text": None, "_deleted": True},
}


@pytest.fixture(autouse=True)
def _calls_notice_at_once(monkeypatch):
    monkeypatch.setattr("lakehouse_offload.rows.table._FRESH_SECONDS", 0)


@pytest.fixture
def delta(tmp_path, cluster):
    return DeltaLake(tmp_path, cluster=cluster)


@pytest.fixture
def iceberg(tmp_path, cluster):
    return IcebergLake(tmp_path, cluster=cluster)


def with_pending(lake, **options):
    lake.create(numbered(0, 3), **options)
    rows = lo.enable_rows(lake.offloaded(), "id", objects=2)
    rows.update({"id": 1}, {"text": "pending"})
    rows.delete({"id": 2})
    return rows


def replace_table(lake, data):
    """Commit what Spark's REPLACE TABLE does: the id and the properties stay."""
    if isinstance(lake, IcebergLake):
        lake.catalog.commit_table(lake.open(), (), (RemoveSnapshotRefUpdate(ref_name="main"),))
        lake.append(data)
        return
    deltalake.write_deltalake(lake.location, data, mode="overwrite")
    commit = Path(f"{lake.location}/_delta_log/{lake.version():020}.json")
    commit.write_text(commit.read_text().replace('"WRITE"', '"CREATE OR REPLACE TABLE AS SELECT"'))


def assert_set_aside(lake, reason):
    (found,) = lo.status(lake.offloaded()).set_aside
    assert (found.rows, reason in found.reason) == (2, True)
    assert [f.is_kept for f in lo.gc(lake.offloaded(), delete=True, grace=NOW).leftovers] == [True]
    assert by_id(lo.export_rows(lake.offloaded())) == SET_ASIDE


def test_a_replaced_table_gets_no_pending_row(lake):
    rows = with_pending(lake)
    replace_table(lake, numbered(1, 4))
    with pytest.raises(lo.OffloadError, match="set aside"):
        rows._operations.flush(objects_of(rows.table).definition)
    for call in (rows.flush, lambda: rows.get({"id": 1}), lambda: rows.delete({"id": 3})):
        with pytest.raises(lo.OffloadError, match="the table was replaced"):
            call()
    lake.append_aligned(numbered(4, 5))
    assert current(lake) == by_id(lake.rows()) == by_id(numbered(1, 5))
    lo.enable_rows(lake.offloaded(), "id").delete({"id": 4})
    assert_set_aside(lake, "replaced")
    assert lo.discard_rows(lake.offloaded()).rows == 2
    assert (lo.status(lake.offloaded()).set_aside, sorted(current(lake))) == ([], [1, 2, 3])
    with pytest.raises(lo.InvalidInputError, match="no rows set aside"):
        lo.discard_rows(lake.offloaded())


def test_a_table_that_was_empty_can_be_replaced_too(iceberg):
    iceberg.create(numbered(0, 1).slice(0, 0))
    lo.enable_rows(iceberg.offloaded(), "id").upsert(numbered(0, 1))
    replace_table(iceberg, numbered(5, 6))
    assert list(current(iceberg)) == [5]


@pytest.mark.parametrize("is_replaced", [False, True])
def test_expiry_neither_hides_a_replace_nor_looks_like_one(iceberg, is_replaced, concurrent_for):
    concurrent_for(3_600_000)
    with_pending(iceberg)
    if is_replaced:
        replace_table(iceberg, numbered(0, 3))
    else:
        iceberg.open().overwrite(numbered(0, 3))
    iceberg.append(numbered(3, 4))
    expire(iceberg)
    assert sorted(current(iceberg)) == ([0, 1, 2, 3] if is_replaced else [0, 1, 3])


def test_old_files_show_that_a_table_without_history_was_not_replaced(lake, concurrent_for):
    concurrent_for(3_600_000)
    with_pending(lake)
    lake.append(numbered(3, 4))
    lake.append(numbered(4, 5))
    expire(lake, lose_history=True)
    assert sorted(current(lake)) == [0, 1, 3, 4]


@pytest.mark.parametrize("keep", [True, False])
def test_the_user_chooses_where_no_history_is_left(lake, keep):
    with_pending(lake)
    replace_table(lake, numbered(0, 3))
    lake.append(numbered(3, 4))
    expire(lake, lose_history=True)
    with pytest.raises(lo.ConflictError, match="--keep or --set-aside"):
        current(lake)
    assert "--keep" in lo.status(lake.offloaded()).rows.problem
    lo.resolve_rows(lake.offloaded(), keep=keep)
    assert (2 in current(lake)) != keep
    if not keep:
        assert_set_aside(lake, "history")


def test_a_restore_to_before_a_write_sets_it_aside_and_writing_goes_on(lake):
    rows = with_pending(lake)
    before = version_of(lake)
    lake.append(numbered(3, 4))
    restore(lake, before)
    assert current(lake) == by_id(numbered(0, 3))
    rows.delete({"id": 0})
    assert (sorted(current(lake)), rows.get({"id": 1})["text"]) == ([1, 2], "row 919")
    rows.flush()
    assert lake.ids() == [1, 2]
    assert_set_aside(lake, "restored")


def test_a_replace_during_a_flush_gets_no_pending_row(lake, monkeypatch):
    rows, edit_positions = with_pending(lake), flush.edit_positions
    rows.flush()
    rows.upsert(numbered(7, 8))  # A new key, so that the flush removes no file.

    def overtaken(*arguments, **options):
        replace_table(lake, numbered(3, 4))
        return edit_positions(*arguments, **options)

    monkeypatch.setattr(flush, "edit_positions", overtaken)
    with pytest.raises(lo.ConflictError, match="set aside"):
        rows.flush()
    assert (lake.ids(), list(by_id(lo.export_rows(lake.offloaded())))) == ([3], [7])


def test_a_restore_to_after_a_write_keeps_it(lake):
    with_pending(lake)
    time.sleep(1)
    lake.append(numbered(3, 4))
    after = version_of(lake)
    lake.append(numbered(4, 5))
    assert sorted(current(lake)) == [0, 1, 3, 4]
    restore(lake, after)
    assert sorted(current(lake)) == [0, 1, 3]


@pytest.mark.parametrize("by", ["version", "time", "time without a zone"])
def test_a_restore_is_judged_for_each_row(lake, by, concurrent_for):
    concurrent_for(0)
    lake.create(numbered(0, 3))
    rows = lo.enable_rows(lake.offloaded(), "id", objects=1)
    rows.delete({"id": 0})
    lake.append(numbered(3, 4))
    target, moment = version_of(lake), datetime.now(timezone.utc)
    time.sleep(0.01)
    rows.update({"id": 1}, {"text": "pending"})
    rows.delete({"id": 2})
    lake.delete("id = 0")
    if by == "version" or isinstance(lake, IcebergLake):
        restore(lake, target)
    else:
        lake.open().restore(moment)
    if by == "time without a zone" and isinstance(lake, DeltaLake):  # As Spark logs it.
        commit = Path(f"{lake.location}/_delta_log/{lake.version():020}.json")
        text, count = re.subn(
            r'"datetime":"?\d+"?', '"timestamp":"2001-01-01 00:00:00.0"', commit.read_text()
        )
        assert count == 1
        commit.write_text(text)
    assert current(lake) == by_id(numbered(1, 4))
    assert_set_aside(lake, "restored")
    rows.update({"id": 1}, {"text": "again"})
    lo.disable_rows(rows.table)
    assert (lake.ids(), by_id(lake.rows())[1]["text"]) == ([1, 2, 3], "again")
    assert_set_aside(lake, "restored")
    assert lo.discard_rows(lake.offloaded()).rows == 2
    assert lo.status(lake.offloaded()).set_aside == []


@pytest.mark.parametrize("is_ours", [True, False])
def test_a_restore_to_before_rows_were_enabled_loses_no_write(delta, is_ours, monkeypatch):
    rows = with_pending(delta)
    monkeypatch.setattr("lakehouse_offload.rows.table._FRESH_SECONDS", 1000)
    (delta.offloaded() if is_ours else delta.open()).restore(0)
    if is_ours:
        with pytest.raises(lo.OffloadError, match="no row objects"):
            rows.upsert([{"id": 7}])
    else:
        rows.upsert([{"id": 7}])
        with pytest.raises(lo.OffloadError, match="set aside"):
            rows.flush()
    assert current(delta) == by_id(delta.rows()) == by_id(numbered(0, 3))
    assert sorted(by_id(lo.export_rows(delta.offloaded()))) == [1, 2, *[7] * (not is_ours)]
    assert lo.status(delta.offloaded()).set_aside[0].rows == 3 - is_ours


def test_a_commit_is_checked_once(lake, monkeypatch):
    with_pending(lake)
    lake.append(numbered(3, 4))
    wanted = current(lake)
    monkeypatch.delattr(RowObjects, "read_history")
    assert current(lake) == wanted


def test_rows_stored_without_a_history_get_one(lake):
    objects = objects_of(with_pending(lake).table)
    with connect(objects.settings).ioctx(objects.definition.pool, NAMESPACE) as pool:
        pool.remove_object(f"history.{objects.definition.generation}")
    lineage._verdicts.clear()
    lake.append(numbered(3, 4))
    assert sorted(current(lake)) == [0, 1, 3]
    replace_table(lake, numbered(0, 3))
    assert_set_aside(lake, "replaced")


def test_the_rows_of_a_dropped_table_export_in_every_type(lake):
    data = of_every_type()
    lake.create(data.slice(0, 0))
    lo.enable_rows(lake.offloaded(), "id").upsert(data)
    wanted = current(lake)
    named = {"properties": lake.properties}
    if isinstance(lake, IcebergLake):
        named = {"catalog": lake.catalog}
        with pytest.raises(lo.InvalidInputError, match="no rows set aside"):
            lo.discard_rows(lake.name, **named)
        lake.catalog.drop_table(lake.name)
    shutil.rmtree(lake.location)
    assert by_id(lo.export_rows(lake.name, **named).drop_columns("_deleted")) == wanted
    assert lo.discard_rows(lake.name, **named).rows == 3


def test_a_name_alone_does_not_reach_the_rows_of_another_catalog(iceberg, tmp_path, cluster):
    iceberg.name = f"db.t{uuid.uuid4().hex}"
    id = objects_of(with_pending(iceberg).table).definition.generation
    (tmp_path / "other").mkdir()
    other = IcebergLake(tmp_path / "other", cluster=cluster).catalog
    with pytest.raises(lo.InvalidInputError, match=f"another catalog.*{id}"):
        lo.discard_rows(iceberg.name, catalog=other)
    assert by_id(lo.export_rows(iceberg.name, id, catalog=other)) == SET_ASIDE


def test_gc_spares_the_rows_of_a_table_in_another_folder(delta, tmp_path, cluster):
    with_pending(delta)
    neighbour = DeltaLake(tmp_path, f"{tmp_path}/u", cluster).create(numbered(0, 1))
    moved = DeltaLake(tmp_path, f"{tmp_path}/away/t", cluster)
    Path(moved.location).parent.mkdir()
    shutil.move(delta.location, moved.location)
    assert [f.is_kept for f in lo.gc(neighbour, delete=True, grace=NOW).leftovers] == [True]
    assert sorted(current(moved)) == [0, 1]


@pytest.mark.parametrize("keep", [True, False])
def test_a_table_that_was_moved_by_copying_asks_about_its_rows(delta, tmp_path, cluster, keep):
    with_pending(delta)
    moved = DeltaLake(tmp_path, f"{tmp_path}/away/t", cluster)
    shutil.copytree(delta.location, moved.location)
    with pytest.warns(lo.OffloadWarning, match="lacks the rows that are pending there"):
        assert sorted(current(moved)) == [0, 1, 2]
    with pytest.raises(lo.InvalidInputError, match="is a copy"):
        lo.resolve_rows(moved.offloaded(), keep=True)
    shutil.rmtree(delta.location)
    calls = (
        lambda: current(moved),
        lambda: moved.append_aligned(numbered(3, 4)),
        lambda: lo.enable_rows(moved.offloaded(), "id"),
        moved.offloaded().count,
    )
    for call in calls:
        with pytest.raises(lo.ConflictError, match="--keep or --set-aside"):
            call()
    lo.resolve_rows(moved.offloaded(), keep=keep)
    if keep:
        lo.open_rows(moved.offloaded()).flush()
    else:
        assert lo.status(moved.offloaded()).set_aside == []
        assert by_id(lo.export_rows(delta.location, properties=delta.properties)) == SET_ASIDE
    assert sorted(current(moved)) == moved.ids() == ([0, 1] if keep else [0, 1, 2])


def test_a_plain_handle_that_is_behind_never_just_lacks_pending_rows(delta, cluster, monkeypatch):
    monkeypatch.setenv("CEPH_CONF", str(cluster.conf))
    delta.create(numbered(0, 3))
    earliest = delta.open()
    rows = lo.enable_rows(delta.offloaded(), "id")
    plain = delta.open()
    delta.append(numbered(3, 4))
    reads = (
        lambda table: lo.sql("select count(*) n from t", t=table)["n"][0].as_py(),
        lambda table: lo.to_dataset(table).count_rows(),
        lambda table: lo.offload(lo.offload(table)).count(),
        lambda table: len(pa.table(lo.offload(table).scan().read_all())),
    )
    assert [read(plain) for read in reads] == [3] * 4
    rows.delete({"id": 0})
    for table, step in [(earliest, int), (plain, int), (plain, rows.flush)]:
        step()
        for read in reads:
            with pytest.raises(lo.InvalidInputError, match=r"update_incremental.*version="):
                read(table)
    wrapped = lo.offload(plain)
    rows.delete({"id": 1})
    plain.update_incremental()
    assert sorted(by_id(wrapped.to_pyarrow_table())) == [2, 3]
