"""`maintain` does what pays, and only that."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg.transforms import IdentityTransform

import lakehouse_offload as lo
from lakehouse_offload.maintenance import plan
from lakehouse_offload.maintenance.maintain import MaintainReport
from lakehouse_offload.maintenance.tiers import _tier
from lakehouse_offload.model.source import FileTask
from lakehouse_offload.placement.copies import CopyStore
from tests.delta.builder import TableBuilder
from tests.iceberg import builder as iceberg_builder
from tests.lakes import numbered
from tests.maintenance.test_restripe_iceberg import SCHEMA, register
from tests.rows.helpers import raw_objects

NOW = timedelta()


def with_small_files(lake, count=4, **options):
    table = lake.create(numbered(0, 6), **options)
    for number in range(1, count):
        lake.append(numbered(6 * number, 6 * number + 6))
    return table


def stored_ids(lake):
    return [pq.ParquetFile(path).read()["id"].to_pylist() for path in lake.files()]


def test_it_aligns_and_then_reads_no_data_file(ceph_lake, monkeypatch):
    table = with_small_files(ceph_lake, 2)
    assert lo.status(table).remedy_bytes["maintain"] > 0
    assert lo.maintain(table).files_rewritten == 2
    ceph_lake.append_aligned(numbered(12, 13))
    assert lo.status(table).offloadable_share == 1
    version = ceph_lake.version()
    monkeypatch.setattr(plan, "open_parquet_file", None)
    assert lo.maintain(table) == MaintainReport(ceph_lake.name)
    assert (ceph_lake.version(), ceph_lake.ids()) == (version, list(range(13)))


def test_alignment_alone_does_not_pay_behind_a_server(ceph_lake):
    ceph_lake.create(numbered(0, 3))
    report = lo.maintain(ceph_lake.offloaded(**{"offload.servers": "127.0.0.1:1"}))
    assert report.files_rewritten == (0 if ceph_lake.location.startswith("s3") else 1)


def test_files_merge_in_tiers(lake):
    table = with_small_files(lake, 3)
    assert lo.maintain(table).files_rewritten == 0
    lake.append(numbered(18, 24))
    assert lo.maintain(table).files_rewritten == 4
    lake.append(numbered(24, 30))
    assert lo.maintain(table).files_rewritten == 0
    assert lake.ids() == list(range(30))


@pytest.mark.parametrize(("appends", "most_rewrites"), [(40, 2), (400, 4), (4000, 6)])
def test_a_row_is_merged_a_logarithmic_number_of_times(appends, most_rewrites):
    files, written = [], 0
    for _ in range(appends):
        files.append(FileTask("", 0, 1))
        if merged := _tier(files):
            rows = sum(task.row_count for task in merged)
            files = [*(task for task in files if task not in merged), FileTask("", 0, rows)]
            written += rows
        assert len(files) <= 3 * (most_rewrites + 1)
    assert written <= most_rewrites * appends


def test_two_at_once(lake):
    with_small_files(lake, partition_by=["part"])
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda table: lo.maintain(table, NOW), [lake.open(), lake.open()]))
    assert (lake.ids(), len(lake.files())) == (list(range(24)), 3)


def test_sort_keys_and_bloom_filters_are_kept(lake):
    table = lake.create(numbered(0, 6))
    lo.restripe(table, "id desc", bloom_filters="text")
    lake.append_aligned(numbered(6, 12))
    assert sorted(stored_ids(lake)) == [[5, 4, 3, 2, 1, 0], [11, 10, 9, 8, 7, 6]]
    lake.append(numbered(12, 18))
    lake.append(numbered(18, 24))
    lo.maintain(table)
    assert stored_ids(lake) == [list(range(23, -1, -1))]
    (path,) = lake.files()
    assert pq.read_metadata(path).row_group(0).column(2).bloom_filter_offset
    lo.restripe(table, [])
    lake.append_aligned(numbered(24, 26))
    assert [24, 25] in stored_ids(lake)


def test_icebergs_own_sort_order(iceberg):
    table = with_small_files(iceberg)
    with table.refresh().update_sort_order() as order:
        order.asc("part", IdentityTransform()).desc("id", IdentityTransform())
    lo.maintain(table)
    assert stored_ids(iceberg) == [sorted(range(24), key=lambda n: (n % 3, -n))]


def test_manifests_are_merged(iceberg):
    table = with_small_files(iceberg, 3, properties={"commit.manifest.min-count-to-merge": "3"})
    assert lo.maintain(table).manifests_merged == 2
    assert lo.maintain(table).manifests_merged == 0
    assert iceberg.ids() == list(range(18))


def test_deletes_are_applied_once_they_pile_up(delta):
    builder = TableBuilder(
        Path(delta.location), numbered(0, 1).schema, features=["columnMapping", "deletionVectors"]
    )
    builder.append(numbered(0, 100))
    builder.delete(0, [1])
    assert lo.maintain(delta.open()).files_rewritten == 0
    builder.delete(0, range(20))
    assert lo.maintain(delta.open()).files_rewritten == 1
    assert delta.offloaded_rows().num_rows == 80


def test_erasure_fails_where_deletes_cannot_be_applied(delta):
    features = ["columnMapping", "deletionVectors"]
    builder = TableBuilder(Path(delta.location), numbered(0, 1).schema, features=features)
    builder.append(numbered(0, 9))
    builder.delete(0, [1])
    versions = {"minReaderVersion": 3, "minWriterVersion": 7, "readerFeatures": features}
    builder.commit({"protocol": {**versions, "writerFeatures": [*features, "identityColumns"]}})
    with pytest.raises(lo.UnsupportedError, match=r"cannot erase.*identityColumns"):
        lo.maintain(delta.open(), NOW)


def test_erasure_of_rows_copies_and_files(lake, cluster):
    lake.create(numbered(0, 200))
    table = lake.offloaded(**cluster.properties)
    rows = lo.enable_rows(table, "id")
    lo.copy_to_pool(table)
    rows.update({"id": 7}, {"text": "private"})
    assert lo.maintain(table).rows_flushed == 0
    report = lo.maintain(table, flush_older_than=NOW)
    assert (report.rows_flushed, report.files_copied > 0) == (1, True)
    rows.delete({"id": 7})
    assert lo.maintain(table, NOW).rows_flushed == 1
    stored = [n for path in lake.stored_files() for n in pq.read_table(path)["id"].to_pylist()]
    assert sorted(stored) == [n for n in range(200) if n != 7]
    source = lo.to_dataset(table).source
    claimed = {claim.location for claim in CopyStore(source.settings).claims(source.root)}
    assert claimed == set(lake.files())
    assert lo.status(table).rows.pending_rows == 0
    lo.disable_rows(table)


@pytest.mark.parametrize("sequence", [None, "id2"])
def test_erasure_reaches_the_row_objects(lake, cluster, sequence):
    lake.create(pa.table({"email": ["kept", "private-key"], "id2": [1, 1], "text": ["a", "b"]}))
    table = lake.offloaded(**cluster.properties)
    rows = lo.enable_rows(table, "email", sequence=sequence, objects=2)
    change = {"email": ["private-key"], "text": ["private-text"]}
    rows.apply(pa.table({**change, "id2": [2], "op": ["u"]}), op="op")
    assert b"private" in b"".join(raw_objects(table))
    rows.apply(pa.table({**change, "id2": [3], "op": ["d"]}), op="op")
    lo.maintain(table, NOW)
    assert b"private" not in b"".join(raw_objects(table))
    assert [pq.read_table(path)["email"].to_pylist() for path in lake.stored_files()] == [["kept"]]
    lo.disable_rows(table)


@pytest.mark.parametrize("everywhere", [False, True])
def test_erasure_of_equality_and_position_deletes(iceberg, tmp_path, everywhere):
    builder = iceberg_builder.TableBuilder(tmp_path, SCHEMA)
    builder.partition_by(("part", "identity"))
    builder.append(numbered(0, 60).to_pylist())
    builder.append(numbered(60, 120).to_pylist())
    builder.delete_keys(["id"], [{"id": 7, "part": "p1"}], everywhere)
    builder.delete_positions(lambda row: row["id"] in (8, 62))
    table = register(iceberg, builder)
    lo.maintain(table, NOW)
    stored = [n for path in tmp_path.rglob("*.parquet") for n in pq.read_table(path)["id"]]
    assert sorted(n.as_py() for n in stored) == [n for n in range(120) if n not in (7, 8, 62)]
    version = iceberg.version()
    lo.maintain(table, NOW)
    assert iceberg.version() == version


def test_erasure_reaches_the_change_feed(delta):
    table = delta.create(numbered(0, 9), properties={"delta.enableChangeDataFeed": "true"})
    delta.delete("id = 7")
    assert "change feed" in {file.kind for file in lo.maintain(table, NOW).expired.files}
    stored = [n for path in delta.stored_files() for n in pq.read_table(path)["id"].to_pylist()]
    assert sorted(stored) == [0, 1, 2, 3, 4, 5, 6, 8]


def test_a_partition_that_was_just_merged_into_is_left_alone(delta):
    table = delta.create(numbered(0, 6), ["part"])
    source = pa.table({"id": [1], "part": ["p1"], "text": ["new"]})
    merge = delta.open().merge(source, "t.part = 'p1' and t.id = s.id", "s", "t")
    merge.when_matched_update_all().execute()
    report = lo.restripe(table)
    assert (report.files_rewritten, report.files_postponed) == (2, 1)
    assert lo.restripe(table, settle=NOW).files_rewritten == 1
