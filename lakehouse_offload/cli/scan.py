"""`lakehouse-offload scan`: print a table's rows."""

import click

from lakehouse_offload.cli.query import query_arguments
from lakehouse_offload.cli.results import format_option, print_rows
from lakehouse_offload.filters.split import FilteredScan


@click.command()
@format_option
@click.option("--count", is_flag=True, help="Print only the number of rows.")
@query_arguments
def scan(query: FilteredScan, style: str | None, count: bool) -> None:
    """Print the rows of TABLE that match a filter."""
    if count:
        click.echo(query.count())
    else:
        print_rows(query.schema, query.batches(), style)
