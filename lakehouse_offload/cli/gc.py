"""`lakehouse-offload gc`: list or remove our own leftovers."""

import re
import time
from datetime import timedelta
from functools import partial

import click
from pyiceberg.io.pyarrow import PyArrowFileIO

from lakehouse_offload.cli.dropped import MissingTable, missing_table
from lakehouse_offload.cli.each_table import for_each_table
from lakehouse_offload.cli.options import connection_options
from lakehouse_offload.cli.output import (
    counted,
    format_bytes,
    print_line,
    print_table,
)
from lakehouse_offload.cli.tables import caller_properties
from lakehouse_offload.formats.delta.store import TableStore
from lakehouse_offload.formats.iceberg.read.files import open_location
from lakehouse_offload.maintenance.gc import (
    DEFAULT_GRACE,
    GcReport,
    Leftover,
    Opener,
    dropped_rows,
    stale_copies,
)
from lakehouse_offload.maintenance.gc import gc as collect
from lakehouse_offload.rows.upkeep import orphans_in
from lakehouse_offload.storage.s3_access import delta_options

_UNITS = ("seconds", "minutes", "hours", "days", "weeks")
_ABBREVIATIONS = {"secs": "seconds", "mins": "minutes", "hr": "hours", "hrs": "hours"}


def _duration(_: click.Context, __: click.Parameter, text: str) -> timedelta:
    match = re.fullmatch(r"(\d{1,6}(?:\.\d+)?)\s*([a-z]*)", text.strip().lower())
    if match and (match[2] or not float(match[1])):  # Only zero means the same in every unit.
        for unit in _UNITS:
            if unit.startswith(_ABBREVIATIONS.get(match[2], match[2])):
                return timedelta(**{unit: float(match[1])})
    raise click.BadParameter("write a number and a unit, such as 90m, 12h or 3d")


@click.command()
@click.argument("name", metavar="TABLE|NAMESPACE")
@click.option("--delete", is_flag=True, help="Remove the leftovers. Without it they are listed.")
@click.option(
    "--grace",
    metavar="DURATION",
    default=f"{DEFAULT_GRACE.days}d",
    show_default=True,
    callback=_duration,
    help="Spare whatever is younger than this.",
)
@connection_options
@click.pass_context
def gc(context: click.Context, name: str, delete: bool, grace: timedelta) -> None:
    """List files that restripes never committed, copies that no snapshot needs, and the row
    objects of dropped tables.

    Data files that a restripe replaced are not leftovers: expire snapshots, or vacuum, for those.
    """

    shown: set[Leftover] = set()

    def show(report: GcReport) -> None:
        # Every table of a catalog finds the same dropped ones.
        found = [leftover for leftover in report.leftovers if leftover not in shown]
        shown.update(found)
        size = format_bytes(sum(leftover.size_bytes for leftover in found))
        outcome = f"{counted(len(found), 'leftover')} ({size})"
        if not found:
            outcome = "no leftovers"
        else:
            rows = [(item.kind, format_bytes(item.size_bytes), item.location) for item in found]
            print_table(["Kind", "Size", "Location"], rows, right_aligned=[1])
            outcome = f"removed {outcome}" if delete else f"{outcome}; --delete removes them"
        if report.runs_spared:
            outcome += f"; spared {counted(report.runs_spared, 'running or recent restripe')}"
        print_line(f"{report.table}: {outcome}")

    name = name.strip()
    if missing := missing_table(TableStore(name, {}).root if name.startswith("file:/") else name):
        cutoff = time.time() - grace.total_seconds()
        orphans = orphans_in(missing.catalog, missing.settings, cutoff)
        named = (o for o in orphans if missing.covers(o.table_name))
        leftovers = dropped_rows(named, delete) + _dropped_copies(name, missing, cutoff, delete)
        if leftovers:
            show(GcReport(missing.name, delete, leftovers))
            if not missing.is_namespace:
                return
    context.exit(for_each_table(name, lambda t: show(collect(t, delete=delete, grace=grace))))


def _dropped_copies(
    name: str, missing: MissingTable, cutoff: float, delete: bool
) -> list[Leftover]:
    """Copies are filed under a table's location, which outlasts the table and its files."""
    open_file: Opener
    if missing.name.startswith("s3://"):
        open_file = TableStore(missing.name, delta_options(caller_properties())).open
    elif missing.name.startswith("/") and (name.startswith("file:") or "://" not in name):
        open_file = partial(open_location, PyArrowFileIO())
    else:
        return []
    # Delta resolves a location; Iceberg keeps it as it was spelt.
    roots = dict.fromkeys([missing.name, name.rstrip("/")])
    return [
        leftover
        for root in roots
        for leftover in stale_copies(root, open_file, missing.settings, cutoff, delete)
    ]
