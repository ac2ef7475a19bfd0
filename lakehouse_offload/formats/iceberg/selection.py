"""Finds and selects columns by pyiceberg's dotted names."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

import pyarrow as pa

from lakehouse_offload.errors import InvalidInputError
from lakehouse_offload.model.columns import Column, is_list
from lakehouse_offload.model.source import Source
from lakehouse_offload.settings import suggestion

Chain = tuple[Column, ...]
"""A top-level column, then the children that lead to a field."""


class ColumnNames:
    """Every name of every field. The struct in a list or a map's value may go unnamed."""

    def __init__(self, columns: Sequence[Column], case_sensitive: bool = True) -> None:
        self._case_sensitive = case_sensitive
        self._chains: dict[str, Chain] = {}
        chains = list(_chains(columns, ()))
        for short in (True, False):
            self._chains.update((self._folded(_name(chain, short)), chain) for chain in chains)

    def find(self, name: str) -> Chain:
        if chain := self._chains.get(self._folded(name)):
            return chain
        raise InvalidInputError(f"unknown column {name!r}{suggestion(name, self._chains)}")

    def _folded(self, name: str) -> str:
        return name if self._case_sensitive else name.lower()


def select_columns(
    source: Source, names: Iterable[str], case_sensitive: bool = True
) -> tuple[Column, ...]:
    """Return the named columns and fields in the table's order, as pyiceberg does; `*` is all."""
    names = [names] if isinstance(names, str) else [str(name) for name in names]
    if "*" in names:
        return tuple(source.columns)
    known = ColumnNames(source.columns, case_sensitive)
    chains = [known.find(name) for name in names]
    whole = {chain[-1] for chain in chains}
    reached = {column for chain in chains for column in chain}

    def pruned(column: Column) -> Column:
        if column in whole:
            return column
        if isinstance(column.type, pa.MapType):
            key, value = column.children
            return column.with_children([key, pruned(value) if value in reached else value])
        return column.with_children([pruned(c) for c in column.children if c in reached])

    return tuple(pruned(column) for column in source.columns if column in reached)


def _chains(columns: Sequence[Column], parents: Chain) -> Iterator[Chain]:
    for column in columns:
        yield (*parents, column)
        yield from _chains(column.children, (*parents, column))


def _name(chain: Chain, short: bool) -> str:
    parts = [chain[0].name]
    for parent, column in pairwise(chain):
        holds_items = is_list(parent.type) or (
            isinstance(parent.type, pa.MapType) and column is parent.children[1]
        )
        inner_struct = isinstance(column.type, pa.StructType) and column is not chain[-1]
        if not (short and holds_items and inner_struct):
            parts.append(column.name)
    return ".".join(parts)
