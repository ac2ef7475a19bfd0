"""Runs work on threads ahead of its consumer, in order and within bounds.

A future for each row group would cost as much as the call to its OSD. So a thread takes one job
after another from a queue, and a consumer that collects everything sleeps through many of them.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_THREADS = 1024
# A stream submits one job at a time, and a thread that had left would have to be called back.
_IDLE_SECONDS = 0.05


class _Job(Generic[Item, Result]):
    __slots__ = ("error", "item", "result", "unfinished", "weight", "work")
    result: Result

    def __init__(self, work: Callable[[Item], Result], item: Item, weight: float) -> None:
        self.work, self.item, self.weight = work, item, weight
        self.error: list[BaseException] = []
        self.unfinished = threading.Lock()
        self.unfinished.acquire()

    def run(self) -> None:
        try:
            self.result = self.work(self.item)
        except BaseException as error:
            self.error.append(error)
        self.unfinished.release()

    def outcome(self) -> Result:
        with self.unfinished:
            if self.error:
                raise self.error.pop()
            return self.result


class Workers:
    """As many threads as `count()` says, each started when there is work for it."""

    def __init__(self, count: Callable[[], int]) -> None:
        self._count = count
        self._pool = ThreadPoolExecutor(_MOST_THREADS, "lakehouse-offload")
        # Re-entrant, because the collector may stop an abandoned scan on one of its own threads.
        self._lock = threading.RLock()
        self._queue: SimpleQueue[_Job[Any, Any] | None] = SimpleQueue()
        self._running, self._is_stopped = 0, False

    def run_ahead(
        self,
        work: Callable[[Item], Result],
        items: Iterable[Item],
        *,
        queued: int = 0,
        slow_start: bool = False,
        weigh: Callable[[Item], float] | None = None,
        max_weight: float = float("inf"),
    ) -> Iterator[Result]:
        """Yield `work(item)` for each item. Ahead of the consumer are a job for each thread and
        `queued` more, which beyond the first weigh at most `max_weight`.

        With `slow_start` it begins with one job, for a consumer that may need no more.
        """
        ahead: deque[_Job[Item, Result]] = deque()
        weight, taken = 0.0, 0

        def take() -> Result:
            nonlocal weight, taken
            if queued and not slow_start and ahead[0].unfinished.locked():
                with ahead[min(queued, len(ahead)) // 2].unfinished:
                    pass
            weight, taken = weight - ahead[0].weight, taken + 1
            return ahead.popleft().outcome()

        for item in items:
            job = _Job(work, item, weigh(item) if weigh else 0.0)
            while ahead and weight + job.weight > max_weight:
                yield take()
            ahead.append(job)
            weight += job.weight
            self._submit(job)
            while ahead and (
                len(ahead) >= self._count() + queued
                or (slow_start and len(ahead) > taken)
                or not ahead[0].unfinished.locked()
            ):
                yield take()
        while ahead:
            yield take()

    def stop(self) -> None:
        """Jobs that are running are not waited for: a frozen OSD must not hold up an interrupt."""
        with self._lock:
            self._is_stopped = True
            with suppress(Empty):
                while True:
                    self._queue.get_nowait()
            for _ in range(self._running):
                self._queue.put(None)
        self._pool.shutdown(wait=False)

    def _submit(self, job: _Job[Any, Any]) -> None:
        with self._lock:
            self._queue.put(job)
            self._add_thread(self._count())

    def _add_thread(self, most: int) -> None:
        if self._running < most and not self._queue.empty():
            self._pool.submit(self._work)
            self._running += 1

    def _work(self) -> None:
        while True:
            try:
                job = self._queue.get(timeout=_IDLE_SECONDS)
            except Empty:
                job = None
            is_idle = job is None
            if job and not self._is_stopped:
                job.run()
            # Its result must not outlive the consumer's use of it.
            del job
            with self._lock:
                most = self._count()
                if self._is_stopped or self._running > most or (is_idle and self._queue.empty()):
                    self._running -= 1
                    return
                if self._running < most:
                    # The pool refuses once Python is exiting, and then this thread goes on alone.
                    with suppress(RuntimeError):
                        self._add_thread(most)
