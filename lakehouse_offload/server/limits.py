"""What an operator allows a server, and how its callers share that."""

import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from lakehouse_offload.scan.run.policy import usable_cores
from lakehouse_offload.scan.run.servers import UnavailableError

# A caller who has taken no reply for this long gives up its place to one who needs it.
_STALLED_SECONDS = 30
_SHARED = 0.75
# The share of the memory that one caller may leave in streams that lost their places.
_UNREAD = 0.25
# Small replies are what the server is for, and are never thrown away.
_UNCHECKED_BYTES = 64 << 10


@dataclass(frozen=True)
class Limits:
    workers: int = field(default_factory=lambda: 2 * usable_cores())
    """More than there are processors, because a worker waits while the gateway reads."""
    worker_bytes: int = 1 << 30
    cache_bytes: int = 1 << 30
    requests: int = 512
    request_bytes: int = 64 << 20
    buffer_bytes: int = 1 << 30
    """For running requests, and replies that their callers have yet to take."""


@dataclass(eq=False)
class Place:
    """One request's right to run."""

    size_bytes: int
    caller: str | None = None
    """None until the gateway has accepted its signature: no caller may use another's share."""
    stalled_since: float | None = None
    evict: Callable[[], None] = lambda: None


class Admission:
    """Refuses at once what would pass a limit.

    Callers divide three quarters of the places and of the memory evenly, so a newcomer finds room.
    """

    def __init__(self, limits: Limits) -> None:
        self.is_draining = False
        self._limits = limits
        self._places: set[Place] = set()
        self._evicted: set[Place] = set()
        """Flight cannot end a stream, so these keep their request and a reply in memory."""
        self._changed = threading.Condition()

    def __len__(self) -> int:
        return len(self._places)

    def enter(self, size_bytes: int) -> Place:
        with self._changed:
            if self.is_draining:
                raise UnavailableError("a server is stopping", "wait until it has restarted")
            self._evict_stalled()
            if len(self) >= self._limits.requests or not self._has_room(size_bytes):
                raise _busy()
            self._places.add(place := Place(size_bytes))
            return place

    def require_share(self, caller: str) -> None:
        with self._changed:
            places, callers = self._places_of(caller)
            if len(places) >= max(int(_SHARED * self._limits.requests / callers), 1):
                raise _busy()
            unread = _bytes_of(place for place in self._evicted if place.caller == caller)
            if unread > _UNREAD * self._limits.buffer_bytes:
                raise _busy()

    def identify(self, place: Place, caller: str) -> None:
        with self._changed:
            self.require_share(caller)
            if place.size_bytes > _UNCHECKED_BYTES and self._is_over_share(caller):
                raise _busy()
            place.caller = caller

    def hold(self, place: Place, size_bytes: int) -> None:
        """Account for a reply, or with a negative size for one that has left."""
        with self._changed:
            if size_bytes > _UNCHECKED_BYTES and (
                self._is_over_share(place.caller) or not self._has_room(size_bytes)
            ):
                raise _busy()
            place.size_bytes += size_bytes

    def leave(self, place: Place) -> None:
        with self._changed:
            self._places.discard(place)
            self._evicted.discard(place)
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
                self._evicted.add(place)
                place.evict()

    def _has_room(self, size_bytes: int) -> bool:
        return _bytes_of(self._places | self._evicted) + size_bytes <= self._limits.buffer_bytes

    def _is_over_share(self, caller: str | None) -> bool:
        places, callers = self._places_of(caller)
        return _bytes_of(places) > _SHARED * self._limits.buffer_bytes / callers

    def _places_of(self, caller: str | None) -> tuple[list[Place], int]:
        """Return them with the number of callers."""
        callers = {place.caller for place in self._places if place.caller is not None} | {caller}
        return [place for place in self._places if place.caller == caller], len(callers)


def _bytes_of(places: Iterable[Place]) -> int:
    return sum(place.size_bytes for place in places)


def _busy() -> UnavailableError:
    """It has no remedy, which tells the client that trying again is enough."""
    return UnavailableError("the servers were busy")
