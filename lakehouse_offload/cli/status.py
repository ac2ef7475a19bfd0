"""`lakehouse-offload status`: how much of each table is offloadable, and what would help."""

import dataclasses
import json
import math
from datetime import timedelta
from typing import Any

import click

from lakehouse_offload.cli.each_table import for_each_table
from lakehouse_offload.cli.options import connection_options
from lakehouse_offload.cli.output import counted, format_bytes, print_line, print_table
from lakehouse_offload.maintenance.status import TableStatus
from lakehouse_offload.maintenance.status import status as status_of
from lakehouse_offload.rows.status import RowsStatus


@click.command()
@click.argument("name", metavar="TABLE|NAMESPACE")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list, with an object a table.")
@connection_options
@click.pass_context
def status(context: click.Context, name: str, as_json: bool) -> None:
    """Show how much of a table servers and OSDs can scan, why not the rest, and what to run."""
    found: list[TableStatus] = []

    def examine(table: Any) -> None:
        found.append(status_of(table))
        if not as_json:
            _print(found[-1], is_first=len(found) == 1)

    exit_code = for_each_table(name, examine)
    if as_json:
        click.echo(json.dumps([dataclasses.asdict(table) for table in found], indent=2))
    context.exit(exit_code)


def _pending(rows: RowsStatus) -> str:
    objects = f"{counted(rows.objects, 'row object')} keyed by {', '.join(rows.key)}"
    if rows.problem:
        return f"Pending rows in {objects} are unknown: {rows.problem}"
    age = rows.oldest_pending_seconds
    oldest = "" if age is None else f"; the oldest is {timedelta(seconds=round(age))} old"
    return (
        f"{counted(rows.pending_rows, 'pending row')} in {objects} "
        f"({format_bytes(rows.size_bytes)}; the fullest is at {rows.fullest_share:.0%}){oldest}"
    )


def _print(table: TableStatus, is_first: bool) -> None:
    if not is_first:
        print_line()
    print_line(f"{table.table}: {counted(table.files, 'file')}, {format_bytes(table.size_bytes)}")
    if table.rows:
        print_line(_pending(table.rows))
    for aside in table.set_aside:
        count = "Rows" if aside.rows is None else counted(aside.rows, "row")
        print_line(
            f"{count} set aside as {aside.id}: {aside.reason}; see `rows export` and `rows discard`"
        )
    if not table.files:
        return
    # Rounded down, so that 100% means all of it.
    share = math.floor(table.offloadable_share * 1000) / 10
    groups = f"{table.offloadable_row_groups:,} of {counted(table.row_groups, 'row group')}"
    padding = table.padding_bytes / max(1, table.size_bytes)
    rows = [
        ("Offloadable", f"{share:g}% ({groups}, {format_bytes(table.offloadable_bytes)})"),
        *([("By a server", counted(table.served_files, "file"))] if table.served_files else []),
        *(
            (
                "Not offloadable",
                f"{counted(obstacle.files, 'file')} ({format_bytes(obstacle.data_bytes)}): "
                + "; ".join(filter(None, [obstacle.reason, obstacle.remedy])),
            )
            for obstacle in table.obstacles
        ),
        ("Padding", f"{padding:.1%} ({format_bytes(table.padding_bytes)})"),
        ("Small files", f"{table.small_files:,}"),
        ("Files with deletes", f"{table.files_with_deletes:,}"),
        ("Copies", f"{counted(table.copied_files, 'file')} ({format_bytes(table.copied_bytes)})"),
        *([("To improve it", table.advice)] if table.advice else []),
    ]
    print_table(["", ""], rows)
