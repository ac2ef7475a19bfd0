"""Finds in an Iceberg table's snapshots whether it was replaced or rolled back.

Each snapshot that becomes current normally descends from the one before. After a rollback the
two only share an ancestor, and after a replace they share none. Expiry also cuts that line, so
the gaps are filled from the table's earlier metadata files, which still list those snapshots.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from pyiceberg.serializers import FromInputFile
from pyiceberg.table.metadata import TableMetadata

from lakehouse_offload.errors import UnreadableError
from lakehouse_offload.formats.iceberg.read.manifests import manifests_of
from lakehouse_offload.formats.iceberg.read.source import IcebergSource
from lakehouse_offload.rowstore.definition import Break, Position

_NO_SNAPSHOT = -1


@dataclass(frozen=True)
class IcebergHistory:
    source: IcebergSource
    marker: str
    """The property that each flush changes."""

    @property
    def position(self) -> Position:
        return _position(self.source.metadata)

    def break_since(self, position: Position, checked_ms: int) -> tuple[Break, int] | None:
        now = newer = self.source.metadata
        since_ms, since_id, since_sequence, _ = position
        is_behind = now.last_updated_ms < since_ms and not now.snapshot_by_id(since_id)
        if since_id == _NO_SNAPSHOT or is_behind:
            return None
        if now.current_snapshot() is None:
            return Break.REPLACED, 0
        ancestry, flushed = _Ancestry(), now.properties.get(self.marker)
        for metadata in self._versions():
            ancestry.add_earlier(metadata)
            # A flush has checked all that came before it.
            if was_flushed := metadata.properties.get(self.marker) != flushed:
                position = max(position, _position(newer))
            if (found := ancestry.break_since(position)) != (Break.UNKNOWN, 0):
                return found
            if was_flushed or _position(metadata)[:2] == position[:2]:
                return Break.REPLACED, 0
            newer = metadata
        return None if self._has_files_from(since_id, since_sequence) else (Break.UNKNOWN, 0)

    def _versions(self) -> Iterator[TableMetadata]:
        yield self.source.metadata
        for entry in reversed(self.source.metadata.metadata_log):
            try:
                yield FromInputFile.table_metadata(self.source.io.new_input(entry.metadata_file))
            except FileNotFoundError:
                return
            except (OSError, ValueError) as error:
                raise UnreadableError(f"cannot read {entry.metadata_file}: {error}") from error

    def _has_files_from(self, snapshot_id: int, sequence: int) -> bool:
        """A table that replaces another starts with no file of it."""
        assert self.source.snapshot
        return any(
            manifest.added_snapshot_id == snapshot_id
            or (sequence > 0 and manifest.min_sequence_number <= sequence)
            for manifest in manifests_of(self.source.io, self.source.snapshot)
        )


def _position(metadata: TableMetadata) -> Position:
    """The time tells a snapshot that is current again, after a rollback, from its first turn."""
    snapshot, log = metadata.current_snapshot(), metadata.snapshot_log
    return (
        log[-1].timestamp_ms if log else 0,
        snapshot.snapshot_id if snapshot else _NO_SNAPSHOT,
        (snapshot and snapshot.sequence_number) or 0,
        metadata.current_schema_id,
    )


class _Ancestry:
    """The snapshots of a table's latest metadata, and of as many earlier files as were added."""

    def __init__(self) -> None:
        self._parents: dict[int, int] = {}
        self._times: dict[int, int] = {}
        self._log: list[tuple[int, int]] = []

    def add_earlier(self, metadata: TableMetadata) -> None:
        for snapshot in metadata.snapshots:
            self._times[snapshot.snapshot_id] = snapshot.timestamp_ms
            # pyiceberg erases the parent of a snapshot when that parent expires.
            if snapshot.parent_snapshot_id is not None:
                self._parents[snapshot.snapshot_id] = snapshot.parent_snapshot_id
        log = [(entry.timestamp_ms, entry.snapshot_id) for entry in metadata.snapshot_log]
        time_ms, current, *_ = _position(metadata)
        self._log = list(dict.fromkeys(log + (self._log or [(time_ms, current)])))

    def break_since(self, position: Position) -> tuple[Break, int] | None:
        since = position[0], position[1]
        if since in self._log:
            later = self._log[self._log.index(since) + 1 :]
        else:
            later = [entry for entry in self._log[:-1] if entry[0] > since[0]] + self._log[-1:]
        restored_to = []
        for (_, before), (_, after) in pairwise([since, *later]):
            if before not in self._line(after):
                shared = set(self._line(before))
                fork = next((found for found in self._line(after) if found in shared), None)
                if fork is None:
                    return Break.UNKNOWN, 0
                restored_to.append(self._times.get(fork, 0))
        return (Break.RESTORED, min(restored_to)) if restored_to else None

    def _line(self, snapshot_id: int) -> Iterator[int]:
        """Yield a snapshot and its ancestors. The count guards against metadata with a cycle."""
        for _ in range(len(self._parents) + 1):
            yield snapshot_id
            if snapshot_id not in self._parents:
                return
            snapshot_id = self._parents[snapshot_id]
