"""What a flush writes, and when."""

from datetime import timedelta

import pyarrow as pa
import pytest

import lakehouse_offload as lo
from tests.lakes import DeltaLake, IcebergLake, numbered
from tests.rows.helpers import by_id, current


def delete_files(lake):
    return [file for task in lake.open().scan().plan_files() for file in task.delete_files]


@pytest.mark.parametrize(
    ("properties", "changed", "is_rewritten"),
    [
        ({}, 30, False),
        ({}, 31, True),
        ({"format-version": "1"}, 1, True),
        ({"write.merge.mode": "copy-on-write"}, 1, True),
    ],
)
def test_when_iceberg_gets_position_deletes(tmp_path, cluster, properties, changed, is_rewritten):
    lake = IcebergLake(tmp_path, cluster=cluster)
    lake.create(numbered(0, 100), properties=properties)
    (file,), rows = lake.files(), lo.enable_rows(lake.offloaded(), "id", objects=1)
    rows.update([{"id": key} for key in range(changed)], {"text": "new"})
    wanted = current(lake)
    assert rows.flush().delete_files_written == len(delete_files(lake)) == (not is_rewritten)
    assert (file not in lake.files(), by_id(lake.rows())) == (is_rewritten, wanted)


def test_delete_files_are_merged_as_they_pile_up(tmp_path, cluster):
    lake = IcebergLake(tmp_path, cluster=cluster)
    lake.create(numbered(0, 100))
    files, rows, counts = lake.files(), lo.enable_rows(lake.offloaded(), "id", objects=1), []
    for key in range(10):
        rows.delete({"id": key})
        rows.flush()
        counts.append(len(delete_files(lake)))
    assert counts == [1, 2, 3, 4, 5, 6, 7, 8, 1, 2]
    assert (lake.files(), lake.ids(), sorted(current(lake))) == (files, *[[*range(10, 100)]] * 2)


@pytest.mark.parametrize("partitions", [[], ["part"]])
def test_a_flush_writes_the_change_data_feed(tmp_path, cluster, partitions):
    lake = DeltaLake(tmp_path, cluster=cluster)
    lake.create(numbered(0, 9), partitions, properties={"delta.enableChangeDataFeed": "true"})
    rows = lo.enable_rows(lake.offloaded(), "id", objects=1)
    rows.update({"id": 1}, {"part": "a b/é"})
    rows.delete([{"id": 2}, {"id": 77}])
    rows.upsert(numbered(9, 10))
    rows.flush()
    feed = pa.table(lake.open().load_cdf(lake.version()).read_all()).to_pylist()
    assert sorted((row["id"], row["_change_type"], row["part"], row["text"]) for row in feed) == [
        (1, "update_postimage", "a b/é", "row 919"),
        (1, "update_preimage", "p1", "row 919"),
        (2, "delete", "p2", "row 838"),
        (9, "insert", "p0", "row 271"),
    ]
    assert lake.ids() == [0, 1, *range(3, 10)]
    assert lo.gc(rows.table, grace=timedelta()).leftovers == []


def test_the_age_is_that_of_the_first_write(lake, rows):
    def age():
        return lo.status(rows.table).rows.oldest_pending_seconds

    assert age() is None
    rows.delete({"id": 1})
    first = age()
    rows.delete({"id": 1})
    assert age() > first
    assert rows.flush(older_than=timedelta(hours=1)).rows_deleted == 0
    assert rows.flush(older_than=timedelta(seconds=first)).rows_deleted == 1
    assert age() is None
