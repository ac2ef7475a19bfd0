"""The native writer: full objects, none crossed, in files that other readers take."""

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import lakehouse_offload as lo
from lakehouse_offload.scan.plan.footer import open_parquet_file
from lakehouse_offload.storage.files import LocalFile

GRID = 256 << 10
random = np.random.default_rng(1)


def footer_of(path):
    return open_parquet_file(LocalFile(str(path), str(path)))


def blobs(sizes):
    return pa.table({"blob": [random.bytes(size) for size in sizes]})


SHAPES = {
    "uniform": lambda: pa.table({"id": np.arange(400_000), "x": pc.random(400_000)}),
    "growing rows": lambda: blobs(range(3000)),
    "small rows, then large": lambda: blobs([4] * 100_000 + [2000] * 2000),
    "large rows, then small": lambda: blobs([2000] * 2000 + [4] * 100_000),
    "compressible, then not": lambda: pa.table(
        {"x": np.r_[np.zeros(10**6), random.random(300_000)]}
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_row_groups_fill_objects_and_cross_none(shape, tmp_path, write_aligned):
    rows = SHAPES[shape]()
    path = write_aligned(tmp_path / "rows.parquet", rows, GRID)
    groups = footer_of(path).row_groups

    assert len(groups) > 5
    assert all(group.start // GRID == (group.end - 1) // GRID for group in groups)
    assert sum(group.end - group.start for group in groups) >= 0.92 * groups[-1].end
    assert pq.read_table(path).equals(rows)
    assert duckdb.read_parquet(str(path)).to_arrow_table().equals(rows)


def test_only_a_row_larger_than_an_object_crosses_one(tmp_path, write_aligned):
    rows = blobs([100] * 500 + [3 * GRID] + [100] * 5000)
    path = write_aligned(tmp_path / "rows.parquet", rows, GRID)
    crossing = [g for g in footer_of(path).row_groups if g.start // GRID != (g.end - 1) // GRID]
    assert [(group.first_row, group.row_count) for group in crossing] == [(500, 1)]
    assert pq.read_table(path).equals(rows)


def test_a_dictionary_is_kept_only_where_it_pays(tmp_path, write_aligned):
    rows = pa.table(
        {
            "unique": random.permutation(200_000),
            "repeated": random.integers(0, 2**60, 8000)[random.integers(0, 8000, 200_000)],
        }
    )
    group = pq.read_metadata(write_aligned(tmp_path / "rows.parquet", rows)).row_group(0)
    assert [group.column(leaf).has_dictionary_page for leaf in (0, 1)] == [False, True]


def test_a_footer_entry_copied_into_another_file_vouches_for_nothing(tmp_path, write_aligned):
    ours = write_aligned(tmp_path / "ours.parquet", pa.table({"x": range(1000)}))
    other = pa.table({"x": range(5, 900)})
    entries = pq.read_metadata(ours).metadata
    pq.write_table(other.replace_schema_metadata(entries), tmp_path / "theirs.parquet")

    assert footer_of(ours).native.object_size == 4 << 20
    assert footer_of(tmp_path / "theirs.parquet").native.object_size is None
    assert lo.open_parquet(tmp_path / "theirs.parquet").to_table()["x"] == other["x"]
