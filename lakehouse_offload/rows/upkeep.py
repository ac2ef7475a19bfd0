"""What `status` and `gc` ask about row objects."""

from collections.abc import Iterator
from dataclasses import dataclass

from lakehouse_offload import _native
from lakehouse_offload.ceph.connection import is_configured
from lakehouse_offload.errors import OffloadError
from lakehouse_offload.formats.operations import LiveTableOperations, TableCatalog
from lakehouse_offload.rows.registry import Registration, Registry
from lakehouse_offload.rowstore.objects import RowObjects
from lakehouse_offload.rowstore.source import select_current
from lakehouse_offload.settings import Settings


@dataclass
class RowsStatus:
    """A table's row objects."""

    key: list[str]
    objects: int
    pending_rows: int = 0
    """Keys that were written or deleted since the last flush."""
    size_bytes: int = 0
    fullest_share: float = 0.0
    """How full the fullest object is, from 0 to 1. A write that overfills one flushes the table."""
    problem: str | None = None
    """Why they cannot be read, in which case the figures are zero."""


def rows_status(operations: LiveTableOperations) -> RowsStatus | None:
    """None for a table without row objects."""
    committed = operations.latest()
    if (definition := committed.definition) is None:
        return None
    found = RowsStatus([part.name for part in definition.key], definition.objects)
    try:
        _, selection = select_current(committed, operations.latest)
    except OffloadError as error:
        found.problem = str(error)
        return found
    if selection:
        found.pending_rows = selection.key_count
        found.size_bytes = sum(selection.object_bytes)
        found.fullest_share = max(selection.object_bytes) / _native.MAX_ROW_OBJECT_BYTES
    return found


@dataclass(frozen=True)
class Orphan:
    """Row objects that no table has: it was dropped, or enabling or disabling was interrupted."""

    objects: RowObjects
    registry: Registry
    size_bytes: int

    @property
    def table_name(self) -> str:
        return self.objects.table_name

    def remove(self) -> None:
        self.objects.remove()
        self.registry.remove(self.objects.definition)


def orphans_in(catalog: TableCatalog, settings: Settings, cutoff: float) -> Iterator[Orphan]:
    """Yield those of a catalog or a folder that were last written before the time `cutoff`."""
    if settings.pool is None or not is_configured(settings):
        return
    registry = Registry(settings, settings.pool)
    if not any(entry.catalog_id == catalog.id for entry in registry.entries()):
        return
    # Under the lock, no entry is of a table that is only about to record it.
    with registry.locked():
        entries = [entry for entry in registry.entries() if entry.catalog_id == catalog.id]
    for entry in entries:
        objects = RowObjects(entry.definition, settings, entry.name)
        if not _may_have(catalog, entry):
            usage = objects.usage()
            if all(modified <= cutoff for _, modified in usage):
                yield Orphan(objects, registry, sum(size for size, _ in usage))


def _may_have(catalog: TableCatalog, entry: Registration) -> bool:
    try:
        return catalog.has_rows(entry.name, entry.definition.generation)
    except Exception:  # Each catalog and store fails with its own library's errors.
        return True
