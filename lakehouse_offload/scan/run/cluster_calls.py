"""What one scan asks of the OSDs: a bounded number of calls, and plain reads of objects."""

import errno
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from lakehouse_offload.ceph.connection import CephError, Connection, connect
from lakehouse_offload.ceph.scan_call import Answer, BusyError, call_scan
from lakehouse_offload.placement.extent import Extent
from lakehouse_offload.settings import Settings

_FIRST_RETRY_SECONDS = 0.002
_LONGEST_RETRY_SECONDS = 0.05
# Each timeout costs the whole of `offload.timeout`, so a scan stops asking after a few.
_MAX_TIMEOUTS = 3


class ClusterCalls:
    def __init__(self, settings: Settings) -> None:
        self.stopped = threading.Event()
        self._settings = settings
        self._connection: Connection | None = None
        self._window = threading.BoundedSemaphore(settings.window)
        self._timeouts: list[CephError] = []

    def scan(self, extent: Extent, request: bytes, patience_seconds: float) -> Answer:
        """Call the class, asking a busy OSD again until patience runs out."""
        pause = _FIRST_RETRY_SECONDS
        with self._slot() as connection:
            give_up_at = time.monotonic() + patience_seconds
            while True:
                try:
                    return call_scan(connection, extent.object, request)
                except BusyError:
                    if time.monotonic() > give_up_at or self.stopped.wait(pause):
                        raise
                    pause = min(2 * pause, _LONGEST_RETRY_SECONDS)

    def read(self, extent: Extent, offset: int, length: int) -> bytes:
        """Read at a file offset straight from the object, which costs half of what a mount or a
        gateway does. The bytes are unproven until the kernel has checked them."""
        with self._slot() as connection:
            return connection.read(extent.object, offset + extent.shift, length)

    @contextmanager
    def _slot(self) -> Iterator[Connection]:
        with self._window:
            if len(self._timeouts) >= _MAX_TIMEOUTS:
                raise self._timeouts[0].anew()
            self._connection = self._connection or connect(self._settings)
            try:
                yield self._connection
            except CephError as error:
                if error.errno == errno.ETIMEDOUT:
                    self._timeouts.append(error)
                raise
