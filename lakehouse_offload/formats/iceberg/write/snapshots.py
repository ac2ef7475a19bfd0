"""Writes the manifests of a snapshot that swaps data files, each under its own partition spec."""

from collections.abc import Iterable, Iterator, Sequence, Set
from functools import cache, partial

from pyiceberg.io import FileIO
from pyiceberg.manifest import (
    DataFile,
    ManifestContent,
    ManifestEntry,
    ManifestEntryStatus,
    ManifestFile,
    ManifestWriter,
    ManifestWriterV2,
    write_manifest,
    write_manifest_list,
)
from pyiceberg.table import Table, TableProperties
from pyiceberg.table.snapshots import (
    Operation,
    Snapshot,
    SnapshotSummaryCollector,
    Summary,
    update_snapshot_summaries,
)

from lakehouse_offload.errors import OffloadError
from lakehouse_offload.formats.iceberg.read.delete_index import DeleteIndex, is_equality
from lakehouse_offload.formats.iceberg.read.manifests import live_entries, manifests_of
from lakehouse_offload.formats.iceberg.write.specs import spec_to_write, writable_spec


class SnapshotFiles:
    """The next snapshot of `table`'s main branch. `locations` lists what was written for it."""

    def __init__(self, table: Table, stem: str) -> None:
        self.locations: list[str] = []
        self._table = table
        self._metadata = table.metadata
        self._stem = stem
        self._spec = cache(partial(spec_to_write, table.metadata))
        self._id = table.metadata.new_snapshot_id()
        self._summary = SnapshotSummaryCollector()
        self._codec = table.properties.get(
            TableProperties.WRITE_AVRO_COMPRESSION, TableProperties.WRITE_AVRO_COMPRESSION_DEFAULT
        )

    def write(
        self,
        operation: Operation,
        removed: Set[str],
        added: Sequence[DataFile],
        data_sequence_number: int | None,
    ) -> Snapshot:
        """With no `data_sequence_number`, the added files get the snapshot's own."""
        parent = self._metadata.current_snapshot()
        old = manifests_of(self._table.io, parent) if parent else []
        gone = removed | _spent_deletes(self._table, old, removed, added, data_sequence_number)
        manifests = self._with_added(added, data_sequence_number)
        for manifest in old:
            manifests += self._without(manifest, gone)
        parent_id = parent.snapshot_id if parent else None
        sequence_number = self._metadata.next_sequence_number()
        with write_manifest_list(
            self._metadata.format_version,
            self._table.io.new_output(self._new_location()),
            self._id,
            parent_id,
            sequence_number,
            self._codec,  # type: ignore[arg-type]
        ) as writer:
            writer.add_manifests(manifests)
        snapshot = Snapshot(  # type: ignore[call-arg]
            snapshot_id=self._id,
            parent_snapshot_id=parent_id,
            sequence_number=sequence_number,
            manifest_list=self.locations[-1],
            summary=Summary(operation, **self._counts(parent)),
            schema_id=self._metadata.current_schema_id,
        )
        self._check_readable(snapshot, old, gone, added)
        return snapshot

    def _check_readable(
        self,
        snapshot: Snapshot,
        old: Sequence[ManifestFile],
        gone: Set[str],
        added: Sequence[DataFile],
    ) -> None:
        """Read the snapshot back: once it is committed, a bad manifest stops every reader."""

        def paths(manifests: Iterable[ManifestFile]) -> list[str]:
            return [e.data_file.file_path for m in manifests for e in live_entries(io, m)]

        io = self._table.io
        new = manifests_of(io, snapshot)
        kept = [path for path in paths(set(old) - set(new)) if path not in gone]
        if sorted(paths(set(new) - set(old))) != sorted([*kept, *(f.file_path for f in added)]):
            raise OffloadError(f"{snapshot.manifest_list} does not list what was written to it")

    def _counts(self, parent: Snapshot | None) -> dict[str, str]:
        counts = self._summary.build()
        if parent and not parent.summary:
            return counts
        # pyiceberg adds up totals for every operation but `replace`.
        summary = Summary(Operation.OVERWRITE, **counts)
        before = parent.summary if parent else None
        return update_snapshot_summaries(summary, before).additional_properties

    def _with_added(
        self, added: Sequence[DataFile], sequence_number: int | None
    ) -> list[ManifestFile]:
        manifests = []
        for spec_id in dict.fromkeys(data_file.spec_id for data_file in added):
            with self._writer(spec_id, ManifestContent.DATA) as writer:
                for data_file in (file for file in added if file.spec_id == spec_id):
                    entry = ManifestEntry.from_args(
                        status=ManifestEntryStatus.ADDED,
                        sequence_number=sequence_number,
                        data_file=data_file,
                    )
                    writer.add(entry)
                    spec = self._spec(spec_id)
                    self._summary.add_file(data_file, self._metadata.schema(), spec)
            manifests.append(writer.to_manifest_file())
        return manifests

    def _without(self, manifest: ManifestFile, gone: Set[str]) -> list[ManifestFile]:
        entries = live_entries(self._table.io, manifest)
        if not any(entry.data_file.file_path in gone for entry in entries):
            return [manifest] if entries else []
        spec = self._spec(manifest.partition_spec_id)
        with self._writer(spec.spec_id, manifest.content) as writer:
            for entry in entries:
                if entry.data_file.file_path in gone:
                    writer.delete(entry)
                    self._summary.remove_file(entry.data_file, self._metadata.schema(), spec)
                else:
                    writer.existing(entry)
        return [writer.to_manifest_file()]

    def _writer(self, spec_id: int, content: ManifestContent) -> ManifestWriter:
        output = self._table.io.new_output(self._new_location())
        spec = self._spec(spec_id)
        arguments = (spec, self._metadata.schema(), output, self._id, self._codec)
        if content == ManifestContent.DELETES:
            return DeleteManifestWriter(*arguments)  # type: ignore[arg-type]
        return write_manifest(self._metadata.format_version, *arguments)  # type: ignore[arg-type]

    def _new_location(self) -> str:
        name = f"{self._stem}-{self._id}-{len(self.locations)}.avro"
        self.locations.append(self._table.location_provider().new_metadata_location(name))
        return self.locations[-1]


class DeleteManifestWriter(ManifestWriterV2):
    """pyiceberg writes manifests of data files only."""

    def content(self) -> ManifestContent:
        return ManifestContent.DELETES

    @property
    def _meta(self) -> dict[str, str]:
        return {**super()._meta, "content": "deletes"}


def entries_of(
    io: FileIO, manifests: Sequence[ManifestFile], content: ManifestContent
) -> Iterator[ManifestEntry]:
    return (e for file in manifests if file.content == content for e in live_entries(io, file))


def _spent_deletes(
    table: Table,
    manifests: Sequence[ManifestFile],
    removed: Set[str],
    added: Sequence[DataFile],
    added_sequence_number: int | None,
) -> set[str]:
    """Return the delete files that apply to no data file once the swap is made."""
    deletes = list(entries_of(table.io, manifests, ManifestContent.DELETES))
    if not deletes:
        return set()
    index = DeleteIndex(deletes, table.specs())
    needed = {
        delete.data_file
        for entry in entries_of(table.io, manifests, ManifestContent.DATA)
        if entry.data_file.file_path not in removed
        for delete in index.applying_to(entry)
    }
    # No position delete can name a file that is only now being added.
    for data_file in added if added_sequence_number is not None else ():
        entry = ManifestEntry.from_args(sequence_number=added_sequence_number, data_file=data_file)
        needed.update(d.data_file for d in index.applying_to(entry) if is_equality(d))
    return {
        entry.data_file.file_path
        for entry in deletes
        if entry.data_file not in needed
        and writable_spec(table.metadata, entry.data_file.spec_id) is not None
    }
