"""Scans one row group: on the storage side if that is possible and pays, else in the client."""

import errno
import threading
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import pyarrow as pa

from lakehouse_offload.ceph.connection import CephError, connect
from lakehouse_offload.ceph.scan_call import Answer, BusyError, call_scan
from lakehouse_offload.errors import NotOffloadableError, NotOnCephError, OffloadWarning
from lakehouse_offload.placement.extent import COPY_REMEDY, Extent
from lakehouse_offload.scan.planning import RowGroupTask
from lakehouse_offload.scan.policy import Policy
from lakehouse_offload.scan.profiling import Decision, Recorder
from lakehouse_offload.scan.routing import CheaperHereError, OpenFile
from lakehouse_offload.scan.source import Source

_REPLY_BYTES = 8 << 20
_FIRST_RETRY_SECONDS = 0.002
_LONGEST_RETRY_SECONDS = 0.1
# How long `auto` waits for a busy OSD before it takes the work back.
_BUSY_PATIENCE_SECONDS = 0.25
# Each timeout costs the whole of `offload.timeout`, so a scan stops calling after a few.
_MAX_TIMEOUTS = 3


@dataclass
class _Progress:
    next_row: int = 0
    rows: int = 0
    received: list[int] = field(default_factory=list)
    storage_cpu_seconds: float = 0.0
    refusal: NotOffloadableError | None = None


class RowGroupRunner:
    """The state that the row groups of one scan share. Any thread may call it."""

    def __init__(self, source: Source, limit: int | None, recorder: Recorder) -> None:
        self.policy = Policy(limit)
        self.stopped = threading.Event()
        self._name = source.name
        self._settings = source.settings
        self._limit = limit
        self._recorder = recorder
        self._calls = threading.BoundedSemaphore(self._settings.window)
        self._timeouts: list[CephError] = []
        self._obstacles: Counter[str] = Counter()
        self._any_offloaded = False

    def batches(self, file: OpenFile, task: RowGroupTask) -> Iterator[pa.RecordBatch]:
        progress = _Progress()
        started = time.perf_counter()
        try:
            for batch in self._scan(file, task, progress):
                progress.rows += batch.num_rows
                yield batch
        except GeneratorExit:
            self._record(file, task, progress, time.perf_counter() - started)
            raise
        self.policy.observe(task, progress.rows)
        self._record(file, task, progress, time.perf_counter() - started)

    def predict(self, file: OpenFile, task: RowGroupTask) -> None:
        """Record the decision for a row group without reading it."""
        progress = _Progress()
        try:
            self._choose(file, task)
        except NotOffloadableError as refusal:
            progress.refusal = refusal
        self._record(file, task, progress, 0.0)

    def warn_if_unaided(self) -> None:
        """Say once what stood in the way, if data on Ceph was scanned with no help from it."""
        if self._obstacles and not self._any_offloaded and self._settings.mode == "auto":
            ((obstacle, _),) = self._obstacles.most_common(1)
            message = f"{self._name} was read in the client, not offloaded: {obstacle}"
            warnings.warn(message, OffloadWarning, stacklevel=2)

    def _scan(
        self, file: OpenFile, task: RowGroupTask, progress: _Progress
    ) -> Iterator[pa.RecordBatch]:
        try:
            yield from self._offload(self._choose(file, task), task, progress)
            return
        except NotOffloadableError as refusal:
            if self._settings.mode == "always":
                where = f"row group {task.group.index} of {file.stored.location}"
                problem = (
                    f"offload.mode is always, but {where} cannot be offloaded: {refusal.reason}"
                )
                raise NotOffloadableError(problem, self._remedy(refusal)) from refusal
            progress.refusal = refusal.with_traceback(None)
        if not self.stopped.is_set():
            yield from file.read_here(
                task, progress.next_row, self._rows_left(progress), progress.received
            )

    def _choose(self, file: OpenFile, task: RowGroupTask) -> Extent:
        extent = file.route.locate(task.group)
        if (
            self._settings.mode == "auto"
            and not file.is_regrouped
            and not self.policy.prefers_offload(task)
        ):
            raise CheaperHereError("most of the row group is wanted")
        return extent

    def _offload(
        self, extent: Extent, task: RowGroupTask, progress: _Progress
    ) -> Iterator[pa.RecordBatch]:
        while self._rows_left(progress) != 0:
            request = task.kernel.encode(
                shift=extent.object_offset - extent.file_offset,
                first_row=progress.next_row,
                limit=self._rows_left(progress),
                max_reply_bytes=_REPLY_BYTES,
                compression="Lz4",
            )
            answer = self._call(extent, request)
            progress.received.append(answer.size_bytes)
            progress.storage_cpu_seconds += answer.cpu_seconds
            yield from answer.batches
            if answer.next_row is None:
                return
            progress.next_row = answer.next_row

    def _call(self, extent: Extent, request: bytes) -> Answer:
        insisting = self._settings.mode == "always"
        patience = self._settings.timeout_seconds if insisting else _BUSY_PATIENCE_SECONDS
        pause = _FIRST_RETRY_SECONDS
        with self._calls:
            give_up_at = time.monotonic() + patience
            while len(self._timeouts) < _MAX_TIMEOUTS:
                try:
                    return call_scan(connect(self._settings), extent.object, request)
                except BusyError:
                    if time.monotonic() > give_up_at or self.stopped.wait(pause):
                        raise
                    pause = min(2 * pause, _LONGEST_RETRY_SECONDS)
                except CephError as error:
                    if error.errno == errno.ETIMEDOUT:
                        self._timeouts.append(error)
                    raise
        raise NotOffloadableError(self._timeouts[0].reason, self._timeouts[0].remedy)

    def _rows_left(self, progress: _Progress) -> int | None:
        return None if self._limit is None else self._limit - progress.rows

    def _remedy(self, refusal: NotOffloadableError) -> str:
        remedy = refusal.remedy or (COPY_REMEDY if isinstance(refusal, NotOnCephError) else "")
        return remedy.replace("{table}", self._name)

    def _record(
        self, file: OpenFile, task: RowGroupTask, progress: _Progress, seconds: float
    ) -> None:
        refusal = progress.refusal
        remedy = self._remedy(refusal) if refusal else ""
        if refusal is None:
            self._any_offloaded = True
        elif not isinstance(refusal, NotOnCephError | CheaperHereError | BusyError):
            self._obstacles[str(NotOffloadableError(refusal.reason, remedy))] += 1
        decision = Decision(
            location=file.stored.location,
            row_group=task.group.index,
            side="local" if refusal else "offloaded",
            reason=refusal.reason if refusal else "in a copy" if file.route.is_copy else "in place",
            remedy=remedy,
            stored_bytes=task.kernel.stored_bytes,
            bytes_received=sum(progress.received),
            rows=progress.rows,
            seconds=seconds,
            storage_cpu_seconds=progress.storage_cpu_seconds,
        )
        self._recorder.decided(decision)
