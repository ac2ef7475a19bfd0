"""Scans one row group: on the storage side if that is possible and pays, else in the client."""

import time
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import pyarrow as pa

from lakehouse_offload import _native
from lakehouse_offload.ceph.scan_call import BusyError
from lakehouse_offload.errors import NotOffloadableError, NotOnCephError, OffloadWarning
from lakehouse_offload.model.source import Source
from lakehouse_offload.placement.extent import Extent, advice_for, remedy_of
from lakehouse_offload.scan.plan.footer import decoding
from lakehouse_offload.scan.plan.indexes import Read
from lakehouse_offload.scan.plan.open_file import OpenFile
from lakehouse_offload.scan.plan.planning import RowGroupTask
from lakehouse_offload.scan.profiling import Decision, Recorder
from lakehouse_offload.scan.run.cluster_calls import ClusterCalls
from lakehouse_offload.scan.run.policy import Policy, Way

_REPLY_BYTES = 8 << 20
# How long `auto` waits for a busy OSD when offloading clearly wins; else it does not wait at all.
_BUSY_PATIENCE_SECONDS = 0.25


class _CheaperHereError(NotOffloadableError):
    """Nothing is wrong: decoding the row group in the client is the better choice."""


@dataclass
class _Progress:
    next_row: int = 0
    rows: int = 0
    bytes_received: int = 0
    storage_cpu_seconds: float = 0.0
    refusal: NotOffloadableError | None = None


class RowGroupRunner:
    """The state that the row groups of one scan share. Any thread may call it."""

    def __init__(self, source: Source, limit: int | None, recorder: Recorder) -> None:
        self.policy = Policy(limit)
        self.calls = ClusterCalls(source.settings)
        self._name = source.name
        self._settings = source.settings
        self._insists = source.settings.mode == "always"
        self._limit = limit
        self._recorder = recorder
        self._obstacles: Counter[str] = Counter()
        self._any_offloaded = False
        self._may_read_objects = True

    def batches(self, file: OpenFile, whole: RowGroupTask) -> Iterator[pa.RecordBatch]:
        if file.is_held:
            for batch in file.scan_here(whole, 0, self._limit, file.stored.read):
                self._recorder.add(rows=batch.num_rows)
                yield batch
            return
        started = time.perf_counter()
        if not (task := self._narrowed(file, whole)):
            return
        progress = _Progress()
        try:
            for batch in self._scan(file, task, progress):
                progress.rows += batch.num_rows
                yield batch
        except GeneratorExit:
            self._record(file, task, progress, time.perf_counter() - started)
            raise
        self.policy.observe(task, progress.rows)
        self._record(file, task, progress, time.perf_counter() - started)

    def predict(self, file: OpenFile, whole: RowGroupTask) -> None:
        """Record the decision for a row group without reading it."""
        if not file.is_held and (task := self._narrowed(file, whole)):
            progress = _Progress()
            try:
                file.route.locate(task.group)
                self._choose(task)
            except NotOffloadableError as refusal:
                progress.refusal = refusal
            self._record(file, task, progress, 0.0)

    def warn_if_unaided(self) -> None:
        """Say once what stood in the way, if data on Ceph was scanned with no help from it."""
        if self._obstacles and not self._any_offloaded and self._settings.mode == "auto":
            ((obstacle, _),) = self._obstacles.most_common(1)
            message = f"{self._name} was read in the client, not offloaded: {obstacle}"
            warnings.warn(message, OffloadWarning, stacklevel=2)

    def _narrowed(self, file: OpenFile, whole: RowGroupTask) -> RowGroupTask | None:
        def read(offset: int, length: int) -> bytes:
            self._recorder.add(bytes_received=length)
            return file.stored.read(offset, length)

        if not (task := file.narrow(whole, read)):
            self._recorder.add(row_groups_pruned=1)
        return task

    def _scan(
        self, file: OpenFile, task: RowGroupTask, progress: _Progress
    ) -> Iterator[pa.RecordBatch]:
        extent = None
        try:
            extent = file.route.locate(task.group)
            if not self._insists and self.policy.wants_count(task):
                self.policy.observe(task, self._count(extent, task, progress))
            yield from self._offload(extent, self._choose(task), task, progress)
            return
        except NotOffloadableError as refusal:
            if self._insists:
                where = f"row group {task.group.index} of {file.stored.location}"
                problem = (
                    f"offload.mode is always, but {where} cannot be offloaded: {refusal.reason}"
                )
                raise NotOffloadableError(problem, self._remedy(file, refusal)) from refusal
            progress.refusal = refusal.with_traceback(None)
        if self.calls.stopped.is_set():
            return
        is_sound = isinstance(progress.refusal, _CheaperHereError | BusyError)
        if extent and is_sound and (batches := self._scan_object_here(extent, task, progress)):
            with decoding(file.stored.location):
                yield from map(pa.record_batch, batches)
        else:
            read = self._counting(file.stored.read, progress)
            yield from file.scan_here(task, progress.next_row, self._rows_left(progress), read)

    def _choose(self, task: RowGroupTask) -> Way:
        way = self.policy.choose(task, must_offload=self._insists)
        if way == "Chunks":
            raise _CheaperHereError("so many rows match that the stored chunks are cheaper to send")
        return way

    def _count(self, extent: Extent, task: RowGroupTask, progress: _Progress) -> int:
        counted = _Progress()
        counting = replace(task, kernel=task.kernel.counting())
        rows = sum(map(len, self._offload(extent, "Plain", counting, counted)))
        progress.bytes_received += counted.bytes_received
        progress.storage_cpu_seconds += counted.storage_cpu_seconds
        return rows

    def _offload(
        self, extent: Extent, way: Way, task: RowGroupTask, progress: _Progress
    ) -> Iterator[pa.RecordBatch]:
        patience = _BUSY_PATIENCE_SECONDS if self.policy.is_clear_win(task) else 0.0
        if self._insists:
            patience = self._settings.timeout_seconds
        while self._rows_left(progress) != 0:
            request = task.kernel.encode(
                shift=extent.shift,
                first_row=progress.next_row,
                limit=self._rows_left(progress),
                max_reply_bytes=_REPLY_BYTES,
                compression=way,
            )
            answer = self.calls.scan(extent, request, patience)
            progress.bytes_received += answer.size_bytes
            progress.storage_cpu_seconds += answer.cpu_seconds
            yield from answer.batches
            if answer.next_row is None:
                return
            progress.next_row = answer.next_row

    def _scan_object_here(
        self, extent: Extent, task: RowGroupTask, progress: _Progress
    ) -> Iterator[_native.Exported] | None:
        """Fetch and verify chunks from the object. None if the file must be read after all."""

        def read(offset: int, length: int) -> bytes:
            with self.policy.link.transferring(length):
                return self.calls.read(extent, offset, length)

        if self._may_read_objects:
            first_row, end_row = progress.next_row, task.group.row_count
            try:
                return task.kernel.run(
                    self._counting(read, progress),
                    first_row=first_row,
                    end_row=end_row,
                    limit=self._rows_left(progress),
                )
            except (NotOffloadableError, _native.NativeError):
                # Such as for a user who may call the class, but not read objects.
                self._may_read_objects = False
        return None

    @staticmethod
    def _counting(read: Read, progress: _Progress) -> Read:
        def counted(offset: int, length: int) -> bytes:
            data = read(offset, length)
            progress.bytes_received += len(data)
            return data

        return counted

    def _rows_left(self, progress: _Progress) -> int | None:
        return None if self._limit is None else self._limit - progress.rows

    def _remedy(self, file: OpenFile, refusal: NotOffloadableError) -> str:
        return advice_for(self._name, remedy_of(refusal), may_restripe=file.in_table)

    def _record(
        self, file: OpenFile, task: RowGroupTask, progress: _Progress, seconds: float
    ) -> None:
        refusal = progress.refusal
        remedy = self._remedy(file, refusal) if refusal else ""
        if refusal is None:
            self._any_offloaded = True
        elif not isinstance(refusal, NotOnCephError | _CheaperHereError | BusyError):
            self._obstacles[str(NotOffloadableError(refusal.reason, remedy))] += 1
        decision = Decision(
            location=file.stored.location,
            row_group=task.group.index,
            side="local" if refusal else "offloaded",
            reason=refusal.reason if refusal else "in a copy" if file.route.is_copy else "in place",
            remedy=remedy,
            stored_bytes=task.kernel.stored_bytes,
            bytes_received=progress.bytes_received,
            rows=progress.rows,
            seconds=seconds,
            storage_cpu_seconds=progress.storage_cpu_seconds,
        )
        self._recorder.decided(decision)
