"""`copy_to_pool`: offload for files that stay as they are."""

import datetime as dt
import os

import deltalake
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import lakehouse_offload as lo
from lakehouse_offload.placement.copies import NAMESPACE, CopyStore
from lakehouse_offload.settings import Settings
from tests.lakes import LAKES, in_order, numbered


def remove_object(cluster, folder, suffix):
    store = CopyStore(Settings().updated(cluster.properties))
    (claim,) = store.claims(str(folder))
    cluster.run("rados", "-p", store.pool, "-N", NAMESPACE, "rm", f"{claim.key}.{suffix}")


@pytest.mark.parametrize("kind", LAKES)
def test_a_copy_offloads_leaves_the_table_alone_and_is_incremental(kind, tmp_path, cluster):
    lake = LAKES[kind](tmp_path, cluster=cluster)
    lake.create(numbered(0, 300), partition_by=["part"])
    files, version = lake.all_files(), lake.version()
    assert lo.copy_to_pool(lake.offloaded()).files_copied == 3
    assert (lake.all_files(), lake.version()) == (files, version)

    lake.append(numbered(300, 301))
    with pytest.raises(lo.OffloadError, match="lakehouse-offload copy"):
        lake.offloaded_rows(**{"offload.mode": "always"})
    report = lo.copy_to_pool(lake.offloaded())
    assert (report.files_copied, report.files_already_copied) == (1, 3)
    with lo.profile() as profile:
        found = lake.offloaded_rows("id > 100", **{"offload.mode": "always"})
    assert in_order(found) == in_order(numbered(101, 301))
    assert profile.row_groups_offloaded == 4


def test_a_replaced_file_never_matches_its_old_copy(tmp_path, ceph_properties):
    # The two files have the same size, footer and modification time.
    path = tmp_path / "rows.parquet"
    options = {"compression": "none", "use_dictionary": False}
    pq.write_table(pa.table({"x": [1, 2, 3, 9]}), path, **options)
    lo.copy_to_pool(lo.open_parquet(tmp_path, ceph_properties))
    before = path.stat()
    pq.write_table(pa.table({"x": [1, 7, 8, 9]}), path, **options)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (
        lo.open_parquet(tmp_path, ceph_properties).to_table(filter=pc.field("x") == 2).num_rows == 0
    )


@pytest.fixture
def large_row_group(tmp_path):
    count = 2_400_000
    ancient = pa.repeat(pa.scalar(dt.datetime(1500, 1, 2, 3, 4, 5, 6)), count)
    rows = pa.table({"id": np.arange(count), "x": pc.random(count, initializer=1), "at": ancient})
    pq.write_table(
        rows, tmp_path / "rows.parquet", row_group_size=count, use_deprecated_int96_timestamps=True
    )
    return rows


def test_a_large_row_group_is_cut_into_objects(tmp_path, cluster, large_row_group):
    deltalake.convert_to_deltalake(tmp_path)
    table = lo.DeltaTable(tmp_path, properties=cluster.properties)
    lo.copy_to_pool(table)
    expected = large_row_group.filter(pc.field("x") < 0.001)

    def check():
        with lo.profile() as profile:
            found = pa.table(table.scan(predicate="x < 0.001"))
        assert found.cast(expected.schema).equals(expected)
        return profile

    assert check().row_groups_offloaded > 3
    # The rows of a lost object come from the middle of the file's one row group.
    remove_object(cluster, tmp_path, "1")
    assert check().reasons["the object does not exist"] == 1
    assert lo.copy_to_pool(table).files_copied == 1
    assert "the object does not exist" not in check().reasons


def test_a_copy_needs_a_pool_that_exists(tmp_path, ceph_properties):
    pq.write_table(numbered(0, 3), tmp_path / "rows.parquet")
    with pytest.raises(lo.OffloadError, match=r"set offload\.pool"):
        lo.copy_to_pool(lo.open_parquet(tmp_path))
    with pytest.raises(lo.OffloadError, match="'typo' does not exist"):
        lo.copy_to_pool(lo.open_parquet(tmp_path, {**ceph_properties, "offload.pool": "typo"}))
