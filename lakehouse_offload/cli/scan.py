"""`lakehouse-offload scan`: print a table's rows."""

from pathlib import Path

import click

from lakehouse_offload.cli.exports import output_option, write_rows
from lakehouse_offload.cli.query import query_arguments
from lakehouse_offload.cli.results import format_option, print_rows
from lakehouse_offload.filters.split import FilteredScan


@click.command()
@format_option
@output_option
@click.option("--count", is_flag=True, help="Print only the number of rows.")
@query_arguments
def scan(query: FilteredScan, style: str | None, output: Path | None, count: bool) -> None:
    """Print the rows of TABLE that match a filter."""
    if output and (style or count):
        raise click.UsageError("--output goes with neither --format nor --count")
    if count:
        click.echo(query.count())
    elif output:
        write_rows(query.schema, query.batches(), output)
    else:
        print_rows(query.schema, query.batches(), style)
