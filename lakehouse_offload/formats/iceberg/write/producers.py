"""pyiceberg's snapshot producers, mended where a transaction of ours would meet their faults."""

from typing import Any

from pyiceberg.manifest import (
    ManifestContent,
    ManifestEntry,
    ManifestEntryStatus,
    ManifestFile,
    ManifestWriter,
)
from pyiceberg.partitioning import PartitionSpec
from pyiceberg.table.snapshots import Operation
from pyiceberg.table.update import UpdatesAndRequirements
from pyiceberg.table.update.snapshot import _OverwriteFiles, _SnapshotProducer

from lakehouse_offload.formats.iceberg.read.manifests import live_entries, manifests_of
from lakehouse_offload.formats.iceberg.write.snapshots import entries_of
from lakehouse_offload.formats.iceberg.write.specs import spec_to_write


class TypedManifests(_SnapshotProducer[Any]):
    def new_manifest_writer(self, spec: PartitionSpec) -> ManifestWriter:
        typed = spec_to_write(self._transaction.table_metadata, spec.spec_id)
        return super().new_manifest_writer(typed)


class SwapFiles(TypedManifests, _OverwriteFiles):
    """Finds files by path alone, where pyiceberg's partition filters miss NaN and old specs."""

    def isolate_as(self, operation: Operation) -> None:
        """Choose which of the table's isolation levels applies."""
        self._isolation_operation = operation

    def _commit(self) -> UpdatesAndRequirements:
        return super()._commit() if self._deleted_data_files else ((), ())

    def _build_delete_files_partition_predicate(self) -> None:
        pass

    def _deleted_entries(self) -> list[ManifestEntry]:
        deleted = [
            ManifestEntry.from_args(
                status=ManifestEntryStatus.DELETED,
                snapshot_id=self.snapshot_id,
                sequence_number=entry.sequence_number,
                file_sequence_number=entry.file_sequence_number,
                data_file=entry.data_file,
            )
            for entry in entries_of(self._io, self._old_manifests(), ManifestContent.DATA)
            if entry.data_file in self._deleted_data_files
        ]
        self._validate_required_deletes(deleted)
        return deleted

    def _existing_manifests(self) -> list[ManifestFile]:
        manifests = []
        for manifest in self._old_manifests():
            entries = live_entries(self._io, manifest)
            kept = [entry for entry in entries if entry.data_file not in self._deleted_data_files]
            if kept and len(kept) < len(entries):
                with self.new_manifest_writer(self.spec(manifest.partition_spec_id)) as writer:
                    for entry in kept:
                        writer.existing(entry)
                manifests.append(writer.to_manifest_file())
            elif kept:
                manifests.append(manifest)
        return manifests

    def _old_manifests(self) -> list[ManifestFile]:
        parent = self._transaction.table_metadata.snapshot_by_id(self._parent_snapshot_id or -1)
        return manifests_of(self._io, parent) if parent else []
