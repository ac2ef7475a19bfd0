"""Finds committed rows by key, with one scan for any number of keys."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa

from lakehouse_offload.model.columns import Column
from lakehouse_offload.model.predicate import Predicate
from lakehouse_offload.model.source import Source
from lakehouse_offload.rowstore.fields import row_layout
from lakehouse_offload.rowstore.selection import decoded_keys
from lakehouse_offload.scan.run.executor import Scan
from lakehouse_offload.writing.keys import Keys


def keys_of(key: Sequence[Column], encoded: Iterable[bytes]) -> Keys:
    return Keys(decoded_keys(key, encoded), [(column.name,) for column in key])


def keyed_batches(
    source: Source,
    key: Sequence[Column],
    columns: Sequence[Column],
    predicate: Predicate,
    limit: int | None = None,
) -> Iterator[tuple[list[bytes], pa.RecordBatch]]:
    """Yield the matching rows with their encoded keys. `columns` include the key's."""
    layout = row_layout(key)
    for batch in Scan(source, columns, predicate, limit=limit).batches():
        if batch.num_rows:
            yield layout.encode_keys(batch), batch


def rows_by_key(
    source: Source, key: Sequence[Column], predicate: Predicate, limit: int | None = None
) -> dict[bytes, list[bytes]]:
    """Return the matching rows as row objects would hold them, so that equal rows have equal
    bytes. A key that was appended again has several."""
    found, layout = defaultdict(list), row_layout(source.columns)
    for keys, batch in keyed_batches(source, key, source.columns, predicate, limit):
        for encoded, row in zip(keys, layout.encode_rows(batch), strict=True):
            found[encoded].append(row)
    return dict(found)
