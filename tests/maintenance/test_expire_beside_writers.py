"""`expire` keeps what others begin to need while it runs, and finishes though they commit."""

import os
import time
from datetime import timedelta

import lakehouse_offload as lo
from lakehouse_offload.formats.iceberg import expiry as iceberg_expiry
from tests.lakes import numbered
from tests.maintenance.test_expire import NOW, expire, live_files, with_history


def before_each_record(monkeypatch, action):
    """A record is written between the plan and its commit."""
    record = iceberg_expiry._Record

    def late(location, snapshots, files):
        if not os.path.exists(location):
            action()
        return record(location, snapshots, files)

    monkeypatch.setattr(iceberg_expiry, "_Record", late)


def test_appends_during_every_plan_do_not_starve_it(iceberg, monkeypatch):
    table = with_history(iceberg)
    before_each_record(monkeypatch, lambda: iceberg.append(numbered(9, 10)))
    assert len(expire(table).snapshots) == 2
    assert iceberg.ids() == list(range(10))
    assert iceberg.stored_files() == live_files(iceberg)


def test_a_rollback_after_the_plan(iceberg, monkeypatch):
    table = with_history(iceberg)
    first = table.snapshots()[0].snapshot_id

    def roll_back():
        monkeypatch.undo()
        iceberg.open().manage_snapshots().rollback_to_snapshot(first).commit()

    before_each_record(monkeypatch, roll_back)
    assert first not in expire(table).snapshots
    assert iceberg.ids() == list(range(6))


def test_a_snapshot_stays_that_an_old_branch_has_only_just_replaced(iceberg):
    table = iceberg.create(numbered(0, 3))
    first = table.current_snapshot().snapshot_id
    table.manage_snapshots().create_branch(first, "audit").commit()
    table.overwrite(numbered(3, 6), branch="audit")
    time.sleep(0.5)
    started = time.monotonic()
    table.manage_snapshots().set_current_snapshot(ref_name="audit").commit()
    expire(table, timedelta(seconds=time.monotonic() - started + 0.4))
    assert table.scan(snapshot_id=first).to_arrow().num_rows == 3


def test_a_restore_among_the_deletes(delta, monkeypatch):
    table = with_history(delta)
    monkeypatch.setattr("lakehouse_offload.formats.expiry._DELETES_PER_LOOK", 1)

    def restore(done, _):
        if done == 1:
            delta.open().restore(1, ignore_missing_files=True)

    doomed = {file.location for file in lo.expire(table, NOW).files}
    report = lo.expire(table, NOW, delete=True, progress=restore)
    assert len(doomed) == 2
    assert len(report.files) == 1
    assert len(doomed & set(map(str, delta.stored_files()))) == 1
