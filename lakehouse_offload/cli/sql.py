"""`lakehouse-offload sql`: run a query, or show what it pushes to storage."""

import sys
from contextlib import nullcontext, suppress
from pathlib import Path, PurePosixPath
from typing import Any

import click
from pyiceberg.catalog import Catalog

from lakehouse_offload.cli.exports import output_option, write_rows
from lakehouse_offload.cli.options import connection_options
from lakehouse_offload.cli.output import print_line
from lakehouse_offload.cli.results import format_option, print_rows
from lakehouse_offload.cli.tables import is_location, open_catalog, open_table
from lakehouse_offload.engines.duckdb import entry
from lakehouse_offload.errors import InvalidInputError

_LEFT_TO_DUCKDB = {".csv", ".tsv", ".json", ".jsonl", ".ndjson"}
_DUCKDB_SCHEMAS = {"information_schema", "pg_catalog", "main", "memory", "system", "temp"}


@click.command()
@click.argument("query", required=False)
@click.option(
    "--file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Read the query from a file.",
)
@click.option(
    "-t",
    "--table",
    "aliases",
    metavar="NAME=TABLE",
    multiple=True,
    help="Give a table a name to use in the query. Repeat it for more.",
)
@click.option("--explain", is_flag=True, help="Show what is pushed to storage, and read no rows.")
@click.option("--analyze", is_flag=True, help="Run the query, and show what really happened.")
@format_option
@output_option
@connection_options
def sql(
    query: str | None,
    file: Path | None,
    aliases: tuple[str, ...],
    explain: bool,
    analyze: bool,
    style: str | None,
    output: Path | None,
) -> None:
    """Run QUERY, in DuckDB's dialect; `-` reads it from standard input.

    Name a table as namespace.table, or by its path or URI in single quotes.
    """
    if (query is None) == (file is None):
        raise click.UsageError("give either a QUERY or --file")
    if file or query == "-":
        query = _decoded(file.read_bytes() if file else sys.stdin.buffer.read())
    asked, text = entry.split_explain(query or "")
    asked = "analyze" if analyze else asked or ("plan" if explain else None)
    if output and (style or asked):
        raise click.UsageError("--output goes with neither --format nor an explanation")
    tables, catalog = _open_tables(text, aliases)
    if not asked:
        with entry.run(text, tables, catalog=catalog, streams=True, exports=True) as reader:
            if output:
                write_rows(reader.schema, reader, output)
            else:
                print_rows(reader.schema, reader, style)
        return
    rows = entry.run(text, tables, catalog=catalog, explain=asked)
    if style == "json":
        print_rows(rows.schema, rows.to_batches(), style)
        return
    for title, lines in zip(*rows.to_pydict().values(), strict=True):
        print_line(title)
        for line in lines.strip("\n").split("\n"):
            print_line(f"  {line}")


def _decoded(data: bytes) -> str:
    """Take UTF-8, or UTF-16 with its mark, as editors and shells on Windows write it."""
    try:
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidInputError(f"the query is not UTF-8 ({error}); save it as UTF-8") from error


def _open_tables(query: str, aliases: tuple[str, ...]) -> tuple[dict[str, Any], Catalog | None]:
    """Return the table for each name that stands for a TABLE, and a catalog for the others."""
    from lakehouse_offload.engines.duckdb.names import is_listing, table_names
    from lakehouse_offload.engines.duckdb.statements import split

    tables = {}
    for alias in aliases:
        name, separator, table = (part.strip() for part in alias.partition("="))
        if not (name and separator and table):
            raise click.BadParameter("write it as NAME=TABLE", param_hint="--table")
        tables[name] = open_table(table)
    certain, possible = table_names(query)
    for name in dict.fromkeys(certain + possible):
        if name.lower() not in map(str.lower, tables) and _is_ours(name):
            with nullcontext() if name in certain else suppress(InvalidInputError):
                tables[name] = open_table(name)
    given = {name.lower() for name in tables}
    is_bare = any(name.isidentifier() and name.lower() not in given for name in certain)
    if is_bare or is_listing(query) or any(one.words[0] == "use" for one in split(query)[:1]):
        with suppress(InvalidInputError):  # None is configured.
            return tables, open_catalog()
    return tables, None


def _is_ours(name: str) -> bool:
    if name.endswith(".metadata.json"):
        return True
    if "*" in name or _LEFT_TO_DUCKDB & {suffix.lower() for suffix in PurePosixPath(name).suffixes}:
        return False
    return is_location(name) or ("." in name and name.split(".")[0].lower() not in _DUCKDB_SCHEMAS)
