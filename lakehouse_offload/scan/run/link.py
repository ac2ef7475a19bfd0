"""How fast bytes arrive from the cluster, judged by a scan's own reads."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_ASSUMED_SPEED = 10e9 / 8
# Smaller reads show latency, and the bursts that a shaper allows, rather than speed.
_TELLING_BYTES = 1 << 20


class Link:
    """Every rate seen is a lower bound on the link's speed, so the highest one stands."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._in_flight = 0
        self._changed_at = self._busy_seconds = 0.0
        self._bytes = 0
        self._fastest = 0.0

    def bytes_per_second(self) -> float:
        return self._fastest or _ASSUMED_SPEED

    @contextmanager
    def transferring(self, size: int) -> Iterator[None]:
        started = self._change(+1)
        try:
            yield
        finally:
            ended = self._change(-1)
        with self._lock:
            self._bytes += size
            if self._bytes >= _TELLING_BYTES:
                alone = size / (ended - started) if size >= _TELLING_BYTES else 0.0
                self._fastest = max(self._fastest, alone, self._bytes / self._busy_seconds)

    def _change(self, transfers: int) -> float:
        with self._lock:
            now = time.perf_counter()
            if self._in_flight:
                self._busy_seconds += now - self._changed_at
            self._changed_at = now
            self._in_flight += transfers
            return now
