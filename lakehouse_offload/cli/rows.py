"""`lakehouse-offload rows`: read and change single rows in place."""

import os
from dataclasses import asdict
from typing import Any

import click
import pyarrow.parquet as pq

from lakehouse_offload.cli.options import connection_options, json_option
from lakehouse_offload.cli.output import counted, print_report
from lakehouse_offload.cli.results import format_option, print_rows
from lakehouse_offload.cli.row_feeds import apply, flush, flush_summary
from lakehouse_offload.cli.row_text import parse_assignments
from lakehouse_offload.cli.tables import caller_properties, catalog_for, open_table, table_exists
from lakehouse_offload.errors import InvalidInputError
from lakehouse_offload.rows.lifecycle import (
    DEFAULT_OBJECTS,
    disable_rows,
    enable_rows,
    open_rows,
    resolve_rows,
)
from lakehouse_offload.rows.set_aside import discard_rows, export_rows
from lakehouse_offload.rows.table import MissingRowError, Rows

_table = click.argument("table")
_key = click.argument("key", metavar="COLUMN=VALUE...", nargs=-1, required=True)
_id = click.option("--id", help="Which rows, if `status` or `gc` lists several sets.")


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
    "--sequence", metavar="COLUMN", help="Among the writes to a key, its highest value wins."
)
@click.option(
    "--objects",
    default=DEFAULT_OBJECTS,
    show_default=True,
    help="How many row objects to spread keys over. Each holds 8 MiB.",
)
@json_option
@connection_options
def enable(
    table: str, key: tuple[str, ...], sequence: str | None, objects: int, as_json: bool
) -> None:
    """Give a table row objects. Its keys must be unique and not null."""
    names = [name.strip() for listed in key for name in listed.split(",") if name.strip()]
    enabled = enable_rows(
        open_table(table), names, sequence=sequence and sequence.strip(), objects=objects
    )
    text = f"{table}: rows are enabled, keyed by {', '.join(enabled.key)}"
    print_report(as_json, text, table=table, key=list(enabled.key))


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


rows.add_command(apply)
rows.add_command(flush)


@rows.command()
@_table
@click.option("--discard", is_flag=True, help="Lose the pending rows instead of flushing them.")
@json_option
@connection_options
def disable(table: str, discard: bool, as_json: bool) -> None:
    """Flush a table, and remove its row objects."""
    report = disable_rows(open_table(table), discard=discard)
    text = f"{table}: {'' if discard else flush_summary(report) + '; '}rows are disabled"
    print_report(as_json, text, table=table, **asdict(report))


@rows.command()
@_table
@_id
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    type=click.Path(dir_okay=False),
    help="Write a new Parquet file instead of printing.",
)
@format_option
@connection_options
def export(table: str, id: str | None, output: str | None, style: str | None) -> None:
    """Print the rows that were set aside when a table was replaced, restored or dropped.

    The last column, _deleted, is true for a delete.
    """
    found = export_rows(id=id, **_named(table))
    if output is None:
        print_rows(found.schema, found.to_batches(), style)
        return
    try:
        with open(os.path.expanduser(output), "xb") as file:
            pq.write_table(found, file)
    except OSError as error:
        raise InvalidInputError(f"cannot write {output}: {error.strerror or error}") from error
    text = f"{table}: wrote {counted(found.num_rows, 'row')} to {output}"
    print_report(style == "json", text, table=table, rows=found.num_rows, output=output)


@rows.command()
@_table
@_id
@json_option
@connection_options
def discard(table: str, id: str | None, as_json: bool) -> None:
    """Remove for good the rows that `rows export` prints."""
    count = discard_rows(id=id, **_named(table)).rows
    text = f"{table}: discarded {'its rows' if count is None else counted(count, 'row')}"
    print_report(as_json, text, table=table, rows=count)


@rows.command()
@_table
@click.option("--keep/--set-aside", default=None, help="What to do with the pending rows.")
@json_option
@connection_options
def resolve(table: str, keep: bool | None, as_json: bool) -> None:
    """Say whether pending rows belong to a table that was moved, or has lost its history."""
    if keep is None:
        raise click.UsageError("give --keep or --set-aside")
    resolve_rows(open_table(table), keep=keep)
    text = f"{table}: the pending rows were {'kept' if keep else 'set aside'}"
    print_report(as_json, text, table=table, kept=keep)


def _named(name: str) -> dict[str, Any]:
    """Return the arguments that name a table, which may be gone."""
    if table_exists(name):
        return {"table": open_table(name)}
    return {"table": name, "catalog": catalog_for(name), "properties": caller_properties()}


def _split(opened: Rows, values: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    key = {name: values[name] for name in opened.key if name in values}
    return key, {name: value for name, value in values.items() if name not in key}
