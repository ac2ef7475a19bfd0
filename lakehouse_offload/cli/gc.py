"""`lakehouse-offload gc`: list or remove our own leftovers."""

import re
from datetime import timedelta
from typing import Any

import click

from lakehouse_offload.cli.each_table import for_each_table
from lakehouse_offload.cli.options import connection_options
from lakehouse_offload.cli.output import (
    counted,
    format_bytes,
    print_line,
    print_table,
)
from lakehouse_offload.maintenance.gc import DEFAULT_GRACE
from lakehouse_offload.maintenance.gc import gc as collect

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
    """List files that restripes never committed, and copies that no snapshot needs.

    Data files that a restripe replaced are not leftovers: expire snapshots, or vacuum, for those.
    """

    def collect_one(table: Any) -> None:
        report = collect(table, delete=delete, grace=grace)
        found = report.leftovers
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

    context.exit(for_each_table(name, collect_one))
