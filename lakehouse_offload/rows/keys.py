"""Whether columns can be a table's key, or its sequence."""

import math
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from lakehouse_offload.errors import InvalidInputError, UnsupportedError
from lakehouse_offload.model.columns import Column, find_column
from lakehouse_offload.model.source import Source
from lakehouse_offload.rowstore.fields import key_kind, row_layout
from lakehouse_offload.rowstore.selection import plain_values
from lakehouse_offload.scan.run.executor import Scan

_KEYS_PER_PASS = 32 << 20


def chosen_key(source: Source, names: str | Sequence[str]) -> list[Column]:
    given = [names] if isinstance(names, str) else names
    if not (isinstance(given, Sequence) and given and all(isinstance(n, str) for n in given)):
        raise InvalidInputError(f"the key is {names!r}; name one column or several")
    if len(set(given)) < len(given):
        raise InvalidInputError(f"the key {names!r} names a column twice")
    columns = [find_column(source.columns, (name,)) for name in given]
    for column in columns:
        if key_kind(column) is None:
            raise UnsupportedError(
                f"the column {column.name!r} is {column.type}; a key is made of integers, "
                "decimals, dates, timestamps, strings, binary values and UUIDs"
            )
    return columns


def chosen_sequence(source: Source, name: str, key: Sequence[Column]) -> Column:
    if not isinstance(name, str):
        raise InvalidInputError(f"the sequence is {name!r}; name one column")
    column = find_column(source.columns, (name,))
    if column in key:
        raise InvalidInputError(f"{name!r} cannot be both the sequence and a part of the key")
    if not (pa.types.is_signed_integer(column.type) or pa.types.is_timestamp(column.type)):
        raise UnsupportedError(
            f"the column {name!r} is {column.type}; a sequence is an integer or a timestamp"
        )
    return column


def require_unique(source: Source, key: Sequence[Column]) -> None:
    """Read the key columns, in several passes if their values would not fit in memory."""
    passes = 1 << max(0, math.ceil(math.log2(max(1, Scan(source, ()).count()) / _KEYS_PER_PASS)))
    layout = row_layout(key)
    names = [str(position) for position in range(len(key))]
    for number in range(passes):
        kept = []
        for batch in Scan(source, key).batches():
            for column, values in zip(key, batch.columns, strict=True):
                if values.null_count:
                    raise InvalidInputError(
                        f"{column.name!r} cannot be a key of {source.name}: it holds nulls"
                    )
            if passes > 1:
                buffers = [None, pa.py_buffer(layout.hash_keys(batch))]
                hashes = pa.Array.from_buffers(pa.int64(), batch.num_rows, buffers)
                batch = batch.filter(pc.equal(pc.bit_wise_and(hashes, passes - 1), number))
            kept.append(pa.record_batch(list(map(plain_values, batch.columns)), names))
        if kept and (repeated := _a_repeated_row(pa.Table.from_batches(kept))):
            shown = ", ".join(f"{c.name}={v!r}" for c, v in zip(key, repeated, strict=True))
            raise InvalidInputError(
                f"{source.name} has duplicate keys, such as {shown}; remove them, or add columns "
                "to the key"
            )


def _a_repeated_row(rows: pa.Table) -> list[object]:
    counts = rows.group_by(rows.column_names).aggregate([([], "count_all")])
    repeated = counts.filter(pc.field("count_all") > 1).select(rows.column_names).slice(0, 1)
    return [value for row in repeated.to_pylist() for value in row.values()]
