"""The later write wins: pending rows beside other engines' commits."""

import time

import deltalake
import pyarrow as pa
import pytest
from pyiceberg.types import StringType

import lakehouse_offload as lo
from lakehouse_offload.formats.tables import live_operations_of
from lakehouse_offload.rows.status import release_history
from lakehouse_offload.rowstore import overruling
from lakehouse_offload.rowstore.objects import RowObjects
from tests.lakes import DeltaLake, numbered
from tests.rows.helpers import by_id, current, expire, forget, restore, set_text, version_of


def row(key, text):
    return {"id": key, "part": f"p{key % 3}", "text": text}


def append(lake, key, text):
    lake.append(numbered(key, key + 1).set_column(2, "text", [[text]]))


def assert_everywhere(lake, rows, wanted):
    keys = [{"id": key} for key in range(100)]
    for _ in range(2):
        assert current(lake) == wanted
        assert rows.get(keys) == [wanted.get(key["id"]) for key in keys]
        theirs = {key: found for key, found in wanted.items() if found["text"] == "theirs"}
        assert by_id(lake.offloaded_rows("text = 'theirs'")) == theirs
        forget()
    report = rows.flush()
    assert by_id(lake.rows()) == current(lake) == wanted
    return report


def test_each_rule_with_the_real_second(lake, rows):
    wanted = by_id(numbered(0, 30))
    rows.update([{"id": key} for key in (1, 2, 3, 4, 5)], {"text": "ours"})
    rows.upsert([row(60, "ours"), row(61, "ours")])
    rows.delete([{"id": key} for key in (6, 7, 8)])
    time.sleep(1.1)
    lake.delete("id in (1, 9, 60)")  # It has never seen 60, and rewrites the file of 4.
    for key in (2, 7):
        set_text(lake, wanted[key], "theirs")
    for key in (3, 6, 61, 70):
        append(lake, key, "theirs")
    lo.restripe(lake.offloaded())
    for key in (1, 8, 9):
        del wanted[key]
    wanted |= {key: row(key, "theirs") for key in (2, 3, 6, 7, 61, 70)}
    wanted |= {key: row(key, "ours") for key in (4, 5, 60)}
    report = assert_everywhere(lake, rows, wanted)
    assert (report.rows_written, report.rows_deleted, report.rows_overruled) == (3, 1, 6)


def test_an_update_starts_from_what_the_other_engine_left(lake, rows, concurrent_for):
    concurrent_for(0)
    wanted = by_id(numbered(0, 30))
    rows.update([{"id": 1}, {"id": 2}], {"text": "ours"})
    rows.delete({"id": 3})
    lake.delete("id = 1")
    set_text(lake, wanted[2], "theirs")
    append(lake, 3, "theirs")
    with pytest.raises(lo.MissingRowError):
        rows.update({"id": 1}, {"part": "new"})
    rows.update([{"id": 2}, {"id": 3}], {"part": "new"})
    rows.upsert([row(1, "back")])
    wanted |= {1: row(1, "back")} | {key: row(key, "theirs") | {"part": "new"} for key in (2, 3)}
    assert_everywhere(lake, rows, wanted)
    rows.update({"id": 2}, {"text": "last"})
    assert rows.get({"id": 2}) == {"id": 2, "part": "new", "text": "last"}


def test_the_other_engine_goes_on_with_both_rows_of_a_key(lake, rows, concurrent_for):
    concurrent_for(0)
    wanted = by_id(numbered(0, 30))
    rows.delete([{"id": 1}, {"id": 2}])
    append(lake, 1, "theirs")
    append(lake, 2, "gone")
    assert current(lake)[2]["text"] == "gone"
    lake.delete("(id = 1 and text != 'theirs') or text = 'gone'")
    del wanted[2]
    assert_everywhere(lake, rows, wanted | {1: row(1, "theirs")})


def test_the_other_engine_goes_on_after_a_new_column(lake, rows, concurrent_for):
    concurrent_for(0)
    wanted = by_id(numbered(0, 30))
    rows.update([{"id": 1}, {"id": 2}], {"text": "ours"})
    for key in (1, 2):
        set_text(lake, wanted[key], "first")
    assert current(lake)[1]["text"] == "first"
    if isinstance(lake, DeltaLake):
        lake.open().alter.add_columns(deltalake.Field("more", "string"))
    else:
        lake.open().update_schema().add_column("more", StringType()).commit()
    lake.delete("id = 1")
    set_text(lake, wanted[2], "theirs")
    del wanted[1]
    wanted[2]["text"] = "theirs"
    assert_everywhere(lake, rows, {key: found | {"more": None} for key, found in wanted.items()})


def test_an_overwrite_counts_only_for_the_rows_that_it_changes(lake, rows, concurrent_for):
    concurrent_for(0)
    rows.update([{"id": key} for key in (1, 2, 29)], {"text": "ours"})
    rows.delete({"id": 3})
    wanted = by_id(numbered(0, 29)) | {2: row(2, "theirs")}
    new = pa.Table.from_pylist(list(wanted.values()))
    if isinstance(lake, DeltaLake):
        deltalake.write_deltalake(lake.open(), new, mode="overwrite")
    else:
        lake.open().overwrite(new)  # One commit of two snapshots: a delete and an append.
    del wanted[3]
    assert_everywhere(lake, rows, wanted | {1: row(1, "ours")})


@pytest.mark.parametrize("lake", ["iceberg"], indirect=True)
def test_an_overwrite_that_the_metadata_log_no_longer_reaches(lake, rows, concurrent_for):
    concurrent_for(0)
    rows.update({"id": 1}, {"text": "ours"})
    table = lake.open()
    table.transaction().set_properties(
        {"write.metadata.previous-versions-max": "1"}
    ).commit_transaction()
    table.overwrite(numbered(0, 30))
    for key in (30, 31):
        table.append(numbered(key, key + 1))
    with pytest.raises(lo.ConflictError, match="only copied"):
        current(lake)
    lo.resolve_rows(lake.offloaded(), keep=True)
    assert_everywhere(lake, rows, by_id(numbered(0, 32)) | {1: row(1, "ours")})


def test_a_row_that_is_deleted_and_then_appended_as_it_was(lake, rows, concurrent_for):
    concurrent_for(0)
    rows.update({"id": 1}, {"text": "ours"})
    lake.delete("id = 1")
    lake.append(numbered(1, 2))
    assert_everywhere(lake, rows, by_id(numbered(0, 30)))


@pytest.mark.parametrize("lake", ["iceberg"], indirect=True)
def test_a_branch_counts_from_when_it_is_published(lake, rows, concurrent_for):
    concurrent_for(0)
    table = lake.open()
    table.manage_snapshots().create_branch(version_of(lake), "audit").commit()
    for key in (1, 2):
        table.append(pa.Table.from_pylist([row(key, "theirs")]), branch="audit")
    rows.update([{"id": key} for key in (1, 2, 3)], {"text": "ours"})
    table.manage_snapshots().set_current_snapshot(ref_name="audit").commit()
    wanted = by_id(numbered(0, 30)) | {key: row(key, "theirs") for key in (1, 2)}
    assert_everywhere(lake, rows, wanted | {3: row(3, "ours")})


def test_a_delete_that_is_rolled_back_overrules_nothing(lake, rows, concurrent_for):
    concurrent_for(0)
    rows.update({"id": 1}, {"text": "ours"})
    append(lake, 70, "theirs")
    target = version_of(lake)
    lake.delete("id = 1")
    assert 1 not in current(lake)
    restore(lake, target)
    wanted = by_id(numbered(0, 30)) | {1: row(1, "ours"), 70: row(70, "theirs")}
    assert_everywhere(lake, rows, wanted)


def test_a_commit_is_compared_once_and_may_then_expire(lake, rows, concurrent_for, monkeypatch):
    concurrent_for(0)
    rows.update([{"id": 1}, {"id": 2}], {"text": "ours"})
    lake.delete("id = 1")
    wanted = current(lake)
    assert (1 in wanted, wanted[2]["text"]) == (False, "ours")
    expire(lake, lose_history=True)
    forget()
    monkeypatch.delattr(overruling, "rows_by_key")
    assert current(lake) == wanted


def test_history_that_was_released_may_expire(lake, rows, concurrent_for):
    concurrent_for(0)
    rows.update([{"id": 1}, {"id": 2}], {"text": "ours"})
    lake.delete("id = 1")
    lo.restripe(lake.offloaded())
    assert release_history(live_operations_of(rows.table)) == version_of(lake)
    expire(lake, lose_history=True)
    forget()
    assert [found and found["text"] for found in rows.get([{"id": 1}, {"id": 2}])] == [None, "ours"]


@pytest.mark.parametrize("keep", [True, False])
def test_the_user_chooses_where_the_history_is_gone(lake, rows, concurrent_for, keep):
    concurrent_for(0)
    rows.update({"id": 1}, {"text": "ours"})
    lake.delete("id = 1")
    append(lake, 70, "theirs")
    expire(lake, lose_history=True)
    for call in (lambda: current(lake), lambda: rows.get({"id": 1}), rows.flush):
        with pytest.raises(lo.ConflictError, match="--keep or --set-aside"):
            call()
    lo.resolve_rows(lake.offloaded(), keep=keep)
    assert (1 in current(lake), rows.get({"id": 1}) is not None) == (keep, keep)


def test_without_other_engines_a_scan_only_selects(lake, rows, concurrent_for, monkeypatch):
    concurrent_for(0)
    steps = [int, rows.flush]
    if not isinstance(lake, DeltaLake):
        steps.append(lambda: lake.append_aligned(numbered(40, 41)))
    for step in steps:
        step()
        rows.delete({"id": 1})
        forget()
        with monkeypatch.context() as patch, lo.profile() as profile:
            for call in ("read_history", "_find", "_write"):
                patch.delattr(RowObjects, call)
            assert 1 not in current(lake)
        assert profile.row_objects_offloaded == 3
