"""Which tables a text names, and which of those a catalog has."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import takewhile

import pyarrow as pa
from pyiceberg.catalog import Catalog
from pyiceberg.exceptions import NoSuchNamespaceError, NoSuchTableError
from pyiceberg.table import Table
from sqlglot import Dialect, Token, TokenType

from lakehouse_offload.engines.duckdb.database import reused_database
from lakehouse_offload.engines.duckdb.reach import cte_names, name_of, stored_tables
from lakehouse_offload.engines.duckdb.shapes import nodes_in
from lakehouse_offload.engines.duckdb.statements import split
from lakehouse_offload.errors import InvalidInputError

_Namespace = tuple[str, ...]
_BEFORE_A_TABLE = {"from", "join", "pivot", "unpivot", "copy", "using", "into", "update"}
_CREATED = re.compile(r"create (?:\w+ ){0,3}?(?:table|view) (?:if not exists )?(\S+)", re.I)


def table_names(query: str) -> tuple[list[str], list[str]]:
    """Return the tables of a text's SELECTs, and what may be tables in its other statements."""
    with reused_database() as database:
        trees, others = database.trees(query)
        for statement in split(query):
            if statement.before:
                with suppress(InvalidInputError):
                    trees += database.trees(statement.query)[0]
    names = map(name_of, stored_tables(trees))
    own = {name.lower() for statement in others for name in _created_names(statement)}
    ctes = cte_names(list(nodes_in(trees)))
    possible = (name for statement in others for name in _possible_names(statement))
    certain = [name for name in names if name.lower() not in own]
    return certain, [name for name in possible if name.lower() not in own | ctes]


def split_use(query: str, catalog: Catalog) -> tuple[_Namespace, str]:
    """Return the catalog's namespace that a text starts by using, if any, and the rest of it."""
    statements = split(query)
    if len(statements) > 1 and statements[0].words[0] == "use":
        name = _spaced(statements[0].text).lower().removeprefix("use ")
        for namespace in _namespaces(catalog, ()):
            if name in _spellings(catalog, namespace)[1:]:
                return namespace, ";".join(statement.text for statement in statements[1:])
    return (), query


def catalog_tables(
    query: str, catalog: Catalog, given: Collection[str], used: _Namespace
) -> dict[str, Table]:
    """Load the tables that a text names, other than the `given` ones.

    As in SQL, case does not matter. A name needs no namespace if the `used` one, or only one, has
    such a table.
    """
    certain, possible = table_names(query)
    tables, seen = {}, {name.lower() for name in given}
    listed: list[tuple[str, ...]] | None = None
    for name in certain + possible:
        if name.lower() in seen or "/" in name:
            continue
        seen.add(name.lower())
        if "." in name:
            with suppress(NoSuchTableError, NoSuchNamespaceError):
                tables[name] = catalog.load_table(name)
                continue
        listed = list(_identifiers(catalog, ())) if listed is None else listed
        found = [one for one in listed if name.lower() in _spellings(catalog, one)]
        found = [one for one in found if one[:-1] == used] or found
        if len(found) > 1:
            choices = " or ".join(".".join(one) for one in found)
            raise InvalidInputError(f"{name!r} is ambiguous: write {choices}")
        if found:
            tables[name] = catalog.load_table(found[0])
    return tables


def listed_tables(
    query: str, catalog: Catalog, given: Collection[str], used: _Namespace
) -> pa.Table | None:
    """Answer SHOW TABLES, with or without FROM a namespace. Return None for any other text."""
    if not is_listing(query):
        return None
    words = _spaced(split(query)[-1].text).split(" ", 3)
    namespace = tuple(words[3].split(".")) if len(words) == 4 else used
    try:
        names = [".".join(one[len(namespace) :]) for one in _identifiers(catalog, namespace)]
    except NoSuchNamespaceError as error:
        raise InvalidInputError(f"the catalog has no namespace {words[3]!r}") from error
    names += [] if len(words) == 4 else given
    return pa.table({"name": pa.array(sorted(set(names)), pa.string())})


def is_listing(query: str) -> bool:
    statements = [statement.words for statement in split(query)]
    match statements[-1:]:
        case [("show", "tables") | ("show", "all", "tables") | ("show", "tables", "from", _, *_)]:
            return all(words[0] in ("set", "reset") for words in statements[:-1])
    return False


def _identifiers(catalog: Catalog, namespace: _Namespace) -> Iterator[tuple[str, ...]]:
    for one in _namespaces(catalog, namespace):
        yield from catalog.list_tables(one)


def _namespaces(catalog: Catalog, namespace: _Namespace) -> Iterator[_Namespace]:
    if namespace:
        yield namespace
    for inner in catalog.list_namespaces(namespace):
        if len(inner) > len(namespace):
            yield from _namespaces(catalog, inner)


def _spellings(catalog: Catalog, identifier: tuple[str, ...]) -> list[str]:
    whole = ".".join(identifier)
    return [name.lower() for name in (identifier[-1], whole, f"{catalog.name}.{whole}")]


def _created_names(statement: str) -> Iterator[str]:
    if found := _CREATED.match(_spaced(statement)):
        yield found[1]


def _spaced(text: str) -> str:
    """Return a text without its comments and quotes, and with single spaces."""
    return " ".join(token.text for token in _tokens(text)).replace(" . ", ".")


def _tokens(text: str) -> list[Token]:
    return Dialect.get_or_raise("duckdb").tokenize(text)


def _possible_names(statement: str) -> Iterator[str]:
    """DuckDB shows the parse trees of SELECTs only."""
    tokens = _tokens(statement)
    for at, before in enumerate(tokens[:-1]):
        in_list = before.token_type == TokenType.COMMA
        if in_list or before.text.lower() in _BEFORE_A_TABLE:
            dots = list(takewhile(lambda one: one.token_type == TokenType.DOT, tokens[at + 2 :: 2]))
            if dots or not in_list:
                yield ".".join(part.text for part in tokens[at + 1 :: 2][: len(dots) + 1])
