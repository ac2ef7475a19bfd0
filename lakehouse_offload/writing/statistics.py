"""What a table records about a new file, taken from the footer that the writer just made."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from lakehouse_offload import _native
from lakehouse_offload.model.columns import Column
from lakehouse_offload.model.predicate import Value
from lakehouse_offload.model.values import to_values

Lineage = tuple[Column, ...]
"""A leaf column after its ancestors."""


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


def file_statistics(footer: _native.Footer, columns: Sequence[Column]) -> list[LeafStatistics]:
    row_counts = [row_count for row_count, _, _ in footer.row_groups()]
    leaves = zip(leaves_of(columns), footer.leaf_sizes(), strict=True)
    return [
        _combined(lineage, sizes, pa.record_batch(footer.statistics(leaf)), row_counts)
        for leaf, (lineage, sizes) in enumerate(leaves)
    ]


def text_above(text: str, length: int) -> str | None:
    """Return an upper bound for `text` of at most `length` characters, if there is one."""
    if len(text) <= length:
        return text
    stem = text[:length].rstrip("\U0010ffff")
    if not stem:
        return None
    return stem[:-1] + ("\ue000" if stem[-1] == "\ud7ff" else chr(ord(stem[-1]) + 1))


def _combined(
    lineage: Lineage, sizes: tuple[int, int], groups: pa.RecordBatch, row_counts: Sequence[int]
) -> LeafStatistics:
    floating = pa.types.is_floating(lineage[-1].type)
    nulls = groups["null_count"].to_pylist()
    nans = groups["nan_count"].to_pylist() if floating else [0] * len(nulls)
    ordinary = [
        rows != (null_count or 0) + (nan_count or 0)
        for rows, null_count, nan_count in zip(row_counts, nulls, nans, strict=True)
    ]

    def extreme(name: str, pick: Any, zero: float) -> Value | None:
        values = [v for v, has in zip(to_values(groups[name]), ordinary, strict=True) if has]
        if not values or None in values:
            return None
        value: Value = pick(values)
        return zero if floating and value == 0 else value  # Both formats order -0.0 below 0.0.

    return LeafStatistics(
        lineage,
        *sizes,
        null_count=None if None in nulls else sum(nulls),
        nan_count=None if None in nans or not floating else sum(nans),
        lower=extreme("lower", min, -0.0),
        upper=extreme("upper", max, 0.0),
    )
