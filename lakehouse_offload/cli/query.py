"""The arguments that `scan` and `explain` share, and the scan that they describe."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import click
from pyiceberg.table import Table

from lakehouse_offload.api.delta.table import DeltaTable
from lakehouse_offload.api.iceberg.table import settings_of
from lakehouse_offload.api.tables import source_of
from lakehouse_offload.cli.options import connection_options
from lakehouse_offload.cli.tables import open_table
from lakehouse_offload.errors import InvalidInputError
from lakehouse_offload.filters import sql
from lakehouse_offload.filters.split import FilteredScan, RowFilter
from lakehouse_offload.formats.iceberg import filters
from lakehouse_offload.formats.iceberg.read.source import IcebergSource
from lakehouse_offload.formats.iceberg.selection import select_columns
from lakehouse_offload.model.source import Source


def query_arguments(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command TABLE and the options of a query, and call it with the scan first."""

    @click.argument("table")
    @click.option(
        "-w", "--where", metavar="FILTER", help="Such as \"price > 5 and day = '2026-01-31'\"."
    )
    @click.option(
        "-s", "--select", "--columns", metavar="A,B", multiple=True, help="The columns to return."
    )
    @click.option("-n", "--limit", type=click.IntRange(min=0), help="The most rows to return.")
    @click.option(
        "--at",
        metavar="SNAPSHOT",
        help="An Iceberg snapshot id, branch or tag, or a Delta version.",
    )
    @connection_options
    @wraps(command)
    def with_scan(
        table: str,
        where: str | None,
        select: tuple[str, ...],
        limit: int | None,
        at: str | None,
        **others: Any,
    ) -> None:
        number = int(at) if at and at.strip().isdecimal() else None
        opened = open_table(table, version=number)
        source = source_of(opened) if at is None else _source_at(opened, at.strip(), number)
        names = [name.strip() for listed in select for name in listed.split(",") if name.strip()]
        whole = {column.name for column in source.columns}
        order = [name if name in whole else name.partition(".")[0] for name in names]
        output = sorted(
            select_columns(source, names or ["*"]),
            key=lambda column: order.index(column.name) if column.name in order else len(order),
        )
        command(FilteredScan(source, output, _row_filter(opened, source, where), limit), **others)

    return with_scan


def _source_at(table: Any, at: str, number: int | None) -> Source:
    if isinstance(table, Table):
        if snapshot := table.snapshot_by_name(at):  # A tag may be a number, such as 2026.
            number = snapshot.snapshot_id
        elif number is None:
            raise InvalidInputError(
                f"there is no branch or tag {at!r}; known: {', '.join(table.refs())}"
            )
        return IcebergSource(table, settings_of(table), number)
    if not isinstance(table, DeltaTable) or number is None:
        raise InvalidInputError(f"--at {at}: only Delta tables have versions, and they are numbers")
    return table.source()


def _row_filter(table: Any, source: Source, where: str | None) -> RowFilter:
    """Each format's filters mean what they mean in its own library."""
    if where is None or not where.strip():
        return RowFilter()
    if isinstance(table, Table):
        return RowFilter(filters.parse_filter(source, where))
    return sql.parse_filter(source, where)
