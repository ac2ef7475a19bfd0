"""Splits a stream of rows by partition in bounded memory, however many partitions there are."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from lakehouse_offload.writing.sort import SortKey, sorted_batches


@dataclass(frozen=True)
class Partition:
    """The rows that may share a file."""

    key: Hashable = ()
    value: Any = field(default=None, compare=False)
    """What the format records about the partition."""


def by_partition(
    batches: Iterable[pa.RecordBatch],
    keys_of: Callable[[pa.RecordBatch], Sequence[pa.Array]],
    partitions_of: Callable[[Sequence[pa.Array]], Sequence[Partition]],
) -> Iterator[tuple[Partition, Iterator[pa.RecordBatch]]]:
    """Yield each partition once, with its rows in their order. Read those before going on.

    `keys_of` gives an array for each partition field; `partitions_of` a partition for each row of
    such arrays.
    """
    numbers: dict[Partition, int] = {}

    def numbered(batch: pa.RecordBatch) -> pa.RecordBatch:
        keys = keys_of(batch)
        groups, first_rows = distinct_rows(keys)
        found = partitions_of([key.take(first_rows) for key in keys])
        known = pa.array([numbers.setdefault(partition, len(numbers)) for partition in found])
        return pa.record_batch({"partition": known.take(groups), "row": batch.to_struct_array()})

    def runs() -> Iterator[tuple[Partition, pa.RecordBatch]]:
        partitions: list[Partition] = []
        for batch in sorted_batches(map(numbered, batches), [SortKey(("partition",))]):
            partitions = partitions or list(numbers)  # The sort has read all input by now.
            encoded = pc.run_end_encode(batch["partition"])
            rows = pa.RecordBatch.from_struct_array(batch["row"])
            spans = itertools.pairwise([0, *encoded.run_ends.to_pylist()])
            for number, (start, end) in zip(encoded.values.to_pylist(), spans, strict=True):
                yield partitions[number], rows.slice(start, end - start)

    for partition, parts in itertools.groupby(runs(), key=lambda run: run[0]):
        yield partition, (rows for _, rows in parts)


def distinct_rows(keys: Sequence[pa.Array]) -> tuple[pa.Array, pa.Array]:
    """Number the distinct rows of `keys`; return each row's number and each number's first row."""
    groups = pa.repeat(pa.scalar(0, pa.int64()), len(keys[0]))
    for key in keys:
        if pa.types.is_floating(key.type):  # By their bits, so that -0.0 and 0.0 stay apart.
            key = key.view(pa.binary(key.type.byte_width))
        codes = pc.dictionary_encode(key, null_encoding="encode").indices
        pairs = pc.dictionary_encode(pc.add(pc.multiply(groups, len(key)), codes))
        groups = pairs.indices.cast(pa.int64())
    return groups, pc.index_in(pc.unique(groups), groups)
