"""`lakehouse-offload copy`: copy row groups into a pool, for tables that cannot be restriped."""

from typing import Any

import click

from lakehouse_offload.cli.each_table import for_each_table
from lakehouse_offload.cli.options import connection_options, given_connection, json_option
from lakehouse_offload.cli.output import counted, format_bytes, print_line, progress_bar
from lakehouse_offload.maintenance.copy import CopyReport, copy_to_pool


@click.command()
@click.argument("name", metavar="TABLE|NAMESPACE")
@click.option("--pool", help="Short for -P offload.pool=...")
@json_option
@connection_options
def copy(name: str, pool: str | None, as_json: bool) -> None:
    """Put a copy of each row group in offload.pool, and leave the table as it is."""
    if pool:
        given_connection().typed["offload.pool"] = pool
    click.get_current_context().exit(for_each_table(name, _copy, _print, as_json))


def _copy(table: Any) -> CopyReport:
    with progress_bar("Copying") as show:
        return copy_to_pool(table, on_file=show)


def _print(report: CopyReport) -> None:
    copied = f"{counted(report.files_copied, 'file')} ({format_bytes(report.bytes_copied)})"
    print_line(
        f"{report.table}: copied {copied}; {report.files_already_copied:,} already copied, "
        f"{report.files_in_place:,} offloadable in place"
    )
