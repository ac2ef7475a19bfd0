"""`enable_rows`, `open_rows` and `disable_rows`."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from lakehouse_offload._native import RowWrite
from lakehouse_offload.errors import (
    ConflictError,
    InvalidInputError,
    NotOffloadableError,
    UnreadableError,
    UnsupportedError,
)
from lakehouse_offload.formats.operations import LiveTableOperations
from lakehouse_offload.formats.tables import live_operations_of
from lakehouse_offload.model.predicate import TRUE
from lakehouse_offload.model.source import FileTask
from lakehouse_offload.rows.keys import chosen_key, require_unique
from lakehouse_offload.rows.registry import Registration, Registry
from lakehouse_offload.rows.table import Rows
from lakehouse_offload.rowstore.definition import MAX_OBJECTS, Committed, Definition, KeyPart
from lakehouse_offload.rowstore.fields import key_kind, label_of
from lakehouse_offload.rowstore.flush import FlushReport, flush, require_flushable
from lakehouse_offload.rowstore.objects import RowObjects
from lakehouse_offload.settings import Settings

DEFAULT_OBJECTS = 16


def enable_rows(table: Any, key: str | Sequence[str], *, objects: int = DEFAULT_OBJECTS) -> Rows:
    """Give an Iceberg or Delta table row objects, and move `table` to the commit that says so.

    Args:
        table: a handle whose `offload.*` properties reach Ceph and name a replicated pool.
        key: the top-level columns that identify a row: integers, strings, binary or UUIDs.
        objects: how many objects the keys are spread over. Each holds 8 MiB of pending rows.
    """
    if not (isinstance(objects, int) and 1 <= objects <= MAX_OBJECTS):
        raise InvalidInputError(f"objects is {objects!r}; use a number from 1 to {MAX_OBJECTS}")
    operations = live_operations_of(table)
    committed = operations.latest()
    columns = chosen_key(committed.source, key)
    parts = tuple(KeyPart(label_of(c), str(key_kind(c)), c.name) for c in columns)
    if committed.definition is None:
        registry = _registry_for_new(operations.settings)
        writer = operations.writer()
        tasks = [task for task in writer.source.plan(TRUE) if isinstance(task, FileTask)]
        require_flushable(writer, tasks, "enable rows on")
        _ = writer.store, writer.layout  # Each raises if a flush could not write files.
        require_unique(committed.source, columns)
        definition = Definition(
            table_id=writer.table_id,
            places=operations.places(),
            fsid=registry.connection.fsid,
            pool=str(operations.settings.pool),
            generation=uuid.uuid4().hex,
            objects=objects,
            key=parts,
        )
        with _needing_ceph(), registry.locked():
            if operations.latest().definition is None:
                _create(operations, registry, definition)
        committed = operations.latest()
    existing = committed.definition.key if committed.definition else ()
    if [part.label for part in existing] != [part.label for part in parts]:
        names = ", ".join(part.name for part in existing)
        raise ConflictError(
            f"{committed.source.name} already has row objects, keyed by {names}; disable them first"
        )
    operations.refresh()
    return Rows(table, operations)


def open_rows(table: Any) -> Rows:
    """Return the rows of a table on which they were enabled."""
    operations = live_operations_of(table)
    rows = Rows(table, operations)
    _note_whereabouts(operations, operations.latest())
    # A handle from before rows were enabled would not show them.
    if not operations.names_version:
        operations.refresh()
    return rows


def disable_rows(table: Any, *, discard: bool = False) -> FlushReport:
    """Flush the table and remove its row objects. With `discard`, pending rows are lost instead."""
    operations = live_operations_of(table)
    committed = operations.latest()
    report = FlushReport()
    if (definition := committed.definition) is None:
        return report
    objects = RowObjects(definition, operations.settings, committed.source.name)
    if not discard:
        # A flush that cannot be committed should fail before writes are shut out.
        report = flush(objects, operations.writer)
        objects.write_all(RowWrite.close())
        report += flush(objects, operations.writer)
    if discard and not _is_reachable(objects):
        operations.record(None)
    else:
        with _needing_ceph():
            registry = Registry(operations.settings, definition.pool)
            with registry.locked():
                if operations.latest().definition == definition:
                    operations.record(None)
            objects.remove()
            registry.remove(definition)
    operations.refresh()
    return report


def _registry_for_new(settings: Settings) -> Registry:
    if settings.pool is None:
        raise UnsupportedError(
            "row objects need Ceph: set offload.pool to a replicated pool, and offload.ceph.conf "
            "unless Ceph's configuration is in its usual place"
        )
    with _needing_ceph():
        registry = Registry(settings, settings.pool)
    if registry.connection.is_erasure_coded(settings.pool):
        raise InvalidInputError(
            f"offload.pool must be replicated; {settings.pool!r} is erasure-coded"
        )
    return registry


def _create(operations: LiveTableOperations, registry: Registry, definition: Definition) -> None:
    """In this order, whatever an interruption leaves behind is known to `gc`."""
    name = operations.latest().source.name
    registry.add(Registration(definition, name, operations.catalog().id))
    RowObjects(definition, operations.settings, name).write_all(RowWrite.create())
    operations.record(definition)


def _note_whereabouts(operations: LiveTableOperations, committed: Committed) -> None:
    """Keep `gc` from taking a table that has moved for one that was dropped."""
    if definition := committed.definition:
        entry = Registration(definition, committed.source.name, operations.catalog().id)
        with suppress(NotOffloadableError):  # A user who may only read still gets the rows.
            registry = Registry(operations.settings, definition.pool)
            if registry.entries(definition.generation) != [entry]:
                registry.add(entry)


def _is_reachable(objects: RowObjects) -> bool:
    try:
        objects.usage()
    except UnreadableError:
        return False
    return True


@contextmanager
def _needing_ceph() -> Iterator[None]:
    try:
        yield
    except NotOffloadableError as error:
        raise UnreadableError(f"row objects need Ceph, but {error}") from error
