"""Reads only the parts of columns that a query uses, and hands DuckDB the types that it knows."""

import json
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import pyarrow as pa

from lakehouse_offload.model import expression as kernel
from lakehouse_offload.model import functions
from lakehouse_offload.model.columns import Column, Path
from lakehouse_offload.model.expression import Apply, ColumnRef, Expression, LiteralValue


def narrowed(column: Column, paths: Collection[Path]) -> Column:
    """Return a column without the fields of its structs that none of the paths lead to."""
    inner = [path[1:] for path in paths if path[0] == column.name]
    if not isinstance(column.type, pa.StructType) or not inner or () in inner:
        return column
    names = {path[0] for path in inner}
    return column.with_children([narrowed(c, inner) for c in column.children if c.name in names])


def padded(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """Return a narrowed column's values in its own type, with nulls in the other fields."""
    if array.type == kind or not isinstance(array, pa.StructArray):
        return array if array.type == kind else array.cast(kind)
    children = [
        padded(array.field(field.name), field.type)
        if field.name in array.type.names
        else pa.nulls(len(array), field.type)
        for field in kind
    ]
    return pa.StructArray.from_arrays(children, fields=list(kind), mask=array.is_null())


def abridged(column: ColumnRef, uses: Sequence[Expression]) -> Expression:
    """Return a value that each of the expressions takes just as it takes the column.

    For JSON, that is a document with only the keys whose text they read.
    """
    parts = list(kernel.parts_of(uses))
    reads = [
        [step.value for step in part.arguments[1:] if isinstance(step, LiteralValue)]
        for part in parts
        if isinstance(part, Apply)
        and part.function == "json_text"
        and _is(part.arguments[0], column)
    ]
    paths = [[key.decode() for key in keys if isinstance(key, bytes)] for keys in reads]
    is_only_keys = list(map(len, paths)) == list(map(len, reads))
    if not (reads and is_only_keys and len(reads) == sum(_is(part, column) for part in parts)):
        return column
    return kernel.recover(functions.concat(*_document(column, paths, 0)), column)


def _is(part: Expression, column: ColumnRef) -> bool:
    return isinstance(part, ColumnRef) and part.path == column.path


def _document(column: ColumnRef, paths: list[list[str]], depth: int) -> list[Any]:
    """Return the pieces of the value that these paths all lead through."""
    if any(len(path) == depth for path in paths):
        source = functions.json_at("source", column, paths[0][:depth])
        return [kernel.coalesce(source, kernel.literal("null"))]
    members = defaultdict(list)
    for path in paths:
        members[path[depth]].append(path)
    pieces: list[Any] = []
    for key, inner in members.items():
        pieces += [
            ("," if pieces else "{") + json.dumps(key) + ":",
            *_document(column, inner, depth + 1),
        ]
    return [*pieces, "}"]
