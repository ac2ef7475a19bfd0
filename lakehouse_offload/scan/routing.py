"""Opens a file, and finds objects that hold proven bytes of it: its own, or those of a copy."""

from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa

from lakehouse_offload.errors import NotOffloadableError, NotOnCephError
from lakehouse_offload.placement.copies import CopyStore, copy_key
from lakehouse_offload.placement.extent import RESTRIPE_REMEDY, Extent, Placement
from lakehouse_offload.placement.locator import placement_of
from lakehouse_offload.scan.footer import ParquetFile, RowGroup, decoding, open_parquet_file
from lakehouse_offload.scan.planning import Binder, FilePlan, LiveFile, RowGroupTask
from lakehouse_offload.scan.source import Deletes
from lakehouse_offload.settings import Settings
from lakehouse_offload.storage.files import StoredFile


class CheaperHereError(NotOffloadableError):
    """Nothing is wrong: reading the row group in the client is the better choice."""


@dataclass(frozen=True)
class Route:
    """The Parquet layout that OSDs would scan, and where it lies or why it cannot be reached."""

    parquet: ParquetFile
    placement: Placement | NotOffloadableError
    is_copy: bool = False

    def locate(self, group: RowGroup) -> Extent:
        if isinstance(self.placement, NotOffloadableError):
            raise type(self.placement)(self.placement.reason, self.placement.remedy)
        return self.placement.locate(group.start, group.end)

    def is_whole(self) -> bool:
        """Tell whether every row group can be offloaded."""
        try:
            for group in self.parquet.row_groups:
                self.locate(group)
        except NotOffloadableError:
            return False
        return True


def route_of(file: StoredFile, settings: Settings, reads_nanoseconds: bool = False) -> Route:
    """Return the file's own objects if they will all serve, else its copy if it has one."""
    own = route_in_place(file, settings)
    if settings.pool is None or own.is_whole() or not (key := copy_key(file)):
        return own
    try:
        copies = CopyStore(settings)
        copy = copies.find(key)
    except NotOffloadableError as error:
        return Route(own.parquet, error) if isinstance(own.placement, NotOnCephError) else own
    if copy is None or (copy.truncates_nanoseconds and reads_nanoseconds):
        return own
    parquet = ParquetFile(file.location, copy.footer, copy.checksums)
    # Results take their layout from the file's writer, whichever side reads it.
    parquet.written_schema = own.parquet.written_schema
    parquet.schema_key += own.parquet.schema_key
    return Route(parquet, copies.placement(key, copy), is_copy=True)


def route_in_place(file: StoredFile, settings: Settings) -> Route:
    parquet = open_parquet_file(file)
    try:
        placement = placement_of(file, settings)
    except NotOffloadableError as error:
        return Route(parquet, error.with_traceback(None))
    if parquet.native.object_size is None:
        unaligned = NotOffloadableError(
            "the file is not aligned to Ceph's objects", RESTRIPE_REMEDY
        )
        return Route(parquet, unaligned)
    return Route(parquet, placement)


class OpenFile:
    """A file of a running scan."""

    def __init__(
        self, file: LiveFile, stored: StoredFile, binder: Binder, settings: Settings
    ) -> None:
        self.stored = stored
        if settings.mode == "never":
            self.route = Route(
                open_parquet_file(stored), NotOffloadableError("offload.mode is never")
            )
        else:
            self.route = route_of(stored, settings, binder.reads_nanoseconds)
        original = open_parquet_file(stored) if self.route.is_copy else self.route.parquet
        deletes = file.task.load_deletes() if file.task.load_deletes else Deletes()
        self._original = FilePlan(file, deletes, original, binder)
        self._routed = (
            FilePlan(file, deletes, self.route.parquet, binder)
            if self.route.is_copy
            else self._original
        )
        self.is_regrouped = self.route.parquet.row_groups != original.row_groups
        """The copy has smaller row groups than the file, so one of them is costly to read here."""

    def ignore_copy(self) -> None:
        """Read the file in the client, by its own row groups."""
        cheaper = CheaperHereError("most of the file is wanted")
        self.route, self._routed = Route(self._original.parquet, cheaper), self._original
        self.is_regrouped = False

    def task_for(self, group: RowGroup) -> RowGroupTask | None:
        """Return the task for a row group of the route, or None if it is pruned."""
        return self._routed.row_group_task(group)

    def read_here(
        self, task: RowGroupTask, first_row: int, limit: int | None, received: list[int]
    ) -> Iterator[pa.RecordBatch]:
        """Scan a task from its `first_row` on, in the file itself, appending to `received` the
        size of each read."""

        def read(offset: int, length: int) -> bytes:
            received.append(length)
            return self.stored.read(offset, length)

        start, end = task.group.first_row + first_row, task.group.first_row + task.group.row_count
        for part in self._parts(task, start, end):
            offset = part.group.first_row
            end_row = min(end - offset, part.group.row_count)
            with decoding(self.stored.location):
                for batch in part.kernel.run(
                    read, first_row=max(start - offset, 0), end_row=end_row, limit=limit
                ):
                    yield pa.record_batch(batch)

    def _parts(self, task: RowGroupTask, start: int, end: int) -> list[RowGroupTask]:
        if not self.route.is_copy:
            return [task]
        groups = self._original.parquet.row_groups
        overlapping = (g for g in groups if g.first_row < end and start < g.first_row + g.row_count)
        return [part for group in overlapping if (part := self._original.row_group_task(group))]
