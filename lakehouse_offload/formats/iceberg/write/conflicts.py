"""Whether a change can follow the commits that other writers made since it read the table.

The rules are those of Iceberg's Java library. It judges by the statistics of the files that
snapshots added; here the two states of the table are compared, and the files that differ are
scanned. So rows conflict only if they really match, and expired history does not matter.
"""

from collections import ChainMap
from collections.abc import Sequence, Set

from pyiceberg.exceptions import ValidationException
from pyiceberg.manifest import ManifestContent, ManifestEntry, ManifestFile
from pyiceberg.schema import Schema, index_by_id
from pyiceberg.table import Table, TableProperties, snapshots
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.table.refs import SnapshotRefType
from pyiceberg.types import NestedField, StructType

from lakehouse_offload.errors import ConflictError, OffloadError, error_like
from lakehouse_offload.formats.iceberg.read.delete_index import is_equality
from lakehouse_offload.formats.iceberg.read.manifests import manifests_of
from lakehouse_offload.formats.iceberg.read.source import IcebergSource
from lakehouse_offload.formats.iceberg.write.snapshots import PendingSnapshot, entries_of
from lakehouse_offload.formats.iceberg.write.specs import schemas_by_age
from lakehouse_offload.model.predicate import FALSE, TRUE, Predicate
from lakehouse_offload.scan.run.executor import Scan
from lakehouse_offload.settings import Settings
from lakehouse_offload.writing.change import Change, Operation, StaleFilesError
from lakehouse_offload.writing.rereading import candidate_files, count_matches

_OUR_PROPERTIES = "lakehouse-offload."
_ISOLATION_PROPERTIES = {
    Operation.DELETE: TableProperties.WRITE_DELETE_ISOLATION_LEVEL,
    Operation.OVERWRITE: TableProperties.WRITE_UPDATE_ISOLATION_LEVEL,
}


class _StaleFilesError(StaleFilesError, ValidationException):
    def __reduce__(self) -> tuple[type, tuple[frozenset[str]]]:
        return type(self), (self.locations,)


def validate(pending: PendingSnapshot, table: Table) -> None:
    """Raise `ConflictError` unless the snapshot can be the next of `table`, as that is loaded."""
    base, change, now = pending.base, pending.change, table.metadata
    if changed := _changed_definition(pending, now):
        raise _conflict(base, f"changed {changed}")
    head = now.snapshot_by_name(pending.branch)
    if head == base.snapshot:
        return
    if change.marker and _commits_since(base.snapshot, head, now) is None:
        raise _conflict(base, "rolled back or replaced the snapshots")
    if not (change.removed or change.deletes or pending.unique or change.read != FALSE):
        return

    old = manifests_of(table.io, base.snapshot) if base.snapshot else []
    new = manifests_of(table.io, head) if head else []
    differing = set(old) ^ set(new)
    if any(manifest.content == ManifestContent.DELETES for manifest in differing):
        differing = {*old, *new}
    schema = base.schema if now.schemas == base.metadata.schemas else _widened(base.schema, now)
    before = _Part(base.table, base.settings, base.schema, old, differing)
    after = _Part(table, base.settings, schema, new, differing)
    gone = before.files.keys() - after.files.keys()
    fresh = after.files.keys() - before.files.keys()
    kept = before.files.keys() & after.files.keys()

    removed = {task.location for task in change.removed}
    stale = (removed | {deletes.target.location for deletes in change.deletes}) & gone
    stale |= {
        path for path in removed & kept if not _has_same_rows(path, before, after, change.operation)
    }
    if stale:
        raise _StaleFilesError(stale)
    if twice := fresh & pending.unique:
        raise _conflict(base, f"added {min(twice)} to the files")
    if change.read == FALSE or only_compacted(base.snapshot, head, now):
        return
    altered = {
        path for path in kept - removed if before.deletes(path).keys() != after.deletes(path).keys()
    }
    if before.matches(gone | altered, change) != after.matches(altered, change):
        raise _conflict(base, "deleted or changed rows that this write looked for")
    if _is_serializable(change.operation, now) and after.matches(fresh, change, limit=1):
        raise _conflict(base, "added rows that this write looked for")


def only_compacted(
    start: snapshots.Snapshot | None, head: snapshots.Snapshot | None, metadata: TableMetadata
) -> bool:
    """Tell whether there were commits from `start` to `head`, and all left the rows alone."""
    later = _commits_since(start, head, metadata) if start else None
    operations = {one.summary and one.summary.operation for one in later or ()}
    return operations == {snapshots.Operation.REPLACE}


def _conflict(base: IcebergSource, deed: str) -> OffloadError:
    message = f"another writer {deed} in {base.name}; nothing was committed, so write again"
    return error_like(ConflictError, ValidationException, message)


def _changed_definition(pending: PendingSnapshot, now: TableMetadata) -> str | None:
    """Name what has changed, other than files, in a way that the new files may not fit."""
    before, change = pending.base.metadata, pending.change
    if now.format_version > 2:
        return "the format version"
    ref = now.refs.get(pending.branch or "")
    if pending.branch in before.refs and ref is None:
        return f"the branch {pending.branch}"
    if ref and ref.snapshot_ref_type != SnapshotRefType.BRANCH:
        return f"{pending.branch} to a tag"
    specs, known = now.specs(), before.specs()
    if any(specs.get(at) != known[at] for at in {file.spec_id for file in pending.added}):
        return "the partition specs"
    if now.current_schema_id != before.current_schema_id:
        if change.operation == Operation.FLUSH:
            return "the schema"
        if pending.added and (name := _newly_required(before, now)):
            return f"the column {name!r} to be required"
    if change.marker:
        names = {*now.properties, *before.properties}
        for name in [change.marker[0], *(n for n in names if n.startswith(_OUR_PROPERTIES))]:
            if now.properties.get(name) != before.properties.get(name):
                return f"the property {name}"
    return None


def _newly_required(before: TableMetadata, now: TableMetadata) -> str | None:
    old, schema = index_by_id(before.schema()), now.schema()
    for field_id, field in index_by_id(schema).items():
        if field_id in old:
            may_be_null = old[field_id].optional
        else:
            may_be_null = field in schema.fields and field.initial_default is None
        if field.required and may_be_null:
            return schema.find_column_name(field_id)
    return None


def _widened(schema: Schema, now: TableMetadata) -> Schema:
    """Return the schema with its columns' latest types, without which newer files may not fit."""
    latest = ChainMap(*map(index_by_id, schemas_by_age(now)))

    def widened(field: NestedField) -> NestedField:
        kind = field.field_type
        if isinstance(kind, StructType):
            kind = StructType(*map(widened, kind.fields))
        elif kind.is_primitive:
            kind = latest.get(field.field_id, field).field_type
        return field.model_copy(update={"field_type": kind})

    return Schema(*map(widened, schema.fields), schema_id=schema.schema_id)


def _commits_since(
    start: snapshots.Snapshot | None, head: snapshots.Snapshot | None, metadata: TableMetadata
) -> list[snapshots.Snapshot] | None:
    """Return None unless the history of `head` is known to lead back to `start`."""
    start_id = start.snapshot_id if start else None
    later: list[snapshots.Snapshot] = []
    if head and head.snapshot_id == start_id:
        return later
    for snapshot in snapshots.ancestors_of(head, metadata):
        later.append(snapshot)
        if snapshot.parent_snapshot_id == start_id:
            return later
    return None


def _is_serializable(operation: Operation, metadata: TableMetadata) -> bool:
    name = _ISOLATION_PROPERTIES.get(operation)
    return name is None or metadata.properties.get(name, "").strip().lower() != "snapshot"


def _has_same_rows(path: str, before: "_Part", after: "_Part", operation: Operation) -> bool:
    """Tell whether files made from the rows that this one had can still take its place."""
    applied, current = before.deletes(path), after.deletes(path)
    if operation == Operation.REWRITE:
        if before.files[path].sequence_number != after.files[path].sequence_number:
            return False
        # The new files are as old as the snapshot that was read, so these apply to them too.
        current = {name: e for name, e in current.items() if name in applied or not is_equality(e)}
    if not applied.keys() <= current.keys():
        return False
    return len(applied) == len(current) or before.count({path}) == after.count({path})


class _Part(IcebergSource):
    """The data files in some of a snapshot's manifests."""

    def __init__(
        self,
        table: Table,
        settings: Settings,
        schema: Schema,
        manifests: Sequence[ManifestFile],
        chosen: Set[ManifestFile],
    ) -> None:
        super().__init__(table, settings, schema=schema)
        self._manifests = [
            manifest
            for manifest in manifests
            if manifest in chosen or manifest.content == ManifestContent.DELETES
        ]
        entries = entries_of(self.io, self._manifests, ManifestContent.DATA)
        self.files = {entry.data_file.file_path: entry for entry in entries}
        self._counted: Set[str] = frozenset()

    def deletes(self, path: str) -> dict[str, ManifestEntry]:
        entries = self._delete_index.applying_to(self.files[path]) if self._delete_index else ()
        return {entry.data_file.file_path: entry for entry in entries}

    def count(self, paths: Set[str], predicate: Predicate = TRUE, limit: int | None = None) -> int:
        self._counted = paths
        return Scan(self, [], predicate, limit).count() if paths else 0

    def matches(self, paths: Set[str], change: Change, limit: int | None = None) -> int:
        """Count the rows that a change looked for."""
        if change.residual is None:
            return self.count(paths, change.read, limit)
        self._counted = paths
        tasks = [file.task for file in candidate_files(self, change.read)]
        return sum(count_matches(self, tasks, change.read, change.residual).values())

    def _is_part(self, entry: ManifestEntry) -> bool:
        return entry.data_file.file_path in self._counted
