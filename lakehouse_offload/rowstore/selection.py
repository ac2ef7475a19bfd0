"""One reading of a table's row objects: every pending key, and the pending rows that match."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import pyarrow as pa

from lakehouse_offload import _native
from lakehouse_offload.errors import UnreadableError
from lakehouse_offload.model.columns import Column, Path, find_column
from lakehouse_offload.model.keys import DeletedKeys, KeySet
from lakehouse_offload.model.predicate import TRUE, Predicate, not_true, paths_of
from lakehouse_offload.model.statistics import UNKNOWN
from lakehouse_offload.model.values import storage_type
from lakehouse_offload.rowstore.fields import row_layout
from lakehouse_offload.rowstore.objects import RowObjects
from lakehouse_offload.scan.plan.filters import kernel_filter
from lakehouse_offload.scan.profiling import Recorder

_ONE_THREAD = pa.ipc.IpcReadOptions(use_threads=False)


class Selection:
    """Each object gives its keys and its rows in one call, so the two always agree."""

    def __init__(
        self,
        objects: RowObjects,
        flushed: int,
        columns: Sequence[Column] = (),
        predicate: Predicate = TRUE,
        as_stored: bool = False,
    ) -> None:
        """`columns` are whole top-level ones, and include those that `predicate` tests."""
        paths = paths_of(predicate)
        types = {path: storage_type(find_column(columns, path).type) for path in paths}
        request = row_layout(columns, as_stored).selection(
            flushed,
            [_positions(columns, path) for path in paths],
            kernel_filter(predicate, {path: at for at, path in enumerate(paths)}, types),
        )
        self._parts = objects.select(request, Recorder())
        self.trimmed = max(part.trimmed for part in self._parts)
        """If this is above `flushed`, records are gone that the caller's snapshot lacks."""
        self.key_count = sum(part.key_count for part in self._parts)
        self.object_bytes = [part.size_bytes for part in self._parts]

    def rows(self) -> pa.Table | None:
        streams = [part.rows for part in self._parts if part.rows]
        tables = [pa.ipc.open_stream(rows, options=_ONE_THREAD).read_all() for rows in streams]
        return pa.concat_tables(tables) if tables else None

    def keys(self, key: Sequence[Column]) -> KeySet:
        """Return the keys of the committed rows that pending records replace."""
        with decoding_rows():
            encoded = b"".join(part.keys for part in self._parts)
            keys = pa.record_batch(row_layout(key).decode_keys(encoded))
        return KeySet([values.cast(c.type) for values, c in zip(keys.columns, key, strict=True)])

    def has_pending_key(self, key: Sequence[Column]) -> Predicate:
        paths = tuple((column.name,) for column in key)
        return not_true(DeletedKeys(self.keys(key), paths, (UNKNOWN,) * len(key)).as_predicate())


def all_records(objects: RowObjects, columns: bytes, key: bytes) -> tuple[pa.Table, pa.Table]:
    """Return the stored rows, and the keys of the stored deletes, given two `row_schema`s."""
    request = _native.RowLayout(columns).selection(0, [], kernel_filter(TRUE, {}, {}))
    parts = objects.select(request, Recorder())
    with decoding_rows():
        encoded = b"".join(part.keys for part in parts)
        keys = pa.table(pa.record_batch(_native.RowLayout(key).decode_keys(encoded)))
    schema = pa.ipc.read_schema(pa.py_buffer(columns))
    tables = [pa.ipc.open_stream(part.rows).read_all() for part in parts if part.rows]
    rows = pa.concat_tables(tables) if tables else schema.empty_table()
    keys = keys.cast(rows.select(keys.column_names).schema)

    def listed(table: pa.Table) -> Iterator[tuple[object, ...]]:
        return zip(*(table[name].to_pylist() for name in keys.column_names), strict=True)

    written = set(listed(rows))
    return rows, keys.filter(pa.array((key not in written for key in listed(keys)), pa.bool_()))


def plain_values(array: pa.Array) -> pa.Array:
    """Return a key column in a type that Arrow can sort and hash."""
    return array.cast(storage_type(array.type))


@contextmanager
def decoding_rows() -> Iterator[None]:
    try:
        yield
    except _native.NativeError as error:
        raise UnreadableError(
            f"cannot read pending rows: {error}; if the schema has changed, load the table again"
        ) from error


def _positions(columns: Sequence[Column], path: Path) -> list[int]:
    positions = []
    for name in path:
        positions.append([column.name for column in columns].index(name))
        columns = columns[positions[-1]].children
    return positions
