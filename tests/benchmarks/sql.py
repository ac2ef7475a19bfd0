"""All of TPC-H and TPC-DS at 1 Gbit/s, beside DuckDB on the same files."""

import csv
import ctypes
import gc
import re
from functools import partial
from statistics import geometric_mean
from typing import NamedTuple

import duckdb
import pyarrow as pa

import lakehouse_offload as lo
from lakehouse_offload.devcluster.cluster import Cluster
from tests.benchmarks import report, suites
from tests.benchmarks.contest import new_process
from tests.benchmarks.lab import forget_tables, parts_of
from tests.benchmarks.meter import Measurement, measure, median
from tests.engines.sql.answers import OFFLINE, assert_same_answer

SUITES = {"tpch": "TPC-H", "tpcds": "TPC-DS"}
PAGE = report.DOCS / "sql-benchmark.csv"
_LINK = "1 Gbit/s"
_SLOWEST = 5


class Result(NamedTuple):
    suite: str
    number: int
    ours: Measurement
    theirs: Measurement
    is_same: bool

    @property
    def speed(self):
        return self.theirs.wall / self.ours.wall


def with_duckdb(stored, query):
    connection = duckdb.connect(config=OFFLINE)

    def work():
        for name, table in stored.items():
            connection.read_parquet(table.files).create_view(name)
        return connection.sql(query).to_arrow_table()

    return work


def offloaded(stored, query):
    return partial(lo.sql, query, **{name: table.offloaded() for name, table in stored.items()})


def run(lab, runs, scale=1):
    results = []
    # Without KEEP_MEMORY, under which one query's peak would stand for all later ones.
    with new_process() as ours, new_process() as theirs:
        readers = {offloaded: ours, with_duckdb: theirs}
        for suite in SUITES:
            stored = {
                name: lab.table(
                    f"{suite}_{name}_{scale}".replace(".", "_"), partial(parts_of, path)
                )
                for name, path in suites.generate(suite, scale, lab.data_folder).items()
            }
            for number, query in suites.queries(suite).items():
                used = {n: table for n, table in stored.items() if re.search(rf"\b{n}\b", query)}
                if not results:  # Loads each reader's code, and makes its connections.
                    _contest(lab, readers, used, query, 1)
                results.append(Result(suite, number, *_contest(lab, readers, used, query, runs)))
    _publish(results)
    by_suite = [[one for one in results if one.suite == suite] for suite in SUITES]
    slowest = sorted(results, key=lambda one: one.speed)[:_SLOWEST]
    return "\n".join(
        [
            report.table(["", *SUITES.values()], _summary(by_suite)),
            f"The slowest beside DuckDB; [{PAGE.name}]({PAGE.name}) has every query.\n",
            report.table(
                ["Query", "Speed", "Wall s", "DuckDB's", "Moved MB", "DuckDB's"],
                [
                    [
                        f"{SUITES[one.suite]} Q{one.number}",
                        report.times(one.speed),
                        *map(report.seconds, (one.ours.wall, one.theirs.wall)),
                        *map(report.megabytes, (one.ours.bytes, one.theirs.bytes)),
                    ]
                    for one in slowest
                ],
            ),
        ]
    )


def _contest(lab, readers, stored, query, runs):
    """Return each reader's cost, and whether their answers agree. They take turns."""
    costs, answers = {reader: [] for reader in readers}, {}
    for _ in range(runs):
        for reader, process in readers.items():
            lab.make_cold(_LINK)
            job = process.submit(_measure, lab.cluster.directory, reader, stored, query)
            answers[reader], cost = job.result()
            costs[reader].append(cost)
    try:
        assert_same_answer(*answers.values())
    except AssertionError:
        return *map(median, costs.values()), False
    return *map(median, costs.values()), True


def _measure(cluster_directory, reader, stored, query):
    gc.collect()
    pa.default_memory_pool().release_unused()
    ctypes.CDLL(None).malloc_trim(0)
    work = reader(stored, query)
    forget_tables()
    return measure(Cluster(cluster_directory), work)


def _summary(by_suite):
    def beside(field, shown):
        def cell(results):
            ours, theirs = (
                sum(getattr(getattr(one, side), field) for one in results)
                for side in ("ours", "theirs")
            )
            return f"{shown(ours)} against {shown(theirs)} ({report.times(theirs / ours)})"

        return cell

    def peaks(results):
        ours, theirs = (max(one[side].peak_memory for one in results) for side in (2, 3))
        return f"{ours / 1e6:.0f} against {theirs / 1e6:.0f}"

    def queries_where(test):
        return lambda results: ", ".join(f"Q{one.number}" for one in results if test(one)) or "none"

    lines = {
        "Queries": len,
        "Speed, geometric mean": lambda rs: report.times(geometric_mean(r.speed for r in rs)),
        "Queries under 0.8x": lambda results: sum(one.speed < 0.8 for one in results),
        "Wall s": beside("wall", report.seconds),
        "Moved MB, both ways": beside("bytes", report.megabytes),
        "Client CPU s": beside("client_cpu", report.seconds),
        "Storage CPU s": beside("storage_cpu", report.seconds),
        "Highest peak MB": peaks,
        "Answers that differ from DuckDB's": queries_where(lambda one: not one.is_same),
    }
    return [[title, *map(cell, by_suite)] for title, cell in lines.items()]


def _publish(results):
    fields = ["wall_s", "received_mb", "sent_mb", "client_cpu_s", "storage_cpu_s", "peak_mb"]
    with PAGE.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(
            ["suite", "query", "same_answer", *fields, *(f"duckdb_{f}" for f in fields)]
        )
        for one in results:
            cells = (f"{value:.3f}" for cost in (one.ours, one.theirs) for value in _figures(cost))
            writer.writerow([SUITES[one.suite], one.number, str(one.is_same).lower(), *cells])


def _figures(cost):
    received, sent = (cost.bytes - cost.bytes_sent) / 1e6, cost.bytes_sent / 1e6
    return cost.wall, received, sent, cost.client_cpu, cost.storage_cpu, cost.peak_memory / 1e6
