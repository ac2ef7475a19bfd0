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


@pytest.mark.parametrize(("appended", "attempts"), [(99, 1), (50, 2)])
def test_a_flush_writes_again_only_if_one_of_its_keys_was_appended(
    lake, rows, monkeypatch, appended, attempts
):
    rows.update({"id": 1}, {"text": "pending"})
    rows.upsert([{"id": 50, "text": "pending"}])
    wanted, edits, edit_rows = (
        by_id(numbered(appended, appended + 1)) | current(lake),
        [],
        flush.edit_rows,
    )

    def overtaken(*arguments, **options):
        edits.append(edit_rows(*arguments, **options))
        if len(edits) == 1:
            lake.append(numbered(appended, appended + 1))
        return edits[-1]

    monkeypatch.setattr(flush, "edit_rows", overtaken)
    rows.flush()
    assert (len(edits), by_id(lake.rows())) == (attempts, wanted)


KILLED_AFTER = [
    ("RowObjects.write", 1, False),
    ("RowObjects.write_all", 1, False),
    ("RowObjects.select", 1, False),
    ("TableWriter.write", 1, False),
    ("_in_key_order", 1, False),
    ("Run.commit", 1, True),
    ("RowObjects.write", 4, True),
]


def test_a_flush_killed_at_each_step(lake, rows, cluster, tmp_path):
    wanted = by_id(numbered(0, 30))
    for step, (target, calls, commits) in enumerate(KILLED_AFTER):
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
    assert not any(header.records for header in objects.each(objects.find))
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
