"""What aggregates, top-N and join filters save, beside DuckDB on the same files."""

import gc
from functools import partial

import duckdb

import lakehouse_offload as lo
from lakehouse_offload.devcluster.cluster import Cluster
from lakehouse_offload.engines.duckdb.query import Query
from lakehouse_offload.engines.duckdb.tables import named_tables
from tests.benchmarks import report
from tests.benchmarks.contest import KEEP_MEMORY, new_process
from tests.benchmarks.lab import forget_tables
from tests.benchmarks.meter import measure, median
from tests.engines.sql.answers import OFFLINE, TPCH, assert_same_answer

REDUCTIONS = {
    "TPC-H Q1": TPCH[1],
    "TPC-H Q6": TPCH[6],
    "Top 10 rows by price": (
        "select * from lineitem order by l_extendedprice desc, l_orderkey, l_linenumber limit 10"
    ),
    "Revenue of one part by day": (
        "select l_shipdate, sum(l_extendedprice) from lineitem where l_partkey = 3175 "
        "group by l_shipdate"
    ),
}
JOINS = {"TPC-H Q17": TPCH[17], "TPC-H Q19": TPCH[19]}


def with_duckdb(stored, query):
    connection = duckdb.connect(config=OFFLINE)

    def work():
        for name, table in stored.items():
            if name in query:
                connection.read_parquet(table.files).create_view(name)
        return connection.sql(query).to_arrow_table()

    return work


def offloaded(stored, query):
    return partial(lo.sql, query, **_handles(stored))


def without_join_filters(stored, query):
    tables = named_tables(_handles(stored))
    return lambda: Query(query, tables).run().rows


def run(lab, runs):
    stored = {name: lab.tpch_table(name) for name in ("lineitem", "part")}
    size = stored["lineitem"].size_bytes
    reductions, joins = [], []
    with new_process(**KEEP_MEMORY) as ours, new_process(**KEEP_MEMORY) as theirs:

        def contest(query, *readers):
            """Return each reader's cost. They take turns, after a run that is not counted."""
            costs, answers = {reader: [] for reader in readers}, []
            for _ in range(1 + runs):
                answers.clear()
                for reader in readers:
                    lab.make_cold("unshaped")
                    process = theirs if reader is with_duckdb else ours
                    job = process.submit(_measure, lab.cluster.directory, reader, stored, query)
                    answer, cost = job.result()
                    answers.append(answer)
                    assert_same_answer(answer, answers[0])
                    costs[reader].append(cost)
            return [median(costs[reader][1:]) for reader in readers]

        for name, query in REDUCTIONS.items():
            peer, cost = contest(query, with_duckdb, offloaded)
            saving = [report.megabytes(cost.bytes), report.times(size / cost.bytes)]
            reductions.append([name, *saving, *_times(cost, peer)])
        for name, query in JOINS.items():
            peer, cost, plain = contest(query, with_duckdb, offloaded, without_join_filters)
            received = map(report.megabytes, (cost.bytes, plain.bytes))
            joins.append(
                [name, *received, report.times(plain.bytes / cost.bytes), *_times(cost, peer)]
            )
    return "\n".join(
        [
            f"`lineitem` at scale 1 holds {report.megabytes(size)} MB.\n",
            report.table(["Query", "Traffic MB", "Less than the table", *_TIMES], reductions),
            report.table(["Query", "Traffic MB", "Without join filters", "Less", *_TIMES], joins),
        ]
    )


_TIMES = ["Client CPU s", "DuckDB's", "Less", "Storage CPU s", "Wall s", "DuckDB's"]


def _times(cost, peer):
    return [
        *map(report.seconds, (cost.client_cpu, peer.client_cpu)),
        report.times(peer.client_cpu / cost.client_cpu),
        *map(report.seconds, (cost.storage_cpu, cost.wall, peer.wall)),
    ]


def _handles(stored):
    return {name: table.offloaded() for name, table in stored.items()}


def _measure(cluster_directory, reader, stored, query):
    work = reader(stored, query)
    forget_tables()
    gc.collect()
    return measure(Cluster(cluster_directory), work)
