"""Which tables a text names, for a caller that has to open them first."""

from collections.abc import Iterator
from itertools import takewhile

from sqlglot import Dialect, TokenType

from lakehouse_offload.engines.duckdb.database import reused_database
from lakehouse_offload.engines.duckdb.syntax import cte_names, name_of, nodes_in

_BEFORE_A_TABLE = {"from", "join", "pivot", "unpivot", "copy", "using"}


def table_names(query: str) -> tuple[list[str], list[str]]:
    """Return the tables of a text's SELECTs, and what may be tables in its other statements."""
    with reused_database() as database:
        trees, others = database.trees(query)
    nodes = list(nodes_in(trees))
    ctes = cte_names(nodes)
    names = (name_of(node) for node in nodes if node["type"] == "BASE_TABLE")
    certain = [name for name in names if name.lower() not in ctes]
    return certain, [name for statement in others for name in _possible_names(statement)]


def _possible_names(statement: str) -> Iterator[str]:
    """DuckDB shows the parse trees of SELECTs only."""
    tokens = Dialect.get_or_raise("duckdb").tokenize(statement)
    for at, before in enumerate(tokens[:-1]):
        in_list = before.token_type == TokenType.COMMA
        if in_list or before.text.lower() in _BEFORE_A_TABLE:
            dots = list(takewhile(lambda one: one.token_type == TokenType.DOT, tokens[at + 2 :: 2]))
            if dots or not in_list:
                yield ".".join(part.text for part in tokens[at + 1 :: 2][: len(dots) + 1])
