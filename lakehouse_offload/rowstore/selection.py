"""One reading of a table's row objects: every pending key, and the pending rows that match."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import pyarrow as pa

from lakehouse_offload import _native
from lakehouse_offload.errors import UnreadableError
from lakehouse_offload.model.columns import Column, Path, find_column
from lakehouse_offload.model.predicate import TRUE, Predicate, paths_of
from lakehouse_offload.model.values import storage_type
from lakehouse_offload.rowstore.definition import Restore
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
        itemised: bool = False,
    ) -> None:
        """`columns` are whole top-level ones, and include those that `predicate` tests.

        Only an `itemised` selection knows its records one by one.
        """
        paths = paths_of(predicate)
        types = {path: storage_type(find_column(columns, path).type) for path in paths}
        self._layout = row_layout(columns, as_stored)
        request = self._layout.selection(
            flushed,
            [_positions(columns, path) for path in paths],
            kernel_filter(predicate, {path: at for at, path in enumerate(paths)}, types),
            itemised,
        )
        self._parts = objects.select(request, Recorder())
        self.headers = [part.header for part in self._parts]
        self.trimmed = max(header.trimmed for header in self.headers)
        """If this is above `flushed`, records are gone that the caller's snapshot lacks."""
        self.key_count = sum(part.key_count for part in self._parts)
        self.written_ms = {key: ms for part in self._parts for key, ms in part.written_ms.items()}
        """The time of each key's record."""
        self._dropped: set[bytes] = set()
        self._replaced: dict[bytes, Sequence[bytes]] = {}

    def undone_keys(self, restores: Iterable[Restore]) -> set[bytes]:
        return {
            key
            for restore in restores
            for part, header in zip(self._parts, self.headers, strict=True)
            for key, written_ms in part.written_ms.items()
            if restore.undoes(written_ms, header)
        }

    def drop(self, keys: Iterable[bytes]) -> None:
        """Go on as if these keys were not pending."""
        for key in keys:
            del self.written_ms[key]
            self._replaced.pop(key, None)
            self._dropped.add(key)
            self.key_count -= 1

    def replace(self, rows: Mapping[bytes, Sequence[bytes]]) -> None:
        """Give some keys other rows, or none. The predicate is not applied to those."""
        self._replaced.update(rows)

    def rows(self) -> pa.Table | None:
        tables, hidden = [], self._dropped | self._replaced.keys()
        for part in self._parts:
            if part.rows:
                table = pa.ipc.open_stream(part.rows, options=_ONE_THREAD).read_all()
                if hidden:
                    keys = list(part.written_ms)
                    table = table.filter([keys[at] not in hidden for at in part.row_keys])
                tables.append(table)
        if others := [row for rows in self._replaced.values() for row in rows]:
            tables.append(pa.table(decoded_rows(self._layout, others)))
        return pa.concat_tables(tables) if any(tables) else None

    def keys(self, key: Sequence[Column]) -> pa.RecordBatch:
        """Return the keys of the committed rows that pending records replace."""
        listed = self.written_ms if self._dropped else [part.keys for part in self._parts]
        return decoded_keys(key, listed)


def pending_since_ms(headers: Iterable[_native.RowHeader]) -> int:
    """No record is older than this. 0 if there is none, or none that has a time."""
    return min(filter(None, (header.pending_since_ms for header in headers)), default=0)


def decoded_keys(key: Sequence[Column], encoded: Iterable[bytes]) -> pa.RecordBatch:
    with decoding_rows():
        keys = pa.record_batch(row_layout(key).decode_keys(b"".join(encoded)))
    arrays = [values.cast(c.type) for values, c in zip(keys.columns, key, strict=True)]
    return pa.record_batch(arrays, [column.name for column in key])


def decoded_rows(layout: _native.RowLayout, encoded: Sequence[bytes]) -> pa.RecordBatch:
    with decoding_rows():
        return pa.record_batch(layout.decode_rows(encoded))


def all_records(objects: RowObjects, columns: bytes, key: bytes) -> tuple[pa.Table, pa.Table]:
    """Return the stored rows, and the keys of the stored deletes, given two `row_schema`s."""
    request = _native.RowLayout(columns).selection(0, [], kernel_filter(TRUE, {}, {}), False)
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
