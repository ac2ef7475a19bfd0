"""What a table records about a new file, taken from its row groups' statistics."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from lakehouse_offload.model.columns import Column
from lakehouse_offload.model.predicate import Value

Lineage = tuple[Column, ...]
"""A leaf column after its ancestors."""
Chunk = tuple[int, int, int | None, int | None, Value | None, Value | None]
"""Stored bytes, values, nulls and NaNs, then the bounds as Parquet stores them."""


@dataclass(frozen=True)
class LeafStatistics:
    """One leaf over a whole file. None stands for unknown; bounds leave out null and NaN."""

    lineage: Lineage
    stored_bytes: int
    value_count: int
    null_count: int | None
    nan_count: int | None
    lower: Value | None
    upper: Value | None

    @property
    def repeated(self) -> bool:
        """Whether the leaf lies in a list or map, and so has no single value for each row."""
        return not all(pa.types.is_struct(parent.type) for parent in self.lineage[:-1])


def leaves_of(columns: Sequence[Column]) -> Iterator[Lineage]:
    """Yield the leaves in the order that Parquet numbers them."""
    for column in columns:
        if column.children:
            yield from ((column, *rest) for rest in leaves_of(column.children))
        else:
            yield (column,)


def text_above(text: str, length: int) -> str | None:
    """Return an upper bound for `text` of at most `length` characters, if there is one."""
    if len(text) <= length:
        return text
    stem = text[:length].rstrip("\U0010ffff")
    if not stem:
        return None
    return stem[:-1] + ("\ue000" if stem[-1] == "\ud7ff" else chr(ord(stem[-1]) + 1))


def leaf_statistics(
    lineage: Lineage, chunks: Sequence[Chunk], row_counts: Sequence[int]
) -> LeafStatistics:
    """Combine a leaf's chunks, one for each row group."""
    kind = lineage[-1].type
    floating = pa.types.is_floating(kind)
    sizes, counts, nulls, nans, _, _ = zip(*chunks, strict=True)
    # A chunk of only nulls and NaNs has no bounds, and needs none.
    ends: list[Any] = [
        end
        for rows, (_, _, null_count, nan_count, *bounds) in zip(row_counts, chunks, strict=True)
        if rows != (null_count or 0) + (nan_count or 0)
        for end in bounds
    ]
    lower = upper = None
    if ends and None not in ends:
        if isinstance(ends[0], bytes) and pa.types.is_decimal(kind):
            ends = [int.from_bytes(end, "big", signed=True) for end in ends]
        lower, upper = min(ends), max(ends)
        if floating:  # Both formats order -0.0 below 0.0.
            lower, upper = lower or -0.0, upper or 0.0
    return LeafStatistics(
        lineage,
        sum(sizes),
        sum(counts),
        null_count=None if None in nulls else sum(nulls),
        nan_count=None if None in nans or not floating else sum(nans),
        lower=lower,
        upper=upper,
    )
