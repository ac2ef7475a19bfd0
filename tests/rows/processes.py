"""What the tests run in processes of their own."""

import multiprocessing
import os
import signal
from functools import reduce

import lakehouse_offload as lo
from lakehouse_offload.devcluster.cluster import Cluster
from lakehouse_offload.rowstore import flush, overruling
from tests.lakes import LAKES

# Forked from a server that has imported the package, and has started no library's threads.
context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["lakehouse_offload.rows.lifecycle", "pyiceberg.catalog.sql"])

# Where a flush may be killed, and whether it has committed by then.
KILLED_AFTER = [
    ("RowObjects.write", 1, False),
    ("RowObjects.write_all", 1, False),
    ("RowObjects.select", 1, False),
    ("TableWriter.write", 1, False),
    ("_in_key_order", 1, False),
    ("edit_positions", 1, False),
    ("Run.commit", 1, True),
    ("RowObjects.write", 4, True),
]


def start(work, lake, cluster, folder, *arguments):
    kind = next(name for name, kind in LAKES.items() if isinstance(lake, kind))
    where = (kind, folder, lake.location, cluster.conf.parent)
    process = context.Process(target=_with_rows, args=(work, where, arguments), daemon=True)
    process.start()
    return process


def _with_rows(work, where, arguments):
    kind, folder, location, cluster = where
    work(lo.open_rows(LAKES[kind](folder, location, Cluster(cluster)).offloaded()), *arguments)


def count_up(rows, column, ids, rounds):
    """Each writer has a column of its own in the same rows, so a lost update stays visible."""
    for number in range(1, rounds + 1):
        for key in ids:
            rows.update({"id": key}, {column: number})
            assert rows.get({"id": key})[column] == number


def keep_flushing(rows, stop):
    while not stop.wait(0.02):
        try:
            rows.flush()
        except lo.ConflictError:
            continue


def flush_until_killed(rows, target, calls, concurrent_ms=overruling.CONCURRENT_MS):
    """Die when `target`, a dotted path from the flush module, has returned so often."""
    overruling.CONCURRENT_MS = concurrent_ms
    *path, name = target.split(".")
    owner = reduce(getattr, path, flush)
    original, left = getattr(owner, name), iter(range(calls - 1, -1, -1))

    def deadly(*arguments, **options):
        result = original(*arguments, **options)
        if not next(left):
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    setattr(owner, name, deadly)
    rows.flush()
