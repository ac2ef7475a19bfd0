"""A file of a running scan: its row groups' tasks, and how to run one in the client."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import pyarrow as pa
from pyroaring import BitMap64

from lakehouse_offload.errors import NotOffloadableError
from lakehouse_offload.model.source import Deletes
from lakehouse_offload.scan.plan.footer import ParquetFile, RowGroup, decoding, open_parquet_file
from lakehouse_offload.scan.plan.indexes import Read, narrowed
from lakehouse_offload.scan.plan.planning import Binder, FilePlan, LiveFile, RowGroupTask
from lakehouse_offload.scan.plan.routing import Route, route_of
from lakehouse_offload.settings import Settings
from lakehouse_offload.storage.files import StoredFile


class OpenFile:
    def __init__(
        self, file: LiveFile, stored: StoredFile, binder: Binder, settings: Settings
    ) -> None:
        self.stored = stored
        self.in_table = file.task.in_table
        self.is_held = file.task.held is not None
        if settings.mode == "never" or self.is_held:
            never = NotOffloadableError("offload.mode is never")
            self.route = Route(open_parquet_file(stored), never)
        else:
            self.route = route_of(stored, settings, binder.reads_nanoseconds)
        deletes = file.task.load_deletes() if file.task.load_deletes else Deletes()
        self.row_groups = self.route.parquet.row_groups
        if file.task.share != (0, 1):
            # Cut by the file's own groups: other processes may or may not find a copy of it.
            rows = _rows_of_share(open_parquet_file(stored), *file.task.share)
            self.row_groups = [group for group in self.row_groups if _overlaps(group, rows)]
            deletes = _without_overhang(deletes, self.row_groups, rows)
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
        overlapping = (group for group in groups if _overlaps(group, range(start, end)))
        return [part for group in overlapping if (part := self._original.row_group_task(group))]


def _rows_of_share(parquet: ParquetFile, number: int, count: int) -> range:
    starts = [*(group.first_row for group in parquet.row_groups), parquet.row_count]
    groups = len(parquet.row_groups)
    return range(starts[groups * number // count], starts[groups * (number + 1) // count])


def _overlaps(group: RowGroup, rows: range) -> bool:
    return max(group.first_row, rows.start) < min(group.first_row + group.row_count, rows.stop)


def _without_overhang(deletes: Deletes, groups: Sequence[RowGroup], rows: range) -> Deletes:
    """Leave out the rows that a copy's first and last groups hold for other shares."""
    if not groups:
        return deletes
    positions = BitMap64(deletes.positions or ())
    positions.add_range(groups[0].first_row, rows.start)
    positions.add_range(rows.stop, groups[-1].first_row + groups[-1].row_count)
    return replace(deletes, positions=positions)
