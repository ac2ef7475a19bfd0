"""Schedules one scan's calls to the OSDs: how many are in flight, and which OSDs get none.

Objects are spread evenly, so the window is sized for the cluster, and each OSD turns away what its
workers cannot take. Asking the monitors which OSD holds an object costs as much as a call, so that
is done only once some OSD has stopped answering.
"""

import errno
import threading
import time
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import Any, TypeVar

from lakehouse_offload.ceph.connection import CephError, Connection, connect
from lakehouse_offload.ceph.objects import ObjectName
from lakehouse_offload.ceph.scan_call import Answer, call_scan
from lakehouse_offload.placement.extent import Extent
from lakehouse_offload.settings import DEFAULT_WINDOW, MAX_WINDOW, Settings

Result = TypeVar("Result")

# One to work on, and one that is on its way.
_CALLS_PER_OSD = 2
_FIRST_RETRY_SECONDS = 0.002
_LONGEST_RETRY_SECONDS = 0.05
# If so many OSDs are silent and none has answered, the fault is on the way to all of them.
_SILENT_OSDS = 3


class OsdScheduler:
    def __init__(self, settings: Settings) -> None:
        self.stopped = threading.Event()
        self.window = 0
        self._settings = settings
        self._connection: Connection | None = None
        self._lock = threading.Lock()
        self._slots: SimpleQueue[None] = SimpleQueue()
        self._widen(settings.window or DEFAULT_WINDOW)
        self._is_sized = settings.window is not None
        self._answers = 0
        self._call_seconds = 0.0
        self._set_aside: dict[int | None, CephError] = {}
        """OSDs that timed out. None stands for all that the monitors would not name."""

    def scan(self, extent: Extent, request: bytes, likely_bytes: float) -> Answer:
        answer = self._send(call_scan, extent.object, request, likely_bytes)
        self._call_seconds = answer.cpu_seconds
        return answer

    def pauses(self, patience_seconds: float) -> Iterator[bool]:
        """Each step waits for a busy OSD, longer than the last, until patience runs out."""
        # A worker is unlikely to come free in less time than a call takes.
        pause = min(max(self._call_seconds, _FIRST_RETRY_SECONDS), _LONGEST_RETRY_SECONDS)
        give_up_at = time.monotonic() + patience_seconds
        while time.monotonic() < give_up_at and not self.stopped.wait(pause):
            yield True
            pause = min(2 * pause, _LONGEST_RETRY_SECONDS)

    def read(self, extent: Extent, offset: int, length: int) -> bytes:
        """Read at a file offset straight from the object, which costs half of what a mount or a
        gateway does. The bytes are unproven until the kernel has checked them."""
        return self._send(Connection.read, extent.object, offset + extent.shift, length)

    def _send(self, operation: Callable[..., Result], target: ObjectName, *given: Any) -> Result:
        connection = self._connection = self._connection or connect(self._settings)
        self._slots.get()
        try:
            if self._set_aside:
                self._require_answering(connection, target)
            try:
                result = operation(connection, target, *given)
            except CephError as error:
                if error.errno == errno.ETIMEDOUT:
                    self._set_aside[connection.osd_of(target)] = error.anew()
                raise
        finally:
            self._slots.put(None)
        self._answers += 1
        # A scan that fits the first window need not ask the monitors anything.
        if not self._is_sized and self._answers >= DEFAULT_WINDOW:
            self._is_sized = True
            self._widen(min(_CALLS_PER_OSD * connection.osd_count(), MAX_WINDOW))
        return result

    def _require_answering(self, connection: Connection, target: ObjectName) -> None:
        if not self._answers and len(self._set_aside) >= _SILENT_OSDS:
            raise next(iter(self._set_aside.copy().values())).anew()
        if timeout := self._set_aside.get(connection.osd_of(target)):
            raise timeout.anew()

    def _widen(self, window: int) -> None:
        with self._lock:
            while self.window < window:
                self.window += 1
                self._slots.put(None)
