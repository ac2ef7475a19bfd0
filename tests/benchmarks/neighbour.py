"""What scans that saturate the cluster do to another client's small reads."""

import os
import random
import statistics
import time

from lakehouse_offload.ceph.connection import connect
from lakehouse_offload.placement.locator import placement_of
from lakehouse_offload.settings import Settings
from lakehouse_offload.storage.files import LocalFile
from tests.benchmarks import report
from tests.benchmarks.contest import new_process
from tests.benchmarks.queries import ONE_PERCENT
from tests.benchmarks.readers import READERS

_SECONDS = 8
_OBJECTS = 256


def run(lab, runs):
    stored = lab.tpch_table()
    lab.make_cold("unshaped")
    settings = Settings().updated(lab.cluster.properties)
    # In the table's own pool, so that the reads share placement groups with the scans.
    pool = placement_of(LocalFile(stored.files[0], stored.files[0]), settings).pool
    with connect(settings).ioctx(pool, "neighbour") as objects, new_process() as scanner:
        for number in range(_OBJECTS):
            objects.write_full(str(number), os.urandom(4096))
        scanner.submit(_scan, stored, 0).result()
        rows = [_latencies("nothing", objects, 2)]
        scanning = scanner.submit(_scan, stored, _SECONDS + 1)
        rows.append(_latencies("offloaded scans", objects, _SECONDS))
        scanning.result()
    return report.table(["4 KiB reads during", "Median ms", "99th percentile ms"], rows)


def _scan(stored, seconds):
    read = READERS["auto"](stored, ONE_PERCENT)
    until = time.monotonic() + seconds
    read()
    while time.monotonic() < until:
        read()


def _latencies(label, objects, seconds):
    found = []
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        started = time.perf_counter()
        objects.read(str(random.randrange(_OBJECTS)), 4096)
        found.append(1000 * (time.perf_counter() - started))
        time.sleep(0.002)
    percentiles = statistics.quantiles(found, n=100)
    return [label, f"{percentiles[49]:.1f}", f"{percentiles[98]:.1f}"]
