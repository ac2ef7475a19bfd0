"""What an operator allows a server, and how its callers share that."""

import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from lakehouse_offload.scan.run.policy import usable_cores
from lakehouse_offload.scan.run.servers import UnavailableError

# A caller who has taken no reply for this long gives up its place to one who needs it.
_STALLED_SECONDS = 30


@dataclass(frozen=True)
class Limits:
    workers: int = field(default_factory=lambda: 2 * usable_cores())
    """More than there are processors, because a worker waits while the gateway reads."""
    worker_bytes: int = 1 << 30
    cache_bytes: int = 1 << 30
    requests: int = 128
    request_bytes: int = 64 << 20


@dataclass(eq=False)
class Place:
    """One request's right to run."""

    size_bytes: int
    caller: str | None = None
    """None until the gateway has accepted its signature."""
    stalled_since: float | None = None
    evict: Callable[[], None] = lambda: None


class Admission:
    """Refuses at once what would pass a limit. A refusal has no remedy: trying again is enough."""

    def __init__(self, limits: Limits) -> None:
        self.is_draining = False
        self._limits = limits
        self._places: set[Place] = set()
        self._changed = threading.Condition()

    def __len__(self) -> int:
        return len(self._places)

    def enter(self, size_bytes: int) -> Place:
        with self._changed:
            if self.is_draining:
                raise UnavailableError("a server is stopping", "wait until it has restarted")
            self._evict_stalled()
            held = size_bytes + sum(place.size_bytes for place in self._places)
            if len(self) >= self._limits.requests or held > 4 * self._limits.request_bytes:
                raise UnavailableError("the servers were busy")
            self._places.add(place := Place(size_bytes))
            return place

    def identify(self, place: Place, caller: str) -> None:
        """Callers divide three quarters of the places evenly, so a newcomer always finds one."""
        with self._changed:
            held = Counter(other.caller for other in self._places if other.caller is not None)
            share = 3 * self._limits.requests // 4 // len({*held, caller})
            if held[caller] >= max(share, 1):
                raise UnavailableError("the servers were busy")
            place.caller = caller

    def leave(self, place: Place) -> None:
        with self._changed:
            self._places.discard(place)
            self._changed.notify_all()

    def drain(self, seconds: float) -> bool:
        """Admit no more, and tell whether all that were running ended in time."""
        with self._changed:
            self.is_draining = True
            return self._changed.wait_for(lambda: not self._places, seconds)

    def _evict_stalled(self) -> None:
        long_ago = time.monotonic() - _STALLED_SECONDS
        for place in list(self._places):
            if (since := place.stalled_since) is not None and since < long_ago:
                self._places.discard(place)
                place.evict()
