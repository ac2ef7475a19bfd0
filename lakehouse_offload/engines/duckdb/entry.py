"""`lo.sql`. Importing this module does not need DuckDB; calling the function does."""

import re
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from lakehouse_offload.engines.duckdb.tables import named_tables
from lakehouse_offload.errors import InvalidInputError
from lakehouse_offload.extras import require
from lakehouse_offload.scan.profiling import profile

# A parenthesis after EXPLAIN may open DuckDB's own options, which are left to it.
_GAP = r"(?:\s|--[^\n]*\n|/\*(?:[^*]|\*(?!/))*\*/)*"
_EXPLAIN = re.compile(
    rf"{_GAP}explain\b(?!{_GAP}\({_GAP}(?:analy[sz]e|format)\b)(?:{_GAP}(analy[sz]e)\b)?",
    re.IGNORECASE,
)


def sql(query: str, **tables: Any) -> pa.Table:
    """Run a query in DuckDB's dialect, in which each keyword names a table.

    A table is an Iceberg table, a Delta table, the result of `open_parquet`, or Arrow data.
    Filters, projections, partial aggregates, top-N and join keys go to storage where the answer
    stays the same. Put EXPLAIN or EXPLAIN ANALYZE before a query to see which did.
    """
    return run(query, tables)


def run(query: str, tables: Mapping[str, Any]) -> pa.Table:
    require("duckdb", "duckdb")
    from lakehouse_offload.engines.duckdb.database import is_several_statements
    from lakehouse_offload.engines.duckdb.explaining import explanation
    from lakehouse_offload.engines.duckdb.query import Query

    explain, text = split_explain(query)
    named = named_tables(tables)
    if explain is None:
        return Query(text, named).run().rows
    if is_several_statements(text):  # DuckDB would explain the first, and run the others.
        raise InvalidInputError("only one statement can be explained at a time")
    if explain == "plan":
        return explanation(Query(text, named, only_explain=True).run(), None)
    with profile() as ran:
        outcome = Query(text, named).run()
    return explanation(outcome, ran)


def split_explain(query: str) -> tuple[str | None, str]:
    """Return "plan", "analyze" or None, and the query that this is asked of."""
    if not isinstance(query, str):
        raise InvalidInputError(f"a query is text, not {type(query).__name__}")
    if "\0" in query or query.encode(errors="replace").decode() != query:
        raise InvalidInputError("the query is not valid text; save it as UTF-8")
    query = query.removeprefix("\ufeff")
    if not query.replace(";", "").strip():
        raise InvalidInputError("the query is empty")
    found = _EXPLAIN.match(query)
    if not found:
        return None, query
    return "analyze" if found[1] else "plan", query[found.end() :]
