"""Aligned files and pool copies as version 1 stored them. The samples must never change."""

import json
import os
import shutil
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.compute as pc
import pytest

import lakehouse_offload as lo
from lakehouse_offload.ceph.objects import ObjectName
from lakehouse_offload.ceph.omap import change_omap
from lakehouse_offload.placement.copies import CopyStore, _digest, copy_key
from lakehouse_offload.settings import Settings
from lakehouse_offload.storage.files import LocalFile
from tests.lakes import is_aligned

SAMPLES = Path(__file__).with_name("samples")
NAMESPACE = "lakehouse-offload.copies"
ROWS = pa.table(
    {
        "id": pa.array(range(600), pa.int64()),
        "noise": pa.array([pow(7, n, 2**61 - 1) for n in range(600)], pa.int64()),
        "text": [f"é{n % 5}" if n % 7 else None for n in range(600)],
        "list": pa.array([[n] * (n % 3) for n in range(600)], pa.list_(pa.int32())),
    }
)


def offloaded_row_groups(path, properties):
    wanted = pc.field("text") == "é3"
    dataset = lo.open_parquet(path, {**properties, "offload.mode": "always"})
    with lo.profile() as profile:
        assert dataset.to_table().to_pylist() == ROWS.to_pylist()
    assert dataset.to_table(filter=wanted).to_pylist() == ROWS.filter(wanted).to_pylist()
    return profile.row_groups_offloaded


def test_a_stored_aligned_file_is_still_read():
    path = str(SAMPLES / "aligned-v1.parquet")
    assert is_aligned(path)
    assert lo.open_parquet(path).to_table().to_pylist() == ROWS.to_pylist()


def test_a_stored_aligned_file_is_still_offloaded(cephfs_dir, ceph_properties):
    (cephfs_dir / "rows.parquet").write_bytes((SAMPLES / "aligned-v1.parquet").read_bytes())
    with (cephfs_dir / "rows.parquet").open("rb") as file:
        os.fsync(file)
    assert offloaded_row_groups(cephfs_dir, ceph_properties) == 3


@pytest.mark.parametrize(("kind", "parts"), [("verbatim", 2), ("regrouped", 1)])
def test_a_stored_copy_is_still_offloaded_and_collected(kind, parts, tmp_path, ceph_properties):
    path = shutil.copy(SAMPLES / "copied.parquet", tmp_path)
    key = copy_key(LocalFile(path, path))
    store = CopyStore(Settings().updated(ceph_properties))
    with store.connection.ioctx(store.pool, NAMESPACE) as objects:
        for sample in SAMPLES.glob(f"{kind}-v1.*"):
            objects.write_full(key + sample.suffix, sample.read_bytes())
    for name, entry, value in (
        (f"table.{_digest(str(tmp_path))}", key, json.dumps({"location": path, "claimed_at": 1.5})),
        (f"{key}.index", _digest(str(tmp_path)), str(tmp_path)),
    ):
        change_omap(store.connection, ObjectName(store.pool, NAMESPACE, name), entry, value)
    assert offloaded_row_groups(tmp_path, ceph_properties) == parts

    dataset = lo.open_parquet(tmp_path, ceph_properties)
    Path(path).unlink()
    assert len(lo.gc(dataset, delete=True, grace=timedelta()).leftovers) == 1
    assert (store.find(key), store.part_sizes(key)) == (None, [])


def test_the_names_of_copies_stay_the_same():
    path = str(SAMPLES / "copied.parquet")
    stat = Path(path).stat()
    assert LocalFile(path, path).version == f"{stat.st_ino}-{stat.st_mtime_ns}-{stat.st_ctime_ns}"
    file = SimpleNamespace(location="s3://lake/é.parquet", size=7, version='"etag"')
    assert copy_key(file) == "53703d889298515f942051858b31945e"
    assert _digest("s3://lake/t") == "ebc52d4c71c56d6ab00255e34c9fd1b8"
