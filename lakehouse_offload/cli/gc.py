"""`lakehouse-offload gc`: list or remove our own leftovers."""

import time
from datetime import timedelta
from functools import partial

import click
from pyiceberg.io.pyarrow import PyArrowFileIO

from lakehouse_offload.cli.each_table import for_each_table
from lakehouse_offload.cli.options import connection_options, duration_option, json_option
from lakehouse_offload.cli.output import (
    counted,
    format_bytes,
    print_json,
    print_line,
    print_table,
)
from lakehouse_offload.cli.tables import caller_properties, catalog_for, table_exists
from lakehouse_offload.formats.delta.store import TableStore
from lakehouse_offload.formats.iceberg.read.files import open_location
from lakehouse_offload.formats.tables import find_catalog
from lakehouse_offload.maintenance.gc import (
    DEFAULT_GRACE,
    GcReport,
    Leftover,
    Opener,
    kept_rows,
    stale_copies,
)
from lakehouse_offload.maintenance.gc import gc as collect
from lakehouse_offload.rows.set_aside import unclaimed_in
from lakehouse_offload.settings import Settings
from lakehouse_offload.storage.s3_access import delta_options


@click.command()
@click.argument("name", metavar="TABLE|NAMESPACE")
@click.option("--delete", is_flag=True, help="Remove the leftovers. Without it they are listed.")
@duration_option("--grace", "Spare whatever is younger than this.", f"{DEFAULT_GRACE.days}d")
@json_option
@connection_options
@click.pass_context
def gc(context: click.Context, name: str, delete: bool, grace: timedelta, as_json: bool) -> None:
    """List files that restripes never committed, copies that no snapshot needs, and row
    objects that no table has. Those hold unflushed rows, so only `rows discard` removes them.

    Data files that a restripe replaced are not leftovers: `expire` deletes those.
    """

    shown: set[Leftover] = set()

    def show(report: GcReport) -> None:
        # Every table of a catalog finds the same row objects.
        found = [leftover for leftover in report.leftovers if leftover not in shown]
        shown.update(found)
        if found:
            rows = [(item.kind, format_bytes(item.size_bytes), item.location) for item in found]
            print_table(["Kind", "Size", "Location"], rows, right_aligned=[1])
        outcomes = []
        if removable := [leftover for leftover in found if not leftover.is_kept]:
            outcome = _summary(removable)
            outcomes.append(f"removed {outcome}" if delete else f"{outcome}; --delete removes them")
        if kept := [leftover for leftover in found if leftover.is_kept]:
            outcomes.append(
                f"kept {_summary(kept)} of unflushed rows; `rows export TABLE` shows them, and "
                "`rows discard TABLE` removes them"
            )
        outcomes = outcomes or ["no leftovers"]
        if report.runs_spared:
            outcomes.append(f"spared {counted(report.runs_spared, 'running or recent restripe')}")
        print_line(f"{report.table}: {'; '.join(outcomes)}")

    name, reports = name.strip(), []
    if Settings().updated(caller_properties()).pool and not table_exists(name):
        catalog, cutoff = catalog_for(name), time.time() - grace.total_seconds()
        own_name, listing, settings = find_catalog(name, catalog, caller_properties())
        named = (
            rows
            for rows in unclaimed_in(listing, settings)
            if rows.table_name == own_name or (catalog and rows.table_name.startswith(f"{name}."))
        )
        leftovers = kept_rows(named, cutoff)
        leftovers += _dropped_copies(name, own_name, settings, cutoff, delete)
        if leftovers:
            reports.append(GcReport(own_name, delete, leftovers))
            if not as_json:
                show(reports[0])
            if not (catalog and catalog.namespace_exists(name)):
                if as_json:
                    print_json(reports)
                return
    job = partial(collect, delete=delete, grace=grace)
    context.exit(for_each_table(name, job, show, as_json, reports))


def _summary(leftovers: list[Leftover]) -> str:
    size = format_bytes(sum(leftover.size_bytes for leftover in leftovers))
    return f"{counted(len(leftovers), 'leftover')} ({size})"


def _dropped_copies(
    name: str, root: str, settings: Settings, cutoff: float, delete: bool
) -> list[Leftover]:
    """Copies are filed under a table's location, which outlasts the table and its files."""
    open_file: Opener
    if root.startswith("s3://"):
        open_file = TableStore(root, delta_options(caller_properties())).open
    elif root.startswith("/"):
        open_file = partial(open_location, PyArrowFileIO())
    else:
        return []
    # Delta resolves a location; Iceberg keeps it as it was spelt.
    return [
        leftover
        for spelling in dict.fromkeys([root, name.rstrip("/")])
        for leftover in stale_copies(spelling, open_file, settings, cutoff, delete)
    ]
