"""Writers and flushers that race or die, and OSDs that die or freeze."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pyarrow as pa
import pytest

import lakehouse_offload as lo
from lakehouse_offload.rowstore import flush
from lakehouse_offload.rowstore.objects import NAMESPACE
from tests.lakes import DeltaLake, numbered
from tests.rows import processes
from tests.rows.helpers import by_id, current, objects_of


def test_writers_and_two_flushers_in_separate_processes(lake, cluster, tmp_path):
    ids, rounds = range(4), 25
    lake.create(pa.table({"id": range(6), "a": [0] * 6, "b": [0] * 6}))
    first = lo.to_dataset(lake.offloaded())
    rows = lo.enable_rows(lake.offloaded(), "id", objects=2)
    reader, stop = lo.to_dataset(rows.table), processes.context.Event()

    def start(work, *arguments):
        return processes.start(work, lake, cluster, tmp_path, *arguments)

    flushers = [start(processes.keep_flushing, stop) for _ in range(2)]
    writers = [start(processes.count_up, column, ids, rounds) for column in "ab"]
    seen = by_id(first.to_table())
    while any(writer.is_alive() for writer in writers):
        time.sleep(0.1)
        before, seen = seen, by_id(reader.to_table())
        assert all(seen[n][column] >= before[n][column] for n in range(6) for column in "ab")
    stop.set()
    for process in flushers + writers:
        process.join()
        assert process.exitcode == 0
    assert lake.version() != lake.version(rows.table), "no flush ran meanwhile"
    wanted = {n: {"id": n, "a": rounds * (n in ids), "b": rounds * (n in ids)} for n in range(6)}
    assert current(lake) == wanted
    rows.flush()
    assert by_id(lake.rows()) == wanted
    assert first.to_table()["a"].to_pylist() == [0] * 6


def compact(lake):
    if isinstance(lake, DeltaLake):
        lake.open().optimize.compact()
    else:
        lo.restripe(lake.offloaded())


RIVALS = {
    "an append": (lambda lake: lake.append(numbered(99, 100)), {99}, set()),
    "an append of a pending key": (lambda lake: lake.append(numbered(50, 51)), set(), set()),
    "a compaction": (compact, set(), set()),
    "a delete in the same file": (lambda lake: lake.delete("id = 4"), set(), {4}),
}


@pytest.mark.parametrize("rival", RIVALS)
def test_a_flush_commits_beside_others_without_writing_its_rows_again(
    lake, rows, monkeypatch, concurrent_for, rival
):
    concurrent_for(3_600_000)
    lake.append(numbered(31, 32))
    rows.update({"id": 0}, {"text": "pending"})
    rows.update({"id": 1}, {"text": "pending"})
    rows.upsert([{"id": 50, "text": "pending"}])
    work, added, deleted = RIVALS[rival]
    wanted = by_id(numbered(99, 99 + len(added))) if added else {}
    wanted |= {key: row for key, row in current(lake).items() if key not in deleted}
    edits, edit_positions = [], flush.edit_positions

    def overtaken(*arguments):
        edits.append(edit_positions(*arguments))
        if len(edits) == 1:
            work(lake)
        return edits[-1]

    monkeypatch.setattr(flush, "edit_positions", overtaken)
    rows.flush()
    assert by_id(lake.rows()) == wanted
    assert [edit.rows_written for edit in edits] == [3] + [0] * (rival != "an append")
    # The partition of the key 0 is not written again either.
    assert not any(
        task.constants.get(("part",)) == pa.scalar("p0") for task in edits[-1].removed if edits[1:]
    )
    assert lo.gc(rows.table, grace=timedelta()).leftovers == []


def test_a_row_that_is_deleted_during_a_flush_stays_deleted(
    lake, rows, monkeypatch, concurrent_for
):
    concurrent_for(0)
    rows.update([{"id": 1}, {"id": 2}], {"text": "pending"})
    edit_positions = flush.edit_positions

    def overtaken(*arguments):
        monkeypatch.setattr(flush, "edit_positions", edit_positions)
        lake.delete("id = 1")
        return edit_positions(*arguments)

    monkeypatch.setattr(flush, "edit_positions", overtaken)
    assert rows.flush().rows_overruled == 1
    assert (1 in lake.ids(), by_id(lake.rows())[2]["text"]) == (False, "pending")


def test_a_flush_killed_at_each_step(lake, rows, cluster, tmp_path):
    wanted = by_id(numbered(0, 30))
    for step, (target, calls, commits) in enumerate(processes.KILLED_AFTER):
        for key in range(0, 18, 3):
            rows.update({"id": key}, {"text": f"{step} {wanted[key]['text']}"})
            wanted[key]["text"] = rows.get({"id": key})["text"]
            assert wanted[key]["text"].startswith(f"{step} ")
        rows.delete({"id": wanted.pop(20 + step)["id"]})
        committed = by_id(lake.rows())
        child = processes.start(
            processes.flush_until_killed, lake, cluster, tmp_path, target, calls
        )
        child.join()
        assert child.exitcode == -signal.SIGKILL
        assert current(lake) == wanted
        assert by_id(lake.rows()) == (wanted if commits else committed)
    rows.flush()
    objects = objects_of(rows.table)
    assert not any(header.records for header in objects.each(objects.header))
    report = lo.gc(rows.table, delete=True, grace=timedelta())
    assert "file" in {leftover.kind for leftover in report.leftovers}
    assert by_id(lake.rows()) == current(lake) == wanted


def test_osds_that_die_or_freeze(start_cluster, tmp_path):
    cluster = start_cluster(cephfs=False)
    lake = DeltaLake(tmp_path, cluster=cluster)
    rows = lo.enable_rows(lake.create(numbered(0, 1)), "id")
    acknowledged = []

    def write(first):
        for key in range(first, first + 150):
            rows.upsert([{"id": key, "text": str(key)}])
            acknowledged.append(key)

    with ThreadPoolExecutor() as pool:
        writers = [pool.submit(write, first) for first in (1000, 2000)]
        while len(acknowledged) < 50 and not writers[0].done():
            time.sleep(0.005)
        cluster.kill("osd.1")
        assert len(acknowledged) < 300
        for writer in writers:
            writer.result()
    assert sorted(current(lake)) == [0, *sorted(acknowledged)]
    cluster.restart("osd.1")
    rows.flush()
    assert lake.ids() == [0, *sorted(acknowledged)]

    hasty = lo.open_rows(lake.offloaded(**{"offload.timeout": "1"}))
    hasty.upsert([{"id": number, "text": "before"} for number in range(100)])
    # A handle's first update reads the objects before it writes, and would fail at that.
    hasty.update({"id": 2}, {"text": "before"})
    frozen = [cluster.pid(f"osd.{number}") for number in range(3)]
    for pid in frozen:
        os.kill(pid, signal.SIGSTOP)
    try:
        with pytest.raises(lo.UnknownOutcomeError, match="outcome unknown"):
            hasty.update({"id": 1}, {"text": "late"})
        with pytest.raises(lo.UnreadableError, match="cannot reach the row objects"):
            hasty.table.to_pyarrow_table()
    finally:
        for pid in frozen:
            os.kill(pid, signal.SIGCONT)
    # The OSDs now read the write from their sockets, past its deadline.
    rows.update({"id": 1}, {"part": "after"})
    time.sleep(0.3)
    assert rows.get({"id": 1}) == {"id": 1, "part": "after", "text": "before"}

    pool, target = cluster.properties["offload.pool"], objects_of(rows.table).name_of(3)
    cluster.run("rados", "-p", pool, "-N", NAMESPACE, "rm", target.name)
    for mode in ("auto", "always", "never"):
        with pytest.raises(lo.UnreadableError, match="are missing from the pool"):
            lake.offloaded(**{"offload.mode": mode}).to_pyarrow_table()
