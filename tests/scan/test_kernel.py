"""The kernel against pyarrow, over the encodings, pages and densities that it tells apart."""

import datetime as dt
import os
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import lakehouse_offload as lo
from lakehouse_offload.formats.parquet.source import ParquetSource
from lakehouse_offload.model.predicate import TRUE, Compare, In, IsNull, StartsWith, all_of, any_of
from lakehouse_offload.scan.run.executor import Scan
from tests.sides import Osds

ROWS = 20_000


@pytest.fixture(scope="module")
def rows():
    random = np.random.default_rng(7)
    numbers = random.integers(0, 1000, ROWS)

    def with_nulls(values, kind=None, share=0.2):
        return pa.array(values, kind, mask=random.random(ROWS) < share)

    words = with_nulls([f"wörd {n % 9}" for n in numbers])
    return pa.table(
        {
            "chance": random.integers(0, 10_000, ROWS),
            "small": with_nulls(numbers, pa.int16()),
            "real": with_nulls(random.random(ROWS)),
            "flag": with_nulls(numbers % 2 == 0),
            "day": with_nulls([dt.date(1960, 1, 1) + dt.timedelta(int(n)) for n in numbers]),
            "cents": with_nulls([Decimal(int(n)) / 100 for n in numbers], pa.decimal128(20, 2)),
            "word": words,
            "text": with_nulls([f"{n}é" * (n % 40) for n in random.integers(0, 10**6, ROWS)]),
            "blob": pa.array([b"\xff" * (n % 70) for n in numbers], pa.large_binary()),
            "mostly_null": with_nulls(["x"] * ROWS, share=0.999),
            "point": pa.StructArray.from_arrays(
                [with_nulls(numbers), words], ["x", "name"], mask=pa.array(numbers < 100)
            ),
            "list": with_nulls([[int(n)] * (n % 3) for n in numbers]),
        }
    )


LAYOUTS = {
    "dictionaries": {},
    "plain": {"use_dictionary": False},
    "dictionary overflows": {"dictionary_pagesize_limit": 2000, "write_batch_size": 50},
    "tiny pages": {"data_page_size": 200, "write_batch_size": 37},
    "version 2 pages": {"data_page_version": "2.0", "data_page_size": 4000},
    "delta encodings": {
        "use_dictionary": False,
        "column_encoding": {"chance": "DELTA_BINARY_PACKED", "text": "DELTA_BYTE_ARRAY"},
    },
}
chance, word = pc.field("chance"), pc.field("word")
FILTERS = [
    (TRUE, pc.scalar(True)),
    (Compare(("chance",), "<", 2), chance < 2),
    (Compare(("chance",), "<", 300), chance < 300),
    (Compare(("chance",), ">=", 500), chance >= 500),
    (In(("word",), ("wörd 3".encode(),), negated=True), word != "wörd 3"),
    (
        all_of([Compare(("chance",), "<", 5000), StartsWith(("text",), b"1"), IsNull(("word",))]),
        (chance < 5000) & pc.starts_with(pc.field("text"), "1") & word.is_null(),
    ),
    (
        any_of([Compare(("point", "x"), ">", 990), Compare(("word",), "<", "wörd 1".encode())]),
        (pc.field("point", "x") > 990) | (word < "wörd 1"),
    ),
]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_rows_of_a_filter_in_memory(rows, layout, side, tmp_path):
    pq.write_table(rows, tmp_path / "rows.parquet", row_group_size=15_000, **LAYOUTS[layout])
    source = side.place(lo.open_parquet(tmp_path, side.properties)).source
    for predicate, expression in FILTERS:
        with side.reading():
            found = Scan(source, source.columns, predicate).to_table()
        found.validate(full=True)
        assert found.equals(rows.filter(expression).cast(found.schema)), predicate


def test_a_wide_table_is_asked_for_in_a_small_request(cluster, tmp_path):
    rows = pa.table({f"column_{n}": np.arange(100) + n for n in range(500)})
    pq.write_table(rows, tmp_path / "rows.parquet")
    osds = Osds(cluster)
    source = osds.place(lo.open_parquet(tmp_path, osds.properties)).source
    with osds.reading() as profile:
        found = Scan(source, source.columns, Compare(("column_0",), "<", 3)).to_table()
    assert found.equals(rows[:3])
    assert profile.bytes_sent < 50 * rows.num_columns


def test_a_page_without_survivors_is_not_decompressed(tmp_path):
    path = tmp_path / "rows.parquet"
    rows = pa.table({"id": range(4000), "text": [f"text {n}" for n in range(4000)]})
    pq.write_table(rows, path, compression="zstd", use_dictionary=False, max_rows_per_page=1000)
    stored = bytearray(path.read_bytes())
    first_text_page = pq.read_metadata(path).row_group(0).column(1).data_page_offset
    stored[stored.index(b"\x28\xb5\x2f\xfd", first_text_page)] ^= 0xFF  # zstd's magic number
    path.write_bytes(stored)
    source = ParquetSource(path)

    assert Scan(source, source.columns, Compare(("id",), ">=", 1000)).to_table() == rows[1000:]
    with pytest.raises(lo.UnreadableError, match=r"cannot decode .*rows\.parquet"):
        Scan(source, source.columns, Compare(("id",), ">=", 999)).to_table()


def test_other_columns_are_not_fetched_when_nothing_matches(tmp_path):
    rows = pa.table({"even": np.arange(0, 40_000, 2) % 100, "wide": pc.random(20_000)})
    pq.write_table(rows, tmp_path / "rows.parquet")
    source = ParquetSource(tmp_path)
    with lo.profile() as profile:
        assert Scan(source, source.columns, In(("even",), (7,))).to_table().num_rows == 0
    (decision,) = profile.decisions
    assert 0 < decision.bytes_received < decision.stored_bytes / 10


def test_a_damaged_chunk_of_our_own_file_is_an_error(tmp_path, write_aligned):
    path = write_aligned(tmp_path / "rows.parquet", pa.table({"x": pc.random(1000)}))
    stored = bytearray(path.read_bytes())
    stored[4000] ^= 1
    path.write_bytes(stored)
    source = ParquetSource(path)
    with pytest.raises(lo.UnreadableError, match="does not match its checksum"):
        Scan(source, source.columns).to_table()


@pytest.fixture(scope="module")
def large_row_group(tmp_path_factory):
    """48 MB in one row group, with pages that straddle the reads."""
    count, random = 400_000, np.random.default_rng(1)
    blobs = pa.FixedSizeBinaryArray.from_buffers(
        pa.binary(96), count, [None, pa.py_buffer(random.bytes(96 * count))]
    )
    lists = pa.ListArray.from_arrays(np.arange(count + 1) * 2, random.random(2 * count))
    rows = pa.table({"id": random.permutation(count), "blob": blobs.cast("binary"), "list": lists})
    path = tmp_path_factory.mktemp("large") / "rows.parquet"
    pq.write_table(rows, path, compression="none", use_dictionary=False, data_page_size=300_000)
    return rows, ParquetSource(path)


def test_a_large_row_group_is_read_as_far_as_its_rows_are_wanted(large_row_group):
    rows, source = large_row_group
    for predicate, expression in [FILTERS[0], (Compare(("id",), "<", 999), pc.field("id") < 999)]:
        expected = rows.filter(expression)
        with lo.profile() as whole:
            found = Scan(source, source.columns, predicate).to_table()
        with lo.profile() as start:
            first = Scan(source, source.columns, predicate, limit=5).to_table()
        assert found.equals(expected.cast(found.schema))
        assert first.equals(found[:5])
        assert whole.decisions[0].bytes_received <= whole.decisions[0].stored_bytes
        assert start.decisions[0].bytes_received < start.decisions[0].stored_bytes / 4


def test_a_read_that_fails_within_a_row_group_raises_its_own_error(large_row_group, monkeypatch):
    _, source = large_row_group
    batches = Scan(source, source.columns).batches()
    next(batches)

    def fail(*_):
        raise lo.UnreadableError("the disk is gone")

    monkeypatch.setattr(os, "pread", fail)
    with pytest.raises(lo.UnreadableError, match=r"^the disk is gone"):
        list(batches)
