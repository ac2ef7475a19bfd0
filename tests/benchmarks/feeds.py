"""A change feed through row objects, beside the table libraries' own upsert and merge.

The tables lie on CephFS and have five columns. Keys are drawn evenly from the whole table.
"""

import shutil
import statistics
import time

import deltalake
import numpy as np
import pyarrow as pa
import pyiceberg.catalog

import lakehouse_offload as lo
from tests.benchmarks import report

FLUSHED_KEYS = 50
BATCH_EVENTS = 1000
BATCHES = 100
BATCHES_PER_FLUSH = 50
_MOST_PEER_RUNS = 3


def run(cluster, scratch, runs, flush_rows=3_000_000, feed_rows=10_000_000):
    rng, folder, runs = (
        np.random.default_rng(0),
        cluster.cephfs / "feeds",
        min(runs, _MOST_PEER_RUNS),
    )
    catalog = pyiceberg.catalog.load_catalog(
        "feeds", uri=f"sqlite:///{scratch}/feeds.db", warehouse=str(folder)
    )
    catalog.create_namespace("bench")
    share, flush, upsert = _flush(catalog, folder, cluster.properties, rng, flush_rows, runs)
    shutil.rmtree(folder)
    apply, merge = _feed(folder, cluster.properties, rng, feed_rows, runs)
    shutil.rmtree(folder)
    lines = [
        [f"`flush` of {FLUSHED_KEYS} keys in {flush_rows:,} Iceberg rows", _shown(flush), ""],
        ["... bytes written, of the table's", f"{share:.2%}", "under 1%"],
        ["pyiceberg's `upsert` of as many", _shown(upsert), ""],
        ["... `flush` is faster by", report.times(upsert / flush), "at least 10"],
        [
            f"`apply` of {BATCH_EVENTS:,} events to {feed_rows:,} Delta rows, with a flush after "
            f"every {BATCHES_PER_FLUSH} batches (mean)",
            _shown(apply),
            "",
        ],
        ["deltalake's `merge` of as many", _shown(merge), ""],
        ["... `apply` is faster by", report.times(merge / apply), "at least 20"],
    ]
    return report.table(["", "Result", "Target"], lines)


def _flush(catalog, folder, properties, rng, count, runs):
    data = _rows(rng, np.arange(count), 0)
    ours, theirs = (
        catalog.create_table(f"bench.{name}", data.schema) for name in ("ours", "theirs")
    )
    ours.append(data)
    theirs.append(data)
    rows = lo.enable_rows(lo.offload(ours, properties), "id")

    def stored_bytes():
        return sum(path.stat().st_size for path in folder.glob("*/ours/**/*") if path.is_file())

    before, flushes, upserts = stored_bytes(), [], []
    for number in range(1, runs + 1):
        changed = _rows(rng, rng.choice(count, FLUSHED_KEYS, replace=False), number)
        rows.upsert(changed)
        flushes.append(_seconds(rows.flush))
        upserts.append(_seconds(theirs.upsert, changed, ["id"]))
    share = (stored_bytes() - before) / runs / before
    found = [table.refresh().scan("lsn > 0").to_arrow().sort_by("id") for table in (ours, theirs)]
    assert found[0].to_pylist() == found[1].to_pylist() != []
    lo.disable_rows(rows.table)
    return share, statistics.median(flushes), statistics.median(upserts)


def _feed(folder, properties, rng, count, runs):
    data = _rows(rng, np.arange(count), 0)
    for name in ("ours", "theirs"):
        deltalake.write_deltalake(folder / name, data)
    rows = lo.enable_rows(
        lo.DeltaTable(folder / "ours", properties=properties), "id", sequence="lsn"
    )
    batches = []
    for number in range(1, BATCHES + 1):
        ids = rng.choice(count + count // 10, BATCH_EVENTS, replace=False)
        ops = pa.array(np.where(ids >= count, "c", np.where(ids % 10, "u", "d")))
        batches.append(_rows(rng, ids, number).append_column("op", ops))

    def merge(batch):
        table = deltalake.DeltaTable(folder / "theirs")
        merger = table.merge(batch, "t.id = s.id", source_alias="s", target_alias="t")
        merger = merger.when_matched_delete("s.op = 'd' and s.lsn > t.lsn")
        merger = merger.when_matched_update_all("s.lsn > t.lsn", except_cols=["op"])
        merger.when_not_matched_insert_all("s.op != 'd'", except_cols=["op"]).execute()

    merges, ours = [_seconds(merge, batch) for batch in batches[:runs]], 0
    for number, batch in enumerate(batches, 1):
        ours += _seconds(rows.apply, batch)
        if number % BATCHES_PER_FLUSH == 0:
            ours += _seconds(rows.flush)
        if number == runs:
            tables = rows.table, lo.DeltaTable(folder / "theirs")
            sums = [lo.sql("select count(*), sum(id), sum(lsn) from t", t=t) for t in tables]
            assert sums[0] == sums[1]
    lo.disable_rows(rows.table)
    return ours / BATCHES, statistics.median(merges)


def _rows(rng, ids, lsn):
    count = len(ids)
    return pa.table(
        {
            "id": ids,
            "lsn": np.full(count, lsn),
            "customer": rng.integers(1_000_000, size=count),
            "status": pa.array(["open", "paid", "shipped"]).take(rng.integers(3, size=count)),
            "total": rng.random(count),
        }
    )


def _seconds(work, *arguments):
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def _shown(seconds):
    return f"{report.seconds(seconds)} s"
