import pyarrow.parquet as pq
import pytest

from lakehouse_offload import _native
from lakehouse_offload.formats.parquet.source import ParquetSource


@pytest.fixture
def write_aligned():
    """Write rows with the native writer alone, on a grid of any size."""

    def write(path, rows, object_size=4 << 20, **options):
        pq.ParquetWriter(path, rows.schema, store_decimal_as_integer=True).close()
        writer = _native.AlignedWriter(
            path.read_bytes(), object_size=object_size, codec="zstd", **options
        )
        with path.open("wb") as file:
            for batch in rows.to_batches(10_000):
                writer.push(batch)
                file.writelines(iter(lambda: writer.next_row_group(False), None))
            file.writelines(iter(lambda: writer.next_row_group(True), None))
            file.write(writer.finish_file())
        return path

    return write


@pytest.fixture
def on_ceph(cephfs_dir, ceph_properties, write_aligned):
    """Store rows as an aligned file on CephFS, and return a function from a mode to its source."""

    def store(rows, **options):
        path = write_aligned(cephfs_dir / "rows.parquet", rows, **options)
        return lambda mode="auto": ParquetSource(path, {**ceph_properties, "offload.mode": mode})

    return store
