"""The one module that talks to DuckDB. A query has a database to itself while it runs."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import duckdb
import pyarrow as pa

from lakehouse_offload.engines.duckdb.shapes import Node as Node
from lakehouse_offload.engines.duckdb.shapes import is_known_syntax
from lakehouse_offload.errors import (
    InvalidInputError,
    OffloadError,
    OutOfRangeError,
    UnsupportedError,
)

_CONFIG: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
}
# These hold for any data, and leave plans in the few shapes that `plan.py` reads.
_PLANNING_OPTIMIZERS = (
    "cte_filter_pusher",
    "cte_inlining",
    "expression_rewriter",
    "filter_pullup",
    "filter_pushdown",
    "outer_join_simplification",
    "top_n",
    "unused_columns",
)
_MAX_IDLE = 4
_MAX_STAND_INS = 256
_LOCATION = re.compile(r'"query_location(_length)?":\d+')
# Where an error quotes the rewritten query, which the caller has never seen.
_REWRITTEN_TEXT = re.compile(
    r"(?s:\n\nLINE \d+: .*)| when casting from source column .*__offload_.*"
)
_BIND_ERRORS = (duckdb.BinderException, duckdb.CatalogException, duckdb.ParserException)


class UnrecognisedError(OffloadError):
    """The query is not one that can be taken apart, so DuckDB runs it as it was written."""


class Database:
    def __init__(self) -> None:
        self._connection = duckdb.connect(config=_CONFIG)
        self._stand_ins: dict[bytes, str] = {}
        self._set_for_planning = ""

    def parse(self, query: str) -> Node:
        """Return the tree of a single SELECT that DuckDB can also write back without loss."""
        first, second = self._row(
            "SELECT tree, CASE WHEN NOT (tree ->> 'error')::BOOLEAN "
            "THEN json_serialize_sql(json_deserialize_sql(tree)) END "
            "FROM (SELECT json_serialize_sql($1) AS tree)",
            query,
        )
        if second is None or _LOCATION.sub("", first) != _LOCATION.sub("", second):
            raise UnrecognisedError("it is not a plain SELECT")
        statements = _listed(first, "statements")
        if len(statements) != 1:
            raise UnrecognisedError("it is not a single statement")
        return statements[0]

    def template(self, text: str) -> Node:
        """Return the tree of one of our own small queries, which must not be changed."""
        if text not in _templates:
            (tree,) = self._row("SELECT json_serialize_sql($1)", text)
            _templates[text] = _listed(tree, "statements")[0]
        return _templates[text]

    def texts(self, statements: Sequence[Node]) -> list[str]:
        calls = ", ".join(f"json_deserialize_sql(${n + 1})" for n in range(len(statements)))
        return list(self._row(f"SELECT {calls}", *map(_serialised, statements)))

    def stand_in(self, schema: pa.Schema) -> str:
        """Return the name of an empty table to plan against."""
        key = schema.serialize().to_pybytes()
        if key not in self._stand_ins:
            name = f"__offload_empty_{len(self._stand_ins)}"
            with _translated():
                self._connection.from_arrow(pa.Table.from_batches([], schema)).create(name)
            self._stand_ins[key] = name
        return self._stand_ins[key]

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Inside, `now()` stands still between planning and running. Nothing is left after it."""
        self._connection.begin()
        try:
            yield
        finally:
            self._connection.rollback()

    def plan(self, statement: Node) -> Node:
        if not self._set_for_planning:
            known = self._connection.execute("FROM duckdb_optimizers()").fetchall()
            others = ",".join(name for (name,) in known if name not in _PLANNING_OPTIMIZERS)
            self._set_for_planning = f"SET disabled_optimizers = '{others}'"
        self._connection.execute(self._set_for_planning)
        (text,) = self._row(
            "SELECT json_serialize_plan(json_deserialize_sql($1), optimize := true)",
            _serialised(statement),
        )
        # The text is empty if the plan holds a constant that is not UTF-8, such as a BIT.
        plans = _listed(text.replace('"value":NAN', '"value":NaN') or "{}", "plans")
        if len(plans) != 1:
            raise UnrecognisedError("DuckDB gives no plan for it")
        self._connection.execute("RESET disabled_optimizers")
        return plans[0]

    def run_rewritten(self, query: str, inputs: Mapping[str, object]) -> pa.Table:
        with _translated():
            try:
                for name, rows in inputs.items():
                    self._connection.register(name, rows)
                return self._connection.sql(query).to_arrow_table()
            except _BIND_ERRORS as error:
                raise UnrecognisedError("it depends on how its parts are spelled") from error
            except duckdb.Error as error:
                raise type(error)(_REWRITTEN_TEXT.sub("", str(error))) from None

    def run_as_written(self, query: str, tables: Mapping[str, object]) -> pa.Table:
        """A table named `a.b` also appears as `b` in the schema `a`."""
        with _translated():
            for name, rows in tables.items():
                self._connection.register(name, rows)
                self._qualify(name)
            result = self._connection.sql(query)
            return pa.table({}) if result is None else result.to_arrow_table()

    def trees(self, query: str) -> tuple[list[Node], list[str]]:
        """Return the parse tree of each SELECT in a text, and the text of its other statements."""
        with _translated():
            statements = self._connection.extract_statements(query)
        trees, others = [], []
        for statement in statements:
            (text,) = self._row("SELECT json_serialize_sql($1)", statement.query)
            found = _listed(text, "statements")
            if found and all(map(is_known_syntax, found)):
                trees += found
            else:
                others.append(statement.query)
        return trees, others

    def close(self) -> None:
        self._connection.close()

    @cached_property
    def time_zone(self) -> str:
        return str(self._row("SELECT current_setting('TimeZone')")[0])

    @property
    def is_full(self) -> bool:
        return len(self._stand_ins) >= _MAX_STAND_INS

    def _qualify(self, name: str) -> None:
        parts = name.split(".")
        if len(parts) in (2, 3) and all(parts) and "/" not in name:
            *folders, table = map(_quoted, parts)
            if len(folders) == 2:
                self._connection.execute(f"ATTACH IF NOT EXISTS ':memory:' AS {folders[0]}")
            schema = ".".join(folders)
            self._connection.execute(
                f"CREATE SCHEMA IF NOT EXISTS {schema}; "
                f"CREATE VIEW {schema}.{table} AS FROM temp.{_quoted(name)}"
            )

    def _row(self, query: str, *texts: str) -> tuple[Any, ...]:
        try:
            return tuple(self._connection.execute(query, texts).fetchall()[0])
        except duckdb.Error as error:
            raise UnrecognisedError("DuckDB cannot serialise it") from error


_templates: dict[str, Node] = {}
# Opening a database costs more than an offloaded query does.
_idle: list[Database] = []
# Their threads did not survive the fork, so a child may neither use nor close them.
_inherited: list[Database] = []


def _abandon_idle() -> None:
    _inherited.extend(_idle)
    _idle.clear()


os.register_at_fork(after_in_child=_abandon_idle)


@contextmanager
def reused_database() -> Iterator[Database]:
    """Lend a database for a SELECT. It is lent again only if nothing went wrong."""
    try:
        database = _idle.pop()
    except IndexError:
        database = Database()
    try:
        yield database
    except BaseException:
        database.close()
        raise
    if len(_idle) < _MAX_IDLE and not database.is_full:
        _idle.append(database)


def is_several_statements(query: str) -> bool:
    """DuckDB's own count includes those that it makes of a PIVOT."""
    text = query.encode()
    tokens = [at for at, kind in duckdb.tokenize(query) if kind != duckdb.token_type.comment]
    return b";" in b"".join(text[at : at + 1] for at in tokens).strip(b";")


def _listed(text: str, key: str) -> list[Node]:
    """Return the statements or plans in DuckDB's JSON. Its report of an error has none."""
    found = json.loads(text)
    return list(found[key]) if found.keys() == {"error", key} and found["error"] is False else []


def _serialised(statement: Node) -> str:
    return json.dumps({"error": False, "statements": [statement]}, ensure_ascii=False)


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except duckdb.OutOfRangeException as error:
        raise OutOfRangeError(str(error)) from error
    except (duckdb.ProgrammingError, duckdb.DataError) as error:
        raise InvalidInputError(str(error)) from error
    except duckdb.NotSupportedError as error:
        raise UnsupportedError(str(error)) from error
    except duckdb.Error as error:
        raise OffloadError(str(error)) from error
