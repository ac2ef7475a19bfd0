"""Commits a swap of data files, checking at each attempt that other writers left them alone."""

from contextlib import suppress

from pyiceberg.exceptions import CommitFailedException
from pyiceberg.manifest import DataFileContent, ManifestContent
from pyiceberg.table import Table
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.table.refs import MAIN_BRANCH, SnapshotRefType
from pyiceberg.table.snapshots import Operation, Snapshot
from pyiceberg.table.update import (
    AddSnapshotUpdate,
    AssertRefSnapshotId,
    AssertTableUUID,
    SetPropertiesUpdate,
    SetSnapshotRefUpdate,
    TableUpdate,
)

from lakehouse_offload.errors import ConflictError, OffloadError, UnknownOutcomeError
from lakehouse_offload.formats.iceberg.read.delete_index import DeleteIndex
from lakehouse_offload.formats.iceberg.read.manifests import manifests_of
from lakehouse_offload.formats.iceberg.read.source import IcebergSource
from lakehouse_offload.formats.iceberg.read.tasks import IcebergFileTask
from lakehouse_offload.formats.iceberg.write.metrics import data_file_of
from lakehouse_offload.formats.iceberg.write.snapshots import SnapshotFiles, entries_of
from lakehouse_offload.model.source import FileTask
from lakehouse_offload.writing.change import Change, StaleFilesError, commit_attempts


def table_at(table: Table, metadata: TableMetadata) -> Table:
    """Return another handle on the table, which shows `metadata`."""
    return Table(
        table.name(), metadata, table.metadata_location, table.io, table.catalog, table.config
    )


def reloaded(table: Table) -> Table:
    """Return another handle on the table, at its latest commit."""
    try:
        return table_at(table, table.metadata).refresh()
    except Exception as error:  # Each kind of catalog fails with its own library's errors.
        raise OffloadError(f"cannot load {'.'.join(table.name())}: {error}") from error


def commit_change(base: IcebergSource, change: Change) -> None:
    added = [data_file_of(new, base.metadata) for new in change.added]
    removed = {task.location for task in change.removed}
    # Rewritten rows keep their age, so that equality deletes made meanwhile apply to them.
    age = base.snapshot.sequence_number if base.snapshot and not change.changes_rows else None
    operation = Operation.OVERWRITE if change.changes_rows else Operation.REPLACE
    for _ in commit_attempts(base.name):
        head = reloaded(base.table)
        live = _LiveFiles(head)
        if any(file.file_path in live.data for file in added):
            return  # An earlier attempt landed although the catalog said otherwise.
        _check_unchanged(base, head.metadata, change)
        if stale := [task.location for task in change.removed if not live.as_when_read(task)]:
            raise StaleFilesError(stale)
        files = SnapshotFiles(head, change.stem)
        try:
            snapshot = files.write(operation, removed, added, age)
        except OSError as error:
            raise OffloadError(f"cannot write the manifests of {base.name}: {error}") from error
        if _published(head, snapshot, change):
            return
        for location in files.locations:
            with suppress(OSError):
                head.io.delete(location)


def _check_unchanged(base: IcebergSource, now: TableMetadata, change: Change) -> None:
    before = base.metadata
    name = change.marker[0] if change.marker else ""
    if (
        now.format_version != before.format_version
        or (change.changes_rows and now.current_snapshot_id != before.current_snapshot_id)
        # The rows that are being committed may have had values in a column added meanwhile.
        or (change.changes_rows and now.current_schema_id != before.current_schema_id)
        or now.properties.get(name) != before.properties.get(name)
    ):
        raise ConflictError(f"another writer changed {base.name} first")


class _LiveFiles:
    def __init__(self, table: Table) -> None:
        snapshot = table.current_snapshot()
        manifests = manifests_of(table.io, snapshot) if snapshot else []
        data = entries_of(table.io, manifests, ManifestContent.DATA)
        deletes = entries_of(table.io, manifests, ManifestContent.DELETES)
        self.data = {entry.data_file.file_path: entry for entry in data}
        self._deletes = DeleteIndex(list(deletes), table.specs())

    def as_when_read(self, task: FileTask) -> bool:
        """New equality deletes will apply to the new files too. Nothing else may have changed."""
        assert isinstance(task, IcebergFileTask)
        entry = self.data.get(task.location)
        if entry is None or entry.sequence_number != task.entry.sequence_number:
            return False
        applied = {delete.data_file for delete in task.delete_entries}
        current = {delete.data_file for delete in self._deletes.applying_to(entry)}
        return applied <= current and all(
            file.content == DataFileContent.EQUALITY_DELETES for file in current - applied
        )


def _published(table: Table, snapshot: Snapshot, change: Change) -> bool:
    """Ask the catalog once. False means that it certainly did not take the snapshot."""
    main = table.metadata.refs.get(MAIN_BRANCH)
    updates: list[TableUpdate] = [
        AddSnapshotUpdate(snapshot=snapshot),
        SetSnapshotRefUpdate(  # type: ignore[call-arg]
            ref_name=MAIN_BRANCH,
            type=SnapshotRefType.BRANCH,
            snapshot_id=snapshot.snapshot_id,
            min_snapshots_to_keep=main.min_snapshots_to_keep if main else None,
            max_snapshot_age_ms=main.max_snapshot_age_ms if main else None,
        ),
    ]
    if change.marker:
        updates.append(SetPropertiesUpdate(updates={change.marker[0]: str(change.marker[1])}))
    requirements = (
        AssertTableUUID(uuid=table.metadata.table_uuid),
        AssertRefSnapshotId(ref=MAIN_BRANCH, snapshot_id=snapshot.parent_snapshot_id),  # type: ignore[call-arg]
    )
    try:
        table._do_commit(tuple(updates), requirements)
    except Exception as error:
        # Even a refusal may answer a resent request whose first copy was applied.
        with suppress(OffloadError):
            latest = reloaded(table).metadata
            if latest.snapshot_by_id(snapshot.snapshot_id):
                return True
            # A commit to another branch may have taken the snapshot's sequence number.
            overtaken = isinstance(error, ValueError) and "sequence number" in str(error)
            if isinstance(error, CommitFailedException) or overtaken:
                return False
        raise UnknownOutcomeError(
            f"the catalog did not confirm the commit to {'.'.join(table.name())}: {error}; "
            "the new files were kept in case it takes effect"
        ) from error
    return True
