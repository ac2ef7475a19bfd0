"""The kernel's processor time on one thread, beside its peers and beside decompression alone."""

import os
import shutil
import statistics
import time
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq

from tests.benchmarks import report
from tests.benchmarks.contest import KEEP_MEMORY, new_process
from tests.benchmarks.queries import MATRIX

_PEERS = ("pyarrow", "DuckDB", "Polars")


def run(lab, runs):
    stored = lab.tpch_table()
    (folder := lab.scratch / "kernel").mkdir()
    copies = [shutil.copy(path, folder) for path in stored.files]
    with new_process(POLARS_MAX_THREADS="1", OMP_NUM_THREADS="1", **KEEP_MEMORY) as process:
        rows = process.submit(_measure, replace(stored, files=copies), runs).result()
    floor = _decompression_seconds(copies)
    table = report.table(["CPU seconds", "Kernel", *_PEERS], rows)
    return f"{table}\nDecompressing every page, and nothing else, takes {floor:.3f} s.\n"


def _measure(stored, runs):
    from tests.benchmarks.readers import READERS, read_embedded

    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    rows = []
    for query in MATRIX[:6]:
        reads = [read_embedded(stored, query), *(READERS[name](stored, query) for name in _PEERS)]
        turns = [[_cpu_seconds(read) for read in reads] for _ in range(runs + 1)]
        medians = map(statistics.median, zip(*turns[1:], strict=True))
        rows.append([query.name, *map(report.seconds, medians)])
    return rows


def _cpu_seconds(work):
    started = time.process_time()
    work()
    return time.process_time() - started


def _decompression_seconds(paths):
    pages = [page for path in paths for page in _pages(path)]
    codec = pa.Codec("zstd")
    return min(
        _cpu_seconds(lambda: [len(codec.decompress(*page)) for page in pages]) for _ in range(3)
    )


def _pages(path):
    """Yield each page's compressed bytes and decompressed size."""
    metadata, stored = pq.read_metadata(path), pa.memory_map(path).read_buffer()
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for chunk in map(group.column, range(group.num_columns)):
            start = chunk.dictionary_page_offset or chunk.data_page_offset
            data = stored.slice(start, chunk.total_compressed_size).to_pybytes()
            at = 0
            while at < len(data):
                # A header opens with the page's type, decompressed size and compressed size.
                size, at = _zigzag(data, at + 3)
                length, at = _zigzag(data, at + 1)
                at = data.index(b"\x28\xb5\x2f\xfd", at)  # zstd's magic number follows the header
                yield data[at : at + length], size
                at += length


def _zigzag(data, at):
    value = shift = 0
    while data[at] & 0x80:
        value, shift, at = value | (data[at] & 0x7F) << shift, shift + 7, at + 1
    return (value | data[at] << shift) >> 1, at + 1
