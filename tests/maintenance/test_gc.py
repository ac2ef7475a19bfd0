"""`gc` after restripes that were killed, and beside ones that still run."""

import json
import os
import subprocess
import sys
import time
import uuid
from datetime import timedelta
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from pyiceberg.table import StaticTable

import lakehouse_offload as lo
from lakehouse_offload.formats.iceberg.write.writer import IcebergWriter
from lakehouse_offload.formats.tables import operations_of
from tests.lakes import DeltaLake, IcebergLake, incompressible, is_aligned, numbered
from tests.maintenance.test_concurrency import once_written

NO_GRACE = timedelta()

# Kills itself once its first partition is committed, and its second is written or, given many
# rows, under way.
KILLED_RESTRIPE = """
import json, os, signal, sys
import lakehouse_offload as lo
from lakehouse_offload.writing.runs import Run

name, properties, options, fatal_rows = json.loads(sys.argv[1])
if "uri" in properties:
    table = lo.load_catalog("test", **properties).load_table(name)
else:
    table = lo.DeltaTable(name, storage_options=options, properties=properties)
die = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
commit = Run.commit

def commit_once(*arguments):
    commit(*arguments)
    Run.commit = die

Run.commit = commit_once
progress = lambda done, _: fatal_rows and done >= fatal_rows and die()
lo.restripe(table, workers=1, commit_bytes=1, progress=progress)
"""


def kill_a_restripe(lake, fatal_rows=None):
    arguments = [lake.name, lake.properties, getattr(lake, "options", None), fatal_rows]
    command = [sys.executable, "-c", KILLED_RESTRIPE, json.dumps(arguments)]
    assert subprocess.run(command, check=False).returncode == -9


def kinds(report):
    return sorted({leftover.kind for leftover in report.leftovers})


def test_only_what_a_killed_run_never_committed_goes(lake):
    table = lake.create(numbered(0, 20, parts=2), ["part"])
    stranger = Path(lake.files()[0]).with_name(f"offload-{'0' * 32}-0-0.parquet")
    stranger.write_bytes(b"of another table")
    kill_a_restripe(lake)
    assert lake.ids() == list(range(20))
    assert sum(map(is_aligned, lake.files())) == 1
    lake.delete("id >= 0")  # What the run committed is now needed by time travel only.
    files = lake.all_files()

    recent = lo.gc(table, delete=True)
    assert (recent.leftovers, recent.runs_spared) == ([], 1)
    listed = lo.gc(table, grace=NO_GRACE)
    assert [leftover.kind for leftover in listed.leftovers] == ["file", "run record"]
    assert lake.all_files() == files

    assert lo.gc(table, delete=True, grace=NO_GRACE).leftovers == listed.leftovers
    assert files - lake.all_files() == {Path(leftover.location) for leftover in listed.leftovers}
    assert lo.gc(table, grace=NO_GRACE).leftovers == []


def test_a_running_restripe_is_spared(lake):
    table = lake.create(numbered(0, 30), ["part"])
    reports = []
    collect = once_written(lambda: reports.append(lo.gc(lake.open(), delete=True, grace=NO_GRACE)))
    lo.restripe(table, workers=1, progress=collect)
    assert (reports[0].leftovers, reports[0].runs_spared) == ([], 1)
    assert lake.ids() == list(range(30))


@pytest.mark.parametrize(
    ("changes", "silent_seconds", "collected"),
    [
        ({}, 60, False),
        ({}, 3600, True),
        ({"table": "x"}, 3600, False),
        ({"format-version": 2}, 3600, False),
    ],
)
def test_the_stored_record_of_a_run_on_another_machine(iceberg, changes, silent_seconds, collected):
    table = iceberg.create(numbered(0, 3))
    run, data = "a" * 32, Path(iceberg.location, "data")
    record = {"format-version": 1, "table": str(table.metadata.table_uuid), "machine": "other"}
    record |= {"pid": 1, "ended": False, "committed": [0], **changes}
    (data / "_offload_runs").mkdir()
    path = data / "_offload_runs" / f"{run}-00000000.json"
    path.write_text(json.dumps(record))
    os.utime(path, (time.time() - silent_seconds,) * 2)
    committed, left = (data / f"offload-{run}-{step}-0.parquet" for step in (0, 1))
    committed.touch()
    left.touch()
    lo.gc(table, delete=True, grace=NO_GRACE)
    assert (committed.exists(), left.exists()) == (True, not collected)


def test_open_uploads_go_after_a_kill_and_never_outlast_an_interruption(
    tmp_path, s3_prefix, cluster
):
    lake = IcebergLake(tmp_path, s3_prefix, cluster)
    table = lake.create(incompressible(2_900_000))
    store = operations_of(table).writer().store

    def interrupt(done, _):
        if done > 2_700_000:
            assert list(store.list_uploads(s3_prefix))
            raise KeyboardInterrupt

    files = set(store.list_files(s3_prefix))
    with pytest.raises(KeyboardInterrupt):
        lo.restripe(table, progress=interrupt)
    assert (list(store.list_uploads(s3_prefix)), set(store.list_files(s3_prefix))) == ([], files)

    kill_a_restripe(lake, fatal_rows=2_700_000)
    assert kinds(lo.gc(table, delete=True, grace=NO_GRACE)) == ["run record", "upload"]
    assert (list(store.list_uploads(s3_prefix)), set(store.list_files(s3_prefix))) == ([], files)


def test_a_negative_grace_is_refused(lake):
    with pytest.raises(lo.OffloadError, match="grace"):
        lo.gc(lake.create(numbered(0, 1)), grace=timedelta(-1))


def test_copies_stay_while_a_retained_snapshot_needs_them(tmp_path, cluster):
    lake = IcebergLake(tmp_path, f"{tmp_path}/{uuid.uuid4()}", cluster)
    table = lake.create(numbered(0, 20, parts=2), ["part"])
    first, (dropped, _) = table.current_snapshot().snapshot_id, lake.files()
    lo.copy_to_pool(table)
    table.delete("part = 'p0'")
    assert lo.gc(table, grace=NO_GRACE).leftovers == []
    table.maintenance.expire_snapshots().by_id(first).commit()
    assert lo.gc(table, delete=True).leftovers == []
    (leftover,) = lo.gc(table, delete=True, grace=NO_GRACE).leftovers
    assert (leftover.kind, leftover.location, leftover.size_bytes > 0) == ("copy", dropped, True)
    assert lo.gc(table, grace=NO_GRACE).leftovers == []
    assert lake.offloaded_rows(**{"offload.mode": "always"}).num_rows == 10


def test_the_copy_of_a_vacuumed_file_goes(tmp_path, cluster):
    lake = DeltaLake(tmp_path, f"{tmp_path}/{uuid.uuid4()}", cluster)
    table = lake.create(numbered(0, 20, parts=2), ["part"])
    lo.copy_to_pool(table)
    lake.delete("part = 'p0'")
    assert lo.gc(table, grace=NO_GRACE).leftovers == []
    lake.open().vacuum(0, dry_run=False, enforce_retention_duration=False)
    assert kinds(lo.gc(table, delete=True, grace=NO_GRACE)) == ["copy"]
    assert lake.offloaded_rows(**{"offload.mode": "always"}).num_rows == 10


def test_an_old_metadata_file_spares_what_later_commits_need(tmp_path, cluster, monkeypatch):
    lake = IcebergLake(tmp_path, f"{tmp_path}/{uuid.uuid4()}", cluster)
    table = lake.create(numbered(0, 20))
    old = lo.offload(StaticTable.from_metadata(table.metadata_location), cluster.properties)
    commit = IcebergWriter.commit

    def commit_unconfirmed(*arguments):
        commit(*arguments)
        raise lo.UnknownOutcomeError("no answer")

    monkeypatch.setattr(IcebergWriter, "commit", commit_unconfirmed)
    with pytest.raises(lo.UnknownOutcomeError):
        lo.restripe(table)
    lo.copy_to_pool(lake.offloaded())
    assert lo.gc(old, delete=True, grace=NO_GRACE).leftovers == []
    assert lake.offloaded_rows(**{"offload.mode": "always"}).num_rows == 20


def test_copies_of_plain_files_go_when_the_files_change(tmp_path, ceph_properties):
    for name in ("changed", "kept", "removed"):
        pq.write_table(numbered(0, 3), tmp_path / name)
    lo.copy_to_pool(lo.open_parquet(tmp_path, ceph_properties))
    pq.write_table(numbered(0, 4), tmp_path / "changed")
    (tmp_path / "removed").unlink()
    dataset = lo.open_parquet(tmp_path, ceph_properties)
    assert lo.gc(dataset, delete=True).leftovers == []
    found = lo.gc(dataset, delete=True, grace=NO_GRACE).leftovers
    assert {Path(leftover.location).name for leftover in found} == {"changed", "removed"}
    report = lo.copy_to_pool(dataset)
    assert (report.files_copied, report.files_already_copied) == (1, 1)
