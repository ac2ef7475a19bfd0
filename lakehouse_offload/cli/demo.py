"""`lakehouse-offload demo`: one query, read plainly and offloaded, side by side."""

import importlib.util
import itertools
import os
import signal
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import click
import psutil
import pyarrow as pa
import pyarrow.compute as pc
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.table import Table

from lakehouse_offload.api.iceberg.table import offload_table
from lakehouse_offload.ceph.class_install import class_files
from lakehouse_offload.cli.interrupts import always_finish_cleaning_up
from lakehouse_offload.cli.output import (
    counted,
    format_bytes,
    print_line,
    print_table,
    progress_bar,
)
from lakehouse_offload.devcluster.cluster import Cluster, missing_programs
from lakehouse_offload.devcluster.daemons import FUSE
from lakehouse_offload.errors import OffloadError
from lakehouse_offload.maintenance.restripe import restripe
from lakehouse_offload.scan.profiling import profile

_FILTER = "customer < 1000"
_CUSTOMERS = 100_000
_WORDS = ("gift", "fragile", "express", "call", "first", "leave", "at", "door", "desk", "weekday")


@dataclass(frozen=True)
class _Cost:
    seconds: float
    cpu_seconds: float
    size_bytes: int


@click.command()
@click.option(
    "--rows",
    type=click.IntRange(min=1000),
    default=3_000_000,
    show_default=True,
    help="The size of the table.",
)
@click.option("--s3", is_flag=True, help="Put the table behind the S3 gateway, not on CephFS.")
@click.option("--embedded", is_flag=True, help="Use no cluster, even where Ceph is installed.")
def demo(rows: int, s3: bool, embedded: bool) -> None:
    """Generate a table, restripe it, and run one query plainly and offloaded."""
    # The cluster is then stopped as it is after Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    with (
        tempfile.TemporaryDirectory(prefix="offload-demo-") as folder,
        _cluster(Path(folder), s3, embedded) as cluster,
    ):
        warehouse = (cluster.cephfs or "s3://lake") if cluster else folder
        properties = {"uri": f"sqlite:///{folder}/catalog.db", "warehouse": str(warehouse)}
        catalog = SqlCatalog("demo", **properties, **(cluster.properties if cluster else {}))
        catalog.create_namespace("demo")
        orders = _orders(rows)
        print_line(f"Writing {counted(rows, 'order')} with pyiceberg, then restriping them.")
        table = catalog.create_table("demo.orders", orders.schema)
        table.append(orders)
        del orders
        with progress_bar("Restriping") as show:
            restripe(table, progress=show)
        _compare(table, cluster)


@contextmanager
def _cluster(folder: Path, s3: bool, embedded: bool) -> Iterator[Cluster | None]:
    obstacle = "--embedded was given" if embedded else _why_no_cluster(s3)
    if obstacle:
        print_line(f"Running embedded, with the kernel in this process and no Ceph: {obstacle}.")
        yield None
        return
    always_finish_cleaning_up()
    print_line("Starting a throwaway real Ceph cluster with 3 OSDs.")
    with Cluster.start(folder / "cluster", s3=s3, cephfs=not s3) as cluster:
        print_line(f"The table goes {'on CephFS' if cluster.cephfs else 'behind its S3 gateway'}.")
        yield cluster


def _why_no_cluster(s3: bool) -> str | None:
    if missing := missing_programs(s3):
        return f"Ceph is not installed (no {', '.join(missing)})"
    if not importlib.util.find_spec("rados"):
        return "Ceph's `rados` module cannot be imported"
    try:
        class_files()
    except OffloadError as error:
        return str(error)
    return None


def _orders(rows: int) -> pa.Table:
    seeds = itertools.count(1)

    def below(limit: int) -> pa.Array:
        return pc.floor(pc.multiply(pc.random(rows, initializer=next(seeds)), limit)).cast(
            pa.int64()
        )

    def words() -> pa.Array:
        return pa.array(_WORDS).take(below(len(_WORDS)))

    return pa.table(
        {
            "id": pa.arange(0, rows),
            "customer": below(_CUSTOMERS),
            "product": below(5_000),
            "day": pc.add(below(2_000), 18_000).cast(pa.int32()).cast(pa.date32()),
            "quantity": below(50).cast(pa.int32()),
            "price": pc.divide(below(1_000_000), 100.0),
            "tracking": below(10**15).cast(pa.string()),
            "note": pc.binary_join_element_wise(words(), words(), words(), words(), " "),
        }
    )


def _compare(table: Table, cluster: Cluster | None) -> None:
    offloaded = offload_table(table)
    # Loads each reader's code and makes its connection, which is no part of a query.
    for handle in (table, offloaded):
        handle.scan(_FILTER, limit=1).to_arrow()
    plain_rows, plain = _measured(table.scan(_FILTER).to_arrow, cluster)
    with profile() as recorded:
        our_rows, ours = _measured(offloaded.scan(_FILTER).to_arrow, cluster)
    if not our_rows.equals(plain_rows):
        raise OffloadError("the offloaded scan and pyiceberg's gave different rows")
    print_line()
    print_line(f"table.scan(row_filter={_FILTER!r}).to_arrow()")
    print_line()
    figures = (
        ("Time", plain.seconds, ours.seconds, "{:.3f} s".format),
        ("Client CPU", plain.cpu_seconds, ours.cpu_seconds, "{:.3f} s".format),
        (
            "Bytes received" if cluster else "Bytes read",
            plain.size_bytes,
            ours.size_bytes,
            format_bytes,
        ),
    )
    print_table(
        ["", "pyiceberg", "offloaded" if cluster else "embedded", "Ratio"],
        (
            [name, shown(before), shown(after), f"{before / after:.1f}x"]
            for name, before, after, shown in figures
        ),
        right_aligned=(1, 2, 3),
    )
    print_line()
    print_line(f"The rows agree: {counted(len(our_rows), 'row')} from each.")
    print_line(
        f"Row groups: {recorded.row_groups_offloaded} offloaded, "
        f"{recorded.row_groups_local} read locally."
    )


def _measured(scan: Callable[[], pa.Table], cluster: Cluster | None) -> tuple[pa.Table, _Cost]:
    """Take the operating system's counters around a scan. ceph-fuse counts as the client."""
    mount = None
    if cluster and cluster.cephfs:
        cluster.remount()  # so that neither reader finds the file cached
        mount = cluster.processes()[FUSE]

    def counters() -> tuple[float, float, int]:
        cpu = time.process_time() + (sum(mount.cpu_times()[:2]) if mount else 0)
        if cluster:
            return time.perf_counter(), cpu, psutil.net_io_counters(pernic=True)["lo"].bytes_recv
        return time.perf_counter(), cpu, psutil.Process().io_counters().read_chars

    started, cpu, size = counters()
    rows = scan()
    ended, cpu_after, size_after = counters()
    return rows, _Cost(ended - started, cpu_after - cpu, size_after - size)
