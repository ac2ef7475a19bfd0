"""Decompressed chunks and footers, bounded in bytes.

While there is room, everything is kept. After that a newcomer displaces only entries that have
lain unused since an earlier request asked for it. So what is read once evicts nothing, and a table
larger than the cache keeps one part of itself cached, where plain LRU would keep none. What nobody
has used for an hour gives way to anything.
"""

import fcntl
import math
import os
import resource
import threading
from collections import OrderedDict
from collections.abc import Hashable

from cachetools import LRUCache

from lakehouse_offload.server.metrics import CACHE_LOOKUPS

_PAGE_BYTES = 4096
_STALE_SECONDS = 3600
_NEVER = -math.inf, -math.inf
_REMEMBERED_MISSES = 1 << 16
_SEALS = fcntl.F_SEAL_WRITE | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_SEAL
_HITS, _MISSES = CACHE_LOOKUPS.labels("hit"), CACHE_LOOKUPS.labels("miss")


class SharedBytes:
    """A file in memory that one worker fills, and others then map. Each gets only those of the
    file that it is scanning. The memory is freed with its last reference or mapping."""

    descriptor = -1

    def __init__(self) -> None:
        self.descriptor = os.memfd_create("chunk", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)

    def seal(self) -> None:
        fcntl.fcntl(self.descriptor, fcntl.F_ADD_SEALS, _SEALS)

    def __len__(self) -> int:
        return os.fstat(self.descriptor).st_size

    def __del__(self) -> None:
        if self.descriptor >= 0:
            os.close(self.descriptor)


Value = SharedBytes | bytes


class Cache:
    """`now` is the monotonic time at which the request that asks began."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes, self.size_bytes = max_bytes, 0
        # Entries may take half of the descriptors.
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._max_entries = descriptors // 2
        self._entries: OrderedDict[Hashable, tuple[Value, int, float]] = OrderedDict()
        """With its weight, and when it was last used. The least recently used comes first."""
        self._missed: LRUCache[Hashable, tuple[float, float]] = LRUCache(_REMEMBERED_MISSES)
        """The last request that missed a key, and the one before it."""
        self._lock = threading.Lock()

    def get(self, key: Hashable, now: float) -> Value | None:
        with self._lock:
            if (entry := self._entries.pop(key, None)) is None:
                last, earlier = self._missed.get(key, _NEVER)
                self._missed[key] = (last, earlier) if last == now else (now, last)
                _MISSES.inc()
                return None
            self._entries[key] = entry[0], entry[1], max(now, entry[2])
            _HITS.inc()
            return entry[0]

    def would_keep(self, key: Hashable, size_bytes: int, now: float) -> bool:
        with self._lock:
            return self._victims(key, _weight(size_bytes), now) is not None

    def put(self, key: Hashable, value: Value, now: float) -> None:
        weight = _weight(len(value))
        with self._lock:
            if key in self._entries or (victims := self._victims(key, weight, now)) is None:
                return
            for victim in victims:
                self.size_bytes -= self._entries.pop(victim)[1]
            self._entries[key] = value, weight, now
            self.size_bytes += weight
            self._missed.pop(key, None)

    def _victims(self, key: Hashable, weight: int, now: float) -> list[Hashable] | None:
        """Return what would have to go to make room; None if it may not."""
        wanted_at = max(self._missed.get(key, _NEVER)[1], now - _STALE_SECONDS)
        lacking = self.size_bytes + weight - self.max_bytes
        victims: list[Hashable] = []
        for victim, (_, victim_weight, used_at) in self._entries.items():
            if lacking <= 0 and len(self._entries) - len(victims) < self._max_entries:
                break
            if used_at >= wanted_at:
                return None
            victims.append(victim)
            lacking -= victim_weight
        return victims if lacking <= 0 else None


def _weight(size_bytes: int) -> int:
    return (size_bytes // _PAGE_BYTES + 1) * _PAGE_BYTES
