"""Upserts, deletes and a widely partitioned append, beside the host libraries, on a local disk.

Each library works on a table that it wrote itself, with its default settings, and every run starts
from the same snapshot.
"""

import gc
import itertools
import os
import shutil
import statistics
import time

import deltalake
import numpy as np
import pyarrow as pa
import pyiceberg.catalog

import lakehouse_offload as lo
from tests.benchmarks import report

_ROWS_PER_CUSTOMER = 5
_ROWS_PER_PARTITION = 100
_HEADER = ["Write", "Ours s", "Peer s", "Speed-up", "Our CPU s", "Peer's CPU s", "Target"]


def orders(ids, seed):
    chance, count = np.random.default_rng(seed), len(ids)
    tokens = pa.py_buffer(chance.bytes(8 * count).hex().encode())
    statuses = pa.array(["new", "paid", "sent", "returned"])
    return pa.table(
        {
            "id": ids,
            "customer": chance.integers(0, count // _ROWS_PER_CUSTOMER, count),
            "amount": chance.integers(0, 100_000, count) / 100,
            "status": statuses.take(chance.integers(0, 4, count)),
            "placed": pa.array(chance.integers(16e14, 17e14, count), pa.timestamp("us", "UTC")),
            "token": pa.Array.from_buffers(pa.binary(16), count, [None, tokens]).cast(pa.string()),
        }
    )


def changes(table_rows):
    """A tenth as many rows as the table has, in random order. Four in five replace a random row."""
    chance, count = np.random.default_rng(2), table_rows // 10
    old = chance.choice(table_rows, count * 4 // 5, replace=False)
    return orders(chance.permutation([*old, *range(table_rows, table_rows + count // 5)]), seed=3)


class Tables:
    """The same rows in both formats, as we write them and as each host library does."""

    def __init__(self, folder, row_count):
        folder.mkdir()
        properties = {"uri": f"sqlite:///{folder}/catalog.db", "warehouse": f"file://{folder}"}
        self._catalogs = {
            "ours": lo.load_catalog("bench", **properties),
            "peer": pyiceberg.catalog.load_catalog("bench", **properties),
        }
        self._catalogs["ours"].create_namespace("bench")
        self._folder, self._copies, self._iceberg = folder, itertools.count(), {}
        rows = orders(np.arange(row_count), seed=1)
        for side, library in (("ours", lo), ("peer", deltalake)):
            table = self._catalogs[side].create_table(f"bench.{side}", rows.schema)
            table.append(rows)
            self._iceberg[side] = table.metadata_location
            library.write_deltalake(folder / side, rows)

    def iceberg(self, side):
        name = f"bench.copy_{next(self._copies)}"
        return self._catalogs[side].register_table(name, self._iceberg[side])

    def delta(self, side):
        copy = self._folder / "copy"
        shutil.rmtree(copy, ignore_errors=True)
        shutil.copytree(self._folder / side, copy, copy_function=os.link)
        return (lo if side == "ours" else deltalake).DeltaTable(copy)


def race(title, target, runs, ours, peer):
    """Each side is a pair: a function that returns a table, and one that writes to it."""
    costs = [[], []]
    for _ in range(runs):
        counts = set()
        for cost, (prepare, write) in zip(costs, (ours, peer), strict=True):
            table = prepare()
            gc.collect()
            os.sync()
            wall, cpu = time.perf_counter(), time.process_time()
            write(table)
            cost.append((time.perf_counter() - wall, time.process_time() - cpu))
            counts.add(_row_count(table))
        assert len(counts) == 1, f"the sides disagree on {title}: {counts}"
    (wall, cpu), (peer_wall, peer_cpu) = (
        map(statistics.median, zip(*c, strict=True)) for c in costs
    )
    walls, cpus = map(report.seconds, (wall, peer_wall)), map(report.seconds, (cpu, peer_cpu))
    return [title, *walls, report.times(peer_wall / wall), *cpus, target]


def upsert(tables, row_count, target, runs):
    given = changes(row_count)

    def merge(table):
        merger = table.merge(given, "t.id = s.id", source_alias="s", target_alias="t")
        merger.when_matched_update_all().when_not_matched_insert_all().execute()

    return race(
        f"Iceberg `upsert` of {len(given):,} rows into {row_count:,}, against deltalake's `merge`",
        target,
        runs,
        (lambda: tables.iceberg("ours"), lambda table: table.upsert(given, ["id"])),
        (lambda: tables.delta("peer"), merge),
    )


def deletes(tables, row_count, runs):
    middle = row_count // 2
    filters = {
        "1,000 neighbouring rows": (f"id >= {middle} and id < {middle + 1000}", "2x"),
        "one customer's scattered rows": ("customer = 12345", "2x"),
        "0.1% of the rows, from every row group": ("amount < 1.0", "2x"),
    }
    for name, opened in (("Iceberg", tables.iceberg), ("Delta", tables.delta)):
        for title, (text, target) in filters.items():
            sides = (
                (lambda side=side, opened=opened: opened(side), lambda t, text=text: t.delete(text))
                for side in ("ours", "peer")
            )
            yield race(f"{name} `delete` of {title}", target, runs, *sides)


def partitioned_append(folder, partitions, runs):
    rows = orders(np.arange(partitions * _ROWS_PER_PARTITION), seed=4)
    rows = rows.append_column("part", pa.array(np.arange(len(rows)) % partitions))

    def empty():
        shutil.rmtree(folder, ignore_errors=True)
        return deltalake.DeltaTable.create(folder, rows.schema, partition_by=["part"])

    sides = (
        (empty, lambda table, library=library: library.write_deltalake(table, rows, mode="append"))
        for library in (lo, deltalake)
    )
    title = f"Delta append of {len(rows):,} rows to {partitions:,} partitions"
    return race(title, "no more CPU", runs, *sides)


def _row_count(table):
    if isinstance(table, deltalake.DeltaTable):
        return lo.DeltaTable(table.table_uri).to_pyarrow_dataset().count_rows()
    return lo.offload(table).scan().count()


def run(lab, runs, row_count=10_000_000, partitions=5000):
    folder = lab.scratch / "writes"
    lines = []
    for size, target in ((row_count // 4, "linear growth"), (row_count, "2x")):
        tables = Tables(folder, size)
        lines.append(upsert(tables, size, target, runs))
        if size == row_count:
            lines += deletes(tables, size, runs)
        shutil.rmtree(folder)
    lines.append(partitioned_append(folder, partitions, runs))
    shutil.rmtree(folder)
    return report.table(_HEADER, lines)
