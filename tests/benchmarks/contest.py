"""Runs one query with several readers, each in a process of its own, taking turns."""

import gc
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

import pyarrow as pa
import pyarrow.compute as pc

from lakehouse_offload.ceph.cluster import Cluster
from tests.benchmarks.lab import forget_tables
from tests.benchmarks.meter import measure
from tests.benchmarks.queries import ALL_ROWS, NEEDLE, ONE_PERCENT, stored_table
from tests.benchmarks.readers import PEERS, READERS


def new_process(**options):
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), **options)


def contest(lab, query, readers, links, runs, store="cephfs", either_layout=False):
    """Return the measurements of each (link, reader).

    With `either_layout`, a peer also tries the table as it was before restriping, and keeps the
    layout on which it was faster.
    """
    aligned = stored_table(lab, query.table, True, store)
    unaligned = stored_table(lab, query.table, False, store) if either_layout else None
    small = stored_table(lab, "warm_up", True, store)
    answers, found = {}, {}
    with ExitStack() as stack:
        processes = {name: stack.enter_context(new_process()) for name in readers}
        for started in [
            process.submit(_warm_up, name, small, query) for name, process in processes.items()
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


def _warm_up(name, small, query):
    """Load a reader's code and make its connections, on another table."""
    alike = query if query.aggregate else ONE_PERCENT
    for warm_up in (alike, NEEDLE, ALL_ROWS):
        READERS[name](small, warm_up)()


def _run(cluster_directory, name, stored, query):
    read = READERS[name](stored, query)
    forget_tables()
    gc.collect()
    pa.default_memory_pool().release_unused()
    rows, cost = measure(Cluster(cluster_directory), read)
    return _fingerprint(rows), cost


def _fingerprint(rows):
    """The shape of a result and the sum of its first number, on which all readers must agree."""
    numbers = (
        column
        for column in rows.columns
        if pa.types.is_integer(column.type) or pa.types.is_decimal(column.type)
    )
    return rows.shape, float(pc.sum(next(numbers)).as_py() or 0)
