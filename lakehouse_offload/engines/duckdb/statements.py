"""Cuts a text into statements, and finds the query inside a COPY, CREATE or INSERT.

DuckDB shows the parse trees of SELECTs only, so this goes by its tokens.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import duckdb

from lakehouse_offload.engines.duckdb.database import Parameters
from lakehouse_offload.errors import InvalidInputError

_WORD = re.compile(rb"\w+|.", re.DOTALL)
_CREATES = re.compile(r"create (or replace )?(temp |temporary )?(table|view) ")


@dataclass(frozen=True)
class Statement:
    before: str
    query: str
    """The SELECT in it, or all of it if there is none to be found."""
    after: str = ""
    words: tuple[str, ...] = ()
    """The start of each of its tokens, in lowercase."""

    @property
    def text(self) -> str:
        return self.around(self.query)

    @property
    def creates(self) -> str:
        """Return "table", "view" or nothing."""
        found = _CREATES.match(" ".join(self.words[:6]))
        return found[3] if found else ""

    def around(self, query: str) -> str:
        return f"{self.before}{query}{self.after}"


def split(text: str) -> list[Statement]:
    """DuckDB's own list would also have the statements that it makes of a PIVOT."""
    data = text.encode()
    statements, start = [], 0
    tokens: list[tuple[int, str]] = []
    for at, kind in [*duckdb.tokenize(text), (len(data), None)]:
        found = _WORD.match(data, at)
        word = found[0].decode(errors="replace").lower() if found else ";"
        if word == ";":
            if tokens:
                statements.append(_statement(data[start:at], tokens))
            start, tokens = at + 1, []
        elif kind != duckdb.token_type.comment:
            tokens.append((at - start, word))
    return statements


def _statement(data: bytes, tokens: list[tuple[int, str]]) -> Statement:
    places, words = zip(*tokens, strict=True)
    whole = Statement("", data.decode(), words=words)
    depths = accumulate((word == "(") - (word == ")") for word in words)
    outer = [at for at, depth in enumerate(depths) if depth == 0]
    start, end = 0, len(data)
    if words[:2] == ("copy", "(") and len(outer) > 1:
        start, end = places[1] + 1, places[outer[1]]
    elif whole.creates:
        start = next((places[at] + len("as") for at in outer if words[at] == "as"), 0)
    elif words[0] == "insert":
        start = next((places[at] for at in outer if words[at] in ("select", "from", "with")), 0)
    before, query, after = (part.decode() for part in (data[:start], data[start:end], data[end:]))
    return Statement(before + " " * bool(before), query, after, words)


def dealt(given: Sequence[Any] | Mapping[str, Any], wanted: list[set[str]]) -> list[Parameters]:
    """Return the values of each statement's `wanted` parameters. A list is dealt out in order."""
    if isinstance(given, Mapping):
        values = {str(name).lower(): value for name, value in given.items()}
        if odd := values.keys() ^ {name.lower() for names in wanted for name in names}:
            raise InvalidInputError(f"params and the query differ in ${min(odd)}")
        return [{name: values[name.lower()] for name in names} for names in wanted]
    if named := [name for names in wanted for name in names if not name.isdigit()]:
        raise InvalidInputError(f"the query has the parameter ${min(named)}; pass a dict")
    if (count := sum(map(len, wanted))) != len(given):
        raise InvalidInputError(f"the query takes {count} parameters, not {len(given)}")
    rest = iter(given)
    return [{name: next(rest) for name in sorted(names, key=int)} for names in wanted]
