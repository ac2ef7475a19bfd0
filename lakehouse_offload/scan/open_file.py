"""A file of a running scan: its row groups' tasks, and how to run one in the client."""

from collections.abc import Iterator

import pyarrow as pa

from lakehouse_offload.errors import NotOffloadableError
from lakehouse_offload.scan.footer import RowGroup, decoding, open_parquet_file
from lakehouse_offload.scan.indexes import Read, narrowed
from lakehouse_offload.scan.planning import Binder, FilePlan, LiveFile, RowGroupTask
from lakehouse_offload.scan.routing import Route, route_of
from lakehouse_offload.scan.source import Deletes
from lakehouse_offload.settings import Settings
from lakehouse_offload.storage.files import StoredFile


class OpenFile:
    def __init__(
        self, file: LiveFile, stored: StoredFile, binder: Binder, settings: Settings
    ) -> None:
        self.stored = stored
        if settings.mode == "never":
            never = NotOffloadableError("offload.mode is never")
            self.route = Route(open_parquet_file(stored), never)
        else:
            self.route = route_of(stored, settings, binder.reads_nanoseconds)
        deletes = file.task.load_deletes() if file.task.load_deletes else Deletes()
        self.plan = self._original = FilePlan(file, deletes, self.route.parquet, binder)
        if self.route.is_copy:
            self._original = FilePlan(file, deletes, open_parquet_file(stored), binder)

    def task_for(self, group: RowGroup) -> RowGroupTask | None:
        """Return the task for a row group of the route, or None if it is pruned."""
        return self.plan.row_group_task(group)

    def narrow(self, task: RowGroupTask, read: Read) -> RowGroupTask | None:
        """Apply the file's indexes. They describe a copy only if it is verbatim."""
        is_rewritten = self.route.is_copy and self.route.parquet.native.object_size
        return task if is_rewritten else narrowed(task, self.plan, read)

    def scan_here(
        self, task: RowGroupTask, first_row: int, limit: int | None, read: Read
    ) -> Iterator[pa.RecordBatch]:
        """Scan a task from its `first_row` on, in the file itself, whose bytes `read` gives."""
        start, end = task.group.first_row + first_row, task.group.first_row + task.group.row_count
        with decoding(self.stored.location):
            for part in self._parts(task, start, end):
                offset = part.group.first_row
                first, last = max(start - offset, 0), min(end - offset, part.group.row_count)
                yield from map(
                    pa.record_batch,
                    part.kernel.run(read, first_row=first, end_row=last, limit=limit),
                )

    def _parts(self, task: RowGroupTask, start: int, end: int) -> list[RowGroupTask]:
        """A copy may have other row groups than its file."""
        if not self.route.is_copy:
            return [task]
        groups = self._original.parquet.row_groups
        overlapping = (g for g in groups if g.first_row < end and start < g.first_row + g.row_count)
        return [part for group in overlapping if (part := self._original.row_group_task(group))]
