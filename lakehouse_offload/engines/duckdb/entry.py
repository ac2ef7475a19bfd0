"""`lo.sql` and `lo.sql_batches`. Importing this module does not need DuckDB; calling them does."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
from pyiceberg.catalog import Catalog

from lakehouse_offload.engines.duckdb.tables import is_table, named_tables
from lakehouse_offload.errors import InvalidInputError
from lakehouse_offload.extras import require
from lakehouse_offload.scan.profiling import profile

# A parenthesis after EXPLAIN may open DuckDB's own options, which are left to it.
_GAP = r"(?:\s|--[^\n]*\n|/\*(?:[^*]|\*(?!/))*\*/)*"
_EXPLAIN = re.compile(
    rf"{_GAP}explain\b(?!{_GAP}\({_GAP}(?:analy[sz]e|format)\b)(?:{_GAP}(analy[sz]e)\b)?",
    re.IGNORECASE,
)


def sql(query: str, *, params: Any = None, catalog: Any = None, **tables: Any) -> pa.Table:
    """Run a query in DuckDB's dialect, in which each other keyword names a table.

    A table is an Iceberg table, a Delta table, the result of `open_parquet`, or Arrow data. Other
    names are looked up in the Iceberg `catalog`. `params` is a list of values for `?` and `$1`, or
    a dict for `$name`.

    Filters, projections, partial aggregates, top-N and join keys go to storage where the answer
    stays the same. Put EXPLAIN or EXPLAIN ANALYZE before a query to see which did.
    """
    return run(query, *_arguments(tables, params, catalog))


def sql_batches(
    query: str, *, params: Any = None, catalog: Any = None, **tables: Any
) -> pa.RecordBatchReader:
    """Run a query as `sql` does, and stream its result. Dropping the reader stops the query."""
    return run(query, *_arguments(tables, params, catalog), streams=True)


def _arguments(
    tables: dict[str, Any], params: Any, catalog: Any
) -> tuple[dict[str, Any], Sequence[Any] | Mapping[str, Any], Catalog | None]:
    if is_table(params):
        tables["params"], params = params, None
    if is_table(catalog):
        tables["catalog"], catalog = catalog, None
    if not isinstance(params, list | tuple | Mapping | None):
        raise InvalidInputError(f"params is a {type(params).__name__}; pass a list or a dict")
    if not isinstance(catalog, Catalog | None):
        kind = type(catalog).__name__
        raise InvalidInputError(f"catalog is a {kind}; pass what lo.load_catalog() returns")
    return tables, params or (), catalog


def run(
    query: str,
    tables: Mapping[str, Any],
    params: Sequence[Any] | Mapping[str, Any] = (),
    catalog: Catalog | None = None,
    explain: str | None = None,
    streams: bool = False,
    exports: bool = False,
) -> Any:
    """Return a table, or a reader if `streams`. `explain` is as `split_explain` gives it."""
    asked, text = split_explain(query)
    from lakehouse_offload.engines.duckdb.explaining import explanation
    from lakehouse_offload.engines.duckdb.names import catalog_tables, listed_tables, split_use
    from lakehouse_offload.engines.duckdb.query import Query

    explain = "analyze" if asked == "analyze" else explain or asked
    used, text = split_use(text, catalog) if catalog else ((), text)
    if explain:
        _check_explainable(text)
    if catalog and (rows := listed_tables(text, catalog, tables, used)) is not None:
        return rows.to_reader() if streams else rows
    found = catalog_tables(text, catalog, tables, used) if catalog else {}
    work = Query(text, named_tables({**tables, **found}), params, explain == "plan", exports)
    if explain is None:
        return work.reader() if streams else work.run().rows
    with profile() as ran:
        outcome = work.run()
    rows = explanation(outcome, ran if explain == "analyze" else None)
    return rows.to_reader() if streams else rows


def split_explain(query: str) -> tuple[str | None, str]:
    """Return "plan", "analyze" or None, and the text whose last statement this is asked of."""
    if not isinstance(query, str):
        raise InvalidInputError(f"a query is text, not {type(query).__name__}")
    if "\0" in query or query.encode(errors="replace").decode() != query:
        raise InvalidInputError("the query is not valid text; save it as UTF-8")
    require("duckdb", "duckdb")
    from lakehouse_offload.engines.duckdb.statements import split

    query = query.removeprefix("\ufeff")
    if "explain" in query.lower():
        texts = [statement.text for statement in split(query)]
        for at in (0, -1) if texts else ():
            if found := _EXPLAIN.match(texts[at]):
                texts[at] = texts[at][found.end() :]
                return "analyze" if found[1] else "plan", ";".join(texts)
    return None, query


def _check_explainable(text: str) -> None:
    """The statements before the last are really run, so they must not read or write any rows."""
    from lakehouse_offload.engines.duckdb.statements import split

    for statement in split(text)[:-1]:
        if statement.words[0] not in ("set", "reset") and statement.creates != "view":
            raise InvalidInputError(
                "only one statement can be explained at a time, after any SET and CREATE VIEW"
            )
