"""Runs one query with several readers, each in a process of its own, taking turns."""

import gc
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from unittest.mock import patch

import pyarrow as pa
import pyarrow.compute as pc

from lakehouse_offload.devcluster.cluster import Cluster
from tests.benchmarks.lab import forget_tables
from tests.benchmarks.meter import measure
from tests.benchmarks.queries import stored_table
from tests.benchmarks.readers import PEERS, READERS

# A virtual machine hands freed memory back to its host, and touching it again can cost more than a
# whole scan. So mimalloc, jemalloc and glibc are told to keep what they have.
KEEP_MEMORY = {
    "MIMALLOC_PURGE_DELAY": "-1",
    **dict.fromkeys(
        ("_RJEM_MALLOC_CONF", "JE_ARROW_MALLOC_CONF", "DUCKDB_JE_MALLOC_CONF"),
        "dirty_decay_ms:-1,muzzy_decay_ms:-1",
    ),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 32),
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
}


def new_process(**variables):
    process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with patch.dict(os.environ, variables):
        process.submit(os.getpid)  # starts it
    return process


def contest(lab, query, readers, links, runs, store="cephfs", either_layout=False):
    """Return the measurements of each (link, reader).

    With `either_layout`, a peer also tries the table as it was before restriping, and keeps the
    layout on which it was faster.
    """
    aligned = stored_table(lab, query.table, True, store)
    unaligned = stored_table(lab, query.table, False, store) if either_layout else None
    answers, found = {}, {}
    with ExitStack() as stack:
        processes = {name: stack.enter_context(new_process(**KEEP_MEMORY)) for name in readers}
        lab.network.shape("unshaped")
        # Loads each reader's code, makes its connections and grows its heap.
        for started in [
            process.submit(_run, lab.cluster.directory, name, aligned, query)
            for name, process in processes.items()
        ]:
            started.result()

        def run(name, stored, link):
            lab.make_cold(link)
            answers[name], cost = (
                processes[name].submit(_run, lab.cluster.directory, name, stored, query).result()
            )
            assert len(set(answers.values())) == 1, f"readers disagree on {query.name}: {answers}"
            return cost, stored

        for link in links:
            layouts = {}
            for name in readers:
                candidates = [aligned, unaligned] if unaligned and name in PEERS else [aligned]
                cost, layouts[name] = min(
                    (run(name, one, link) for one in candidates), key=lambda tried: tried[0].wall
                )
                found[link, name] = [cost]
            for _ in range(runs - 1):
                for name in readers:
                    found[link, name].append(run(name, layouts[name], link)[0])
    return found


def _run(cluster_directory, name, stored, query):
    read = READERS[name](stored, query)
    forget_tables()
    gc.collect()
    rows, cost = measure(Cluster(cluster_directory), read)
    return fingerprint(rows), cost


def fingerprint(rows):
    """The shape of a result and the sum of its first number, on which all readers must agree."""
    numbers = (
        column
        for column in rows.columns
        if pa.types.is_integer(column.type) or pa.types.is_decimal(column.type)
    )
    return rows.shape, float(pc.sum(next(numbers)).as_py() or 0)
