"""`Rows`: reads and changes single rows of a table, through its row objects."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import pyarrow as pa

from lakehouse_offload import _native
from lakehouse_offload._native import RowWrite
from lakehouse_offload.errors import InvalidInputError, OffloadError, UnsupportedError
from lakehouse_offload.formats.operations import LiveTableOperations
from lakehouse_offload.model.columns import Column
from lakehouse_offload.model.predicate import In, all_of
from lakehouse_offload.model.values import to_values
from lakehouse_offload.rows.inputs import as_rows, key_batch, key_batches, values_batch, whole_rows
from lakehouse_offload.rowstore.definition import Committed
from lakehouse_offload.rowstore.fields import key_columns, row_layout
from lakehouse_offload.rowstore.flush import FlushReport
from lakehouse_offload.rowstore.objects import MissingObjectsError, RefusedError, RowObjects
from lakehouse_offload.rowstore.selection import decoding_rows
from lakehouse_offload.rowstore.source import require_flushed
from lakehouse_offload.scan.run.executor import Scan

T = TypeVar("T")

# How long a schema change made through another handle may go unnoticed.
_FRESH_SECONDS = 1.0
_MOST_ATTEMPTS = 20


class MissingRowError(InvalidInputError, LookupError):
    """`update` was given a key that no row has."""


class _Schema:
    """One commit of the table, ready for calls."""

    def __init__(self, committed: Committed, operations: LiveTableOperations) -> None:
        self.committed = committed
        self.source, self.flushed = committed.source, committed.flushed
        if (definition := committed.definition) is None:
            why = f", because {committed.ended_by.value}" if committed.ended_by else ""
            raise InvalidInputError(
                f"{self.source.name} has no row objects{why}; call enable_rows, or run "
                "`lakehouse-offload rows enable`; `status` lists any rows that were set aside"
            )
        self.objects = RowObjects(definition, self.source.settings, self.source.name)
        self.object_count = definition.objects
        self.key = key_columns(definition, self.source)
        self.input_columns = operations.input_columns(self.source)
        self.key_layout = row_layout(self.key)
        self.row_layout = row_layout(self.source.columns)

    def committed_row(self, key: Mapping[str, Any]) -> pa.RecordBatch | None:
        batch = key_batch(key, self.key)
        tests = (In((n,), tuple(to_values(batch[n]))) for n in batch.schema.names)  # type: ignore[arg-type]
        rows = Scan(self.source, self.source.columns, all_of(tests), limit=1).to_table()
        return next(filter(len, rows.to_batches()), None)


class Rows:
    """The rows of one table, by key. Threads may share it. Get one from `open_rows`.

    Each change to a row is atomic, and durable and visible to scans when its call returns.
    """

    def __init__(
        self, table: Any, operations: LiveTableOperations, load: Callable[[], Committed]
    ) -> None:
        self.table = table
        self._operations = operations
        self._load = load
        self._lock = threading.Lock()
        self._flushing = threading.Lock()
        self._schema = _Schema(load(), operations)
        self._loaded = operations.position(), time.monotonic()
        self._schema.objects.find(0)

    @property
    def key(self) -> list[str]:
        """The names of the key's columns."""
        return [column.name for column in self._current().key]

    @property
    def columns(self) -> Sequence[Column]:
        return self._current().source.columns

    def get(self, key: Mapping[str, Any]) -> dict[str, Any] | None:
        """Return the row with this key as a dict, or None if there is none."""
        row = self.get_batch(key)
        try:
            return None if row is None else row.to_pylist()[0]
        except (OverflowError, ValueError) as error:
            raise UnsupportedError(
                f"the row has a value that Python cannot hold ({error}); use get_batch"
            ) from error

    def get_batch(self, key: Mapping[str, Any]) -> pa.RecordBatch | None:
        """Return the same row as Arrow data."""

        def read(schema: _Schema) -> pa.RecordBatch | None:
            found = schema.objects.find(*self._located(schema, key))
            if found.epoch <= schema.flushed:
                # Whatever was flushed before that call is in the commit that is loaded after it.
                return self._latest().committed_row(key)
            with decoding_rows():
                values = found.values
                return pa.record_batch(schema.row_layout.decode_row(values)) if values else None

        return self._attempt(read)

    def update(self, key: Mapping[str, Any], changes: Mapping[str, Any]) -> None:
        """Replace some top-level columns of a row. Raise `MissingRowError` if there is none."""

        def patch(schema: _Schema) -> None:
            base, name = None, schema.source.name
            for _ in range(_MOST_ATTEMPTS):
                number, encoded = self._located(schema, key)
                values = schema.row_layout.encode_row(self._changes(schema, key, changes))
                try:
                    with _sized():
                        request = RowWrite.patch(encoded, values, base, schema.flushed)
                    return schema.objects.write(number, request)
                except RefusedError as error:
                    if error.refusal == "Full":
                        self._make_room(schema)
                    elif error.refusal == "TooLarge":
                        raise InvalidInputError(str(error)) from None
                    elif error.refusal == "Deleted":
                        break
                    elif error.refusal not in ("NeedsBase", "Stale"):
                        raise
                    elif error.refusal == "Stale":
                        require_flushed(self._latest().flushed, schema.flushed + 1, name)
                schema = self._latest()
                if (row := schema.committed_row(key)) is None:
                    break
                base = schema.row_layout.encode_row(row)
            else:
                raise OffloadError(f"{name} was flushed during each attempt")
            raise MissingRowError(f"{name} has no row with the key {dict(key)}")

        self._attempt(patch)

    def upsert(self, rows: Any) -> None:
        """Insert whole rows, or replace those with the same keys. Of equal keys the last wins.

        `rows` is Arrow data, or dicts. A column that is left out becomes null, or its default.
        """
        given = as_rows(rows)

        def put(schema: _Schema) -> None:
            batches = whole_rows(given, schema.input_columns, schema.key)
            self._put(schema, batches, schema.row_layout)

        self._attempt(put)

    def delete(self, key: Any) -> None:
        """Delete the row with a key, if there is one. Arrow data or a list gives several keys."""
        given = as_rows(key)

        def put(schema: _Schema) -> None:
            self._put(schema, key_batches(given, schema.key), None)

        self._attempt(put)

    def flush(self) -> FlushReport:
        """Commit all pending rows to the table, for every engine to see, and move `table` there."""
        report = self._attempt(lambda s: self._operations.flush(s.objects.definition))
        self._operations.refresh()
        return report

    def _current(self) -> _Schema:
        position, loaded_at = self._loaded
        if position != self._operations.position() or time.monotonic() - loaded_at > _FRESH_SECONDS:
            return self._latest()
        return self._schema

    def _latest(self) -> _Schema:
        with self._lock:
            loaded = self._operations.position(), time.monotonic()
            if (committed := self._load()) is not self._schema.committed:
                self._schema = _Schema(committed, self._operations)
            self._loaded = loaded
            return self._schema

    def _attempt(self, work: Callable[[_Schema], T]) -> T:
        """Try once more if the failure may come from a schema or a definition that has changed."""
        schema = self._current()
        try:
            return work(schema)
        except MissingRowError:
            raise
        except (InvalidInputError, MissingObjectsError, RefusedError):
            if (latest := self._latest()) is schema:
                raise
        return work(latest)

    @staticmethod
    def _located(schema: _Schema, key: Mapping[str, Any]) -> tuple[int, bytes]:
        return schema.key_layout.encode_key(key_batch(key, schema.key), schema.object_count)

    @staticmethod
    def _changes(schema: _Schema, key: Mapping[str, Any], changes: Any) -> pa.RecordBatch:
        batch = values_batch(changes, schema.source.columns)
        if not changes:
            raise InvalidInputError("there is nothing to change; give a dict of new values")
        for name in key.keys() & changes.keys():
            if batch[name] != key_batch(key, schema.key)[name]:
                raise InvalidInputError(
                    f"the key column {name!r} cannot change; upsert the new row and delete the old"
                )
        return batch

    def _put(
        self, schema: _Schema, batches: Sequence[pa.RecordBatch], layout: _native.RowLayout | None
    ) -> None:
        with _sized():
            puts = RowWrite.puts(batches, schema.key_layout, layout, schema.object_count)
        queues = {number: deque(writes) for number, writes in enumerate(puts) if writes}

        def drain(number: int) -> None:
            try:
                while queues[number]:
                    schema.objects.write(number, queues[number][0])
                    queues[number].popleft()
            except RefusedError as error:
                if error.refusal != "Full":
                    raise

        stalls = 0
        while stalls < _MOST_ATTEMPTS:
            before = sum(map(len, queues.values()))
            schema.objects.each(drain, queues)
            if not (queues := {number: queue for number, queue in queues.items() if queue}):
                return
            stalls = stalls + 1 if sum(map(len, queues.values())) == before else 0
            self._make_room(schema)
        raise OffloadError(f"a row object of {schema.source.name} is full again after each flush")

    def _make_room(self, schema: _Schema) -> None:
        if not self._flushing.acquire(blocking=False):
            with self._flushing:  # Another thread's flush will do.
                return
        try:
            self.flush()
        except OffloadError as error:
            raise OffloadError(
                f"a row object of {schema.source.name} is full, so not every row was written, and "
                f"the flush that would make room failed: {error}"
            ) from error
        finally:
            self._flushing.release()


@contextmanager
def _sized() -> Iterator[None]:
    try:
        yield
    except _native.RowTooLargeError as error:
        position, size = error.args
        raise InvalidInputError(
            f"row {position + 1} takes {size:,} bytes; the limit is {_native.MAX_ROW_BYTES:,}"
        ) from None
