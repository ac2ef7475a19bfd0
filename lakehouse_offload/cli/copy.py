"""`lakehouse-offload copy`: copy row groups into a pool, for tables that cannot be restriped."""

import click

from lakehouse_offload.cli.options import connection_options, given_connection
from lakehouse_offload.cli.output import counted, format_bytes, print_line, progress_bar
from lakehouse_offload.cli.tables import open_tables
from lakehouse_offload.maintenance.copy import copy_to_pool


@click.command()
@click.argument("name", metavar="TABLE|NAMESPACE")
@click.option("--pool", help="Short for -P offload.pool=...")
@connection_options
def copy(name: str, pool: str | None) -> None:
    """Put a copy of each row group in offload.pool, and leave the table as it is."""
    if pool:
        given_connection().typed["offload.pool"] = pool
    for table in open_tables(name):
        with progress_bar("Copying") as show:
            report = copy_to_pool(table, on_file=show)
        print_line(
            f"{report.table}: copied {counted(report.files_copied, 'file')} ({format_bytes(report.bytes_copied)}); "
            f"{report.files_already_copied:,} already copied, {report.files_in_place:,} offloadable in place"
        )
