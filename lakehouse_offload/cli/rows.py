"""`lakehouse-offload rows`: read and change single rows in place."""

from typing import Any

import click

from lakehouse_offload.cli.options import connection_options
from lakehouse_offload.cli.output import counted, print_line
from lakehouse_offload.cli.results import format_option, print_rows
from lakehouse_offload.cli.row_text import parse_assignments
from lakehouse_offload.cli.tables import open_table
from lakehouse_offload.errors import InvalidInputError
from lakehouse_offload.rows.lifecycle import DEFAULT_OBJECTS, disable_rows, enable_rows, open_rows
from lakehouse_offload.rows.table import MissingRowError, Rows
from lakehouse_offload.rowstore.flush import FlushReport

_table = click.argument("table")
_key = click.argument("key", metavar="COLUMN=VALUE...", nargs=-1, required=True)


@click.group()
@connection_options
def rows() -> None:
    """Read and change single rows in place, by key."""


@rows.command()
@_table
@click.option(
    "-k", "--key", metavar="COLUMNS", multiple=True, required=True, help="Such as id, or a,b."
)
@click.option(
    "--objects",
    default=DEFAULT_OBJECTS,
    show_default=True,
    help="How many row objects to spread keys over. Each holds 8 MiB.",
)
@connection_options
def enable(table: str, key: tuple[str, ...], objects: int) -> None:
    """Give a table row objects. Its keys must be unique and not null."""
    names = [name.strip() for listed in key for name in listed.split(",") if name.strip()]
    enabled = enable_rows(open_table(table), names, objects=objects)
    print_line(f"{table}: rows are enabled, keyed by {', '.join(enabled.key)}")


@rows.command()
@_table
@_key
@format_option
@connection_options
def get(table: str, key: tuple[str, ...], style: str | None) -> None:
    """Print the row with a key. The exit code is 1 if there is none."""
    opened = open_rows(open_table(table))
    if (row := opened.get_batch(parse_assignments(key, opened.columns))) is None:
        raise MissingRowError(f"{table} has no row with {' '.join(key)}")
    print_rows(row.schema, [row], style)


@rows.command("set")
@_table
@click.argument("assignments", metavar="COLUMN=VALUE...", nargs=-1, required=True)
@click.option("--null", "nulls", metavar="COLUMN", multiple=True, help="Set a column to null.")
@click.option("--insert", is_flag=True, help="If there is no such row, add it.")
@connection_options
def set_row(table: str, assignments: tuple[str, ...], nulls: tuple[str, ...], insert: bool) -> None:
    """Change a row. The key's columns choose it, and the others are its new values.

    Lists, structs and maps are JSON, binary values are hexadecimal, and times are ISO 8601.
    """
    opened = open_rows(open_table(table))
    values = parse_assignments(assignments, opened.columns)
    for name in map(str.strip, nulls):
        if values.setdefault(name) is not None:
            raise InvalidInputError(f"the column {name!r} is given twice")
    key, changes = _split(opened, values)
    try:
        if changes or not insert:
            opened.update(key, changes)
        elif opened.get_batch(key) is None:
            raise MissingRowError
    except MissingRowError as error:
        if not insert:
            raise MissingRowError(f"{error}; --insert adds it") from None
        opened.upsert([values])


@rows.command()
@_table
@_key
@connection_options
def delete(table: str, key: tuple[str, ...]) -> None:
    """Delete the row with a key, if there is one."""
    opened = open_rows(open_table(table))
    opened.delete(parse_assignments(key, opened.columns))


@rows.command()
@_table
@connection_options
def flush(table: str) -> None:
    """Commit the pending rows, so that every engine sees them."""
    print_line(f"{table}: {_flushed(open_rows(open_table(table)).flush())}")


@rows.command()
@_table
@click.option("--discard", is_flag=True, help="Lose the pending rows instead of flushing them.")
@connection_options
def disable(table: str, discard: bool) -> None:
    """Flush a table, and remove its row objects."""
    report = disable_rows(open_table(table), discard=discard)
    print_line(f"{table}: {'' if discard else _flushed(report) + '; '}rows are disabled")


def _split(opened: Rows, values: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    key = {name: values[name] for name in opened.key if name in values}
    return key, {name: value for name, value in values.items() if name not in key}


def _flushed(report: FlushReport) -> str:
    if report == FlushReport():
        return "nothing was pending"
    return (
        f"flushed {counted(report.rows_written, 'row')} and "
        f"{counted(report.rows_deleted, 'delete')}, rewriting "
        f"{counted(report.files_rewritten, 'file')}"
    )
