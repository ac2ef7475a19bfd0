"""`expire` deletes what only old snapshots use, and nothing else."""

import json
import os
import time
from datetime import timedelta
from pathlib import Path

import deltalake
import pyarrow.parquet as pq
import pytest
from pyiceberg.catalog.rest import CommitTableRequest
from pyiceberg.table.statistics import StatisticsFile

import lakehouse_offload as lo
from lakehouse_offload.formats.expiry import NeededFiles
from lakehouse_offload.formats.iceberg.write.commit import Commit
from lakehouse_offload.formats.tables import operations_of
from lakehouse_offload.writing.local_outputs import LocalStore
from lakehouse_offload.writing.runs import Run
from tests.delta.builder import TableBuilder
from tests.lakes import IcebergLake, numbered

NOW = timedelta()


def with_history(lake, **options):
    table = lake.create(numbered(0, 6), **options)
    lake.append(numbered(6, 9))
    lo.restripe(table)
    return table


def expire(table, older_than=NOW):
    return lo.expire(table, older_than, delete=True)


def live_files(lake):
    return {Path(location.removeprefix("file://")) for location in lake.files()}


def test_it_lists_and_then_deletes(lake):
    table = with_history(lake, partition_by=["part"])
    before = lake.all_files()
    assert not expire(table, None).files
    assert not expire(table, timedelta(hours=1)).files
    listed, found = lo.expire(table, NOW), lo.status(table, NOW)
    assert lake.all_files() == before
    replaced = sum(path.stat().st_size for path in lake.stored_files() - live_files(lake))
    assert (found.reclaimable_bytes, found.retained_bytes) == (replaced, 0)
    assert (lo.status(table).reclaimable_bytes, lo.status(table).retained_bytes) == (0, replaced)
    assert set(expire(table).files) == set(listed.files)
    assert before - lake.all_files() == {Path(file.location) for file in listed.files}
    assert lake.stored_files() == live_files(lake)
    assert lake.ids() == list(range(9))
    assert not expire(table).files


def test_on_ceph(ceph_lake):
    table = with_history(ceph_lake)
    assert sum(file.kind == "data" for file in expire(table).files) == 2
    assert not lo.expire(table, NOW).files
    assert ceph_lake.ids() == list(range(9))


def test_an_old_snapshot_that_was_current_just_now_stays(lake):
    table = lake.create(numbered(0, 3))
    time.sleep(1.1)
    started = time.monotonic()
    lo.restripe(table)
    assert not expire(table, timedelta(seconds=time.monotonic() - started + 1)).files


def test_a_running_rewrite_and_uncommitted_files_are_safe(lake):
    table = lake.create(numbered(0, 3))
    writer = operations_of(table).writer()
    with Run(writer) as run:
        (new,) = writer.write(numbered(3, 4).to_batches(), run.new_stem())
        lo.restripe(table)
        assert "data" not in {file.kind for file in expire(table).files}
    assert "data" in {file.kind for file in expire(table).files}
    assert os.path.exists(new.file.location)


class Killed(BaseException):
    pass


@pytest.mark.parametrize("deletes", [0, 1])
def test_a_kill_among_the_deletes(lake, deletes, monkeypatch):
    table = with_history(lake)
    allowed, delete = iter(range(deletes)), LocalStore.delete

    def dying(store, location):
        if next(allowed, None) is None:
            raise Killed
        delete(store, location)

    with monkeypatch.context() as patch:
        patch.setattr(LocalStore, "delete", dying)
        with pytest.raises(Killed):
            expire(table)
    assert lake.ids() == list(range(9))
    expire(table)
    assert lake.stored_files() == live_files(lake)
    assert not list(Path(lake.location).rglob("_offload_expiry/*"))


def test_a_kill_before_the_commit_dooms_nothing(iceberg, monkeypatch):
    table = with_history(iceberg)
    before = iceberg.stored_files()

    def dying(*_):
        raise Killed

    with monkeypatch.context() as patch:
        patch.setattr(Commit, "send", dying)
        with pytest.raises(Killed):
            expire(table)
    (record,) = Path(iceberg.location).rglob("_offload_expiry/*")
    record.with_name("torn.json").write_bytes(record.read_bytes()[:40])
    assert not expire(table, timedelta(days=1)).files
    assert iceberg.stored_files() == before
    expire(table)
    assert iceberg.stored_files() == live_files(iceberg)
    assert not record.exists()


def test_tags_branches_and_the_fewest_snapshots(iceberg):
    table = iceberg.create(numbered(0, 1), properties={"history.expire.min-snapshots-to-keep": "2"})
    for number in range(1, 8):
        table.append(numbered(number, number + 1))
    ids = [snapshot.snapshot_id for snapshot in table.snapshots()]
    table.manage_snapshots().create_tag(ids[0], "kept").commit()
    table.manage_snapshots().create_tag(ids[1], "brief", max_ref_age_ms=1).commit()
    table.manage_snapshots().create_branch(ids[5], "side", min_snapshots_to_keep=3).commit()
    lo.restripe(table)
    report = expire(table)
    assert (report.snapshots, report.refs) == ([ids[1], ids[2], ids[6]], ["brief"])
    assert set(table.refs()) == {"main", "kept", "side"}
    counts = [
        table.scan(snapshot_id=one.snapshot_id).to_arrow().num_rows for one in table.snapshots()
    ]
    assert counts == [1, 4, 5, 6, 8, 8]


def test_a_tag_that_is_made_at_the_last_moment(iceberg, monkeypatch):
    table = with_history(iceberg)
    first, commit = table.snapshots()[0].snapshot_id, table.catalog.commit_table

    def racing(head, requirements, updates):
        request = CommitTableRequest(
            identifier={"namespace": ["db"], "name": "t"},
            requirements=requirements,
            updates=updates,
        )
        assert "_planned" not in request.model_dump_json()
        monkeypatch.undo()
        iceberg.open().manage_snapshots().create_tag(first, "late").commit()
        return commit(head, requirements, updates)

    monkeypatch.setattr(table.catalog, "commit_table", racing)
    assert len(expire(table).snapshots) == 1
    assert "late" in table.refs()
    assert table.scan(snapshot_id=first).to_arrow().num_rows == 6


def test_gc_enabled(iceberg):
    table = with_history(iceberg, properties={"gc.enabled": "False"})
    with pytest.raises(lo.UnsupportedError, match=r"gc\.enabled"):
        expire(table)
    assert lo.status(table).reclaimable_bytes is None


def test_statistics_files(iceberg):
    table = with_history(iceberg)
    paths = [Path(f"{iceberg.location}/metadata/{n}.stats") for n in range(3)]
    for path, snapshot in zip(paths, table.snapshots(), strict=True):
        path.write_bytes(b"PFA1")
        file = StatisticsFile(
            snapshot_id=snapshot.snapshot_id,
            statistics_path=str(path),
            file_size_in_bytes=4,
            file_footer_size_in_bytes=0,
            blob_metadata=[],
        )
        table.update_statistics().set_statistics(file).commit()
    expire(table)
    assert [path.exists() for path in paths] == [False, False, True]


@pytest.mark.parametrize(
    "spelling", ["file:{}/data", "file://{}/data", "{}//data/../data", "{}-link/data"]
)
def test_a_file_that_came_back_under_another_spelling(iceberg, spelling):
    table = iceberg.create(numbered(0, 1).slice(1))
    os.symlink(iceberg.location, f"{iceberg.location}-link")
    os.makedirs(f"{iceberg.location}/data", exist_ok=True)
    pq.write_table(numbered(0, 3), f"{iceberg.location}/data/a.parquet")
    table.add_files([f"{iceberg.location}/data/a.parquet"])
    table.delete()
    table.add_files([spelling.format(iceberg.location) + "/a.parquet"])
    assert len(expire(table).snapshots) == 2
    assert iceberg.ids() == [0, 1, 2]


@pytest.mark.parametrize(
    ("kept", "is_needed"),
    [
        ("s3a://b/t/p=a b/f.parquet", True),
        ("S3N://b/t//p=a%20b/f.parquet", True),
        ("s3://alias/t/p=a b/f.parquet", True),
        ("s3://b/t/p=c/f.parquet", False),
    ],
)
def test_spellings_on_s3(kept, is_needed):
    needed = NeededFiles(["s3a://b/t/"], [kept])
    assert ("s3://b/t/p=a b/f.parquet" in needed) == is_needed
    assert not any(map(needed.is_inside, ["s3://b/t2/f", "s3://b/t/../u/f", "/b/t/f"]))


def test_files_outside_the_table_stay(iceberg):
    table = iceberg.create(numbered(0, 1))
    os.mkdir(outside := f"{iceberg.location}-raw")
    os.symlink(outside, f"{iceberg.location}/linked")
    paths = [f"{outside}/a.parquet", f"{iceberg.location}/../t-raw/b.parquet"]
    paths.append(f"{iceberg.location}/linked/c.parquet")
    for path in paths:
        pq.write_table(numbered(1, 2), path)
    table.add_files(paths)
    lo.restripe(table)
    assert expire(table).files_outside == 3
    assert len(os.listdir(outside)) == 3


def test_the_copy_of_a_file_outside_goes(iceberg, cluster):
    table = iceberg.create(numbered(0, 1).slice(1))
    pq.write_table(numbered(0, 3), path := f"{iceberg.location}-raw.parquet")
    table.add_files([path])
    lo.copy_to_pool(iceberg.offloaded(**cluster.properties))
    iceberg.delete("id = 1")
    table = iceberg.offloaded(**cluster.properties)
    for report in lo.expire(table, NOW), expire(table):
        assert [file.location for file in report.files if file.kind == "copy"] == [path]
    assert not lo.gc(table, grace=NOW).leftovers
    assert os.path.exists(path)


@pytest.mark.parametrize("location", ["t", "file:t", "file://t", "file://./t"])
def test_a_relative_location(tmp_path, monkeypatch, location):
    monkeypatch.chdir(tmp_path)
    lake = IcebergLake(tmp_path, location)
    expire(with_history(lake))
    assert lake.ids() == list(range(9))
    assert len(list(tmp_path.rglob("*.parquet"))) == 1


def test_an_iceberg_table_in_a_delta_tables_folder(delta, iceberg):
    table = delta.create(numbered(0, 3))
    iceberg.create(numbered(3, 6))
    for path in delta.all_files():
        os.utime(path, (0, 0))
    assert not expire(table).files


def test_delta_vectors_and_spellings(delta):
    root = Path(delta.location)
    builder = TableBuilder(
        root, numbered(0, 1).schema, features=["columnMapping", "deletionVectors"]
    )
    builder.append(numbered(0, 5))
    builder.append(numbered(5, 9))
    builder.delete(0, [1], "p")
    builder.delete(0, [1, 2])
    old = builder.files[1]
    moved = {**old, "path": f"file:{root}/{old['path']}"}
    builder.commit({"remove": {"path": old["path"], "dataChange": False}}, {"add": moved})
    assert [file.kind for file in expire(delta.open()).files] == ["deletes"]
    assert sorted(delta.offloaded_rows()["id"].to_pylist()) == [0, 3, 4, 5, 6, 7, 8]


def test_delta_files_that_the_log_does_not_name(delta):
    table = delta.create(numbered(0, 3))
    deltalake.write_deltalake(f"{delta.location}/inner", numbered(0, 1))
    root = Path(delta.location)
    (root / "_mine").mkdir()
    for name in ("old.parquet", "notes.txt", "_mine/a.parquet"):
        (root / name).touch()
    for path in delta.all_files():
        os.utime(path, (0, 0))
    (root / "new.parquet").touch()
    assert [file.location for file in expire(table).files] == [f"{root}/old.parquet"]


def test_the_delta_log_is_cleaned_by_its_own_setting(delta):
    table = with_history(delta)
    expire(table)
    commits = sorted(Path(delta.location).glob("_delta_log/*.json"))
    assert len(commits) == 3
    for path in commits:
        os.utime(path, (1, 1))
    expire(table)
    assert [path.exists() for path in commits] == [False, False, True]
    assert delta.ids() == list(range(9))


def with_feature(delta, feature):
    with_history(delta)
    protocol = {"minReaderVersion": 1, "minWriterVersion": 7}
    action = {"protocol": {**protocol, "writerFeatures": ["domainMetadata", feature]}}
    Path(f"{delta.location}/_delta_log/{3:020}.json").write_text(json.dumps(action))
    return delta.open()


@pytest.mark.parametrize("feature", ["rowTracking", "clustering", "identityColumns"])
def test_a_delta_table_that_cannot_be_rewritten(delta, feature):
    table = with_feature(delta, feature)
    for path in delta.all_files():
        os.utime(path, (1, 1))
    assert len(expire(table).files) == 2
    assert not list(Path(delta.location).glob("_delta_log/*checkpoint*"))
    assert delta.ids() == list(range(9))


def test_a_delta_table_with_iceberg_readers(delta):
    with pytest.raises(lo.UnsupportedError, match="icebergCompatV2"):
        expire(with_feature(delta, "icebergCompatV2"))


def test_a_restored_delta_file_stays(delta):
    table = with_history(delta)
    delta.open().restore(0)
    expire(table)
    assert delta.ids() == list(range(6))
    assert delta.stored_files() == live_files(delta)


def test_pending_rows_outlive_it(lake, cluster):
    lake.create(numbered(0, 4))
    properties = cluster.properties
    rows = lo.enable_rows(table := lake.offloaded(**properties), "id")
    rows.update({"id": 1}, {"text": "ours"})
    rows.update({"id": 2}, {"text": "overruled"})
    time.sleep(1.2)
    lake.delete("id = 2")
    lo.restripe(table)
    assert expire(table).files
    found = {row["id"]: row["text"] for row in lake.offloaded_rows(**properties).to_pylist()}
    assert (sorted(found), found[1]) == ([0, 1, 3], "ours")
    lo.disable_rows(table)
