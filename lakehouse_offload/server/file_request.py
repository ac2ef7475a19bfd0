"""One request to scan a file: its jobs run in parallel, and their replies leave in order."""

import logging
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Executor, Future, wait
from contextlib import suppress
from typing import Any

from lakehouse_offload.errors import NotOffloadableError, OutOfRangeError
from lakehouse_offload.scan.run.server_protocol import HEARTBEAT_SECONDS, Fields
from lakehouse_offload.scan.run.servers import UnavailableError
from lakehouse_offload.server.metrics import ROW_GROUPS
from lakehouse_offload.server.pool import WorkerPool
from lakehouse_offload.server.supply import Supply

_log = logging.getLogger(__package__)

# Partial results are merged when there is this much of them, decoded, and sent if half remains.
_MERGED_BYTES = 16 << 20
# Smaller replies are mostly metadata, and say nothing of how many rows match.
_TELLING_BYTES = 1 << 20
_MOST_OF_STORED = 0.8
_SUMS = ("rows", "pruned", "cpu_seconds", "decoded_bytes")
_PLACES = ("cache", "gateway", "osd")

Reply = tuple[Fields, bytes]


class FileRequest:
    def __init__(
        self,
        supply: Supply,
        pool: WorkerPool,
        threads: Executor,
        window: Callable[[], int],
        hold: Callable[[int], None],
    ) -> None:
        """`window` says how many jobs the request may have under way. `hold` is told of the bytes
        of each reply as it comes and as it goes, and raises if there is no room."""
        self._supply, self._pool, self._threads, self._window = supply, pool, threads, window
        self._hold = hold
        self._ahead: deque[Future[Reply]] = deque()

    def replies(self, insists: bool, only_plans: bool) -> Iterator[Reply]:
        job = {"job": "plan", "may_decline": not insists, "may_count": not only_plans}
        plan, body = yield from _awaited(self._start(job))
        if plan["declines"]:
            yield {"status": "direct"}, b""
            return
        if only_plans:
            plan["groups"] = [[*group, ""] for job in plan["jobs"] for group in job]
            plan["jobs"], plan["rows"], body = [], 0, b""
        # The plan leaves with the first rows, because the client opens its next file when it does.
        held = [(plan, body)]
        sent = stored = rows = 0
        status = "done"
        for fields, body in self._scanned(plan):
            if "status" in fields:
                yield fields, body
                continue
            held.append((fields, body))
            rows += fields["rows"]
            for _, stored_bytes, place in fields["groups"]:
                stored += stored_bytes
                ROW_GROUPS.labels(_PLACES[_PLACES.index(place)]).inc()
            if plan["merges"] and _decoded_bytes(held) >= _MERGED_BYTES:
                held = [(yield from self._merged(held))]
            if not plan["merges"] or (len(held) == 1 and 2 * _decoded_bytes(held) >= _MERGED_BYTES):
                sent += len(held[-1][1])
                yield (reply := _joined(held))
                self._hold(-len(reply[1]))
                held = []
            if plan["limit"] is not None and rows >= plan["limit"]:
                break
            is_costly = sent > max(_TELLING_BYTES, _MOST_OF_STORED * stored)
            if is_costly and not (insists or fields["rest"]):
                status = "direct"
                break
        if held:
            yield (yield from self._merged(held))
        yield {"status": status}, b""

    def stop(self) -> None:
        """Let go of the replies that wait. Jobs that are under way end at their next read."""
        self._supply.failure = UnavailableError("a server gave up waiting for its caller")

        def let_go(job: Future[Reply]) -> None:
            if not job.exception():
                self._hold(-len(job.result()[1]))

        with suppress(IndexError):
            while True:
                self._ahead.pop().add_done_callback(let_go)

    def _scanned(self, plan: Fields) -> Iterator[Reply]:
        waiting = deque([[number for number, _ in job], 0] for job in plan["jobs"])
        seed, finished = b"", 0
        starts_slowly = plan["seeds"] or plan["limit"] is not None
        while waiting or self._ahead:
            window = 1 if starts_slowly and not finished else self._window()
            while waiting and len(self._ahead) < window:
                self._ahead.append(self._start({"job": "scan", "rows": waiting.popleft()}, seed))
            try:
                first = self._ahead.popleft()
            except IndexError:
                break
            fields, body = yield from _awaited(first)
            if fields["rest"]:
                self._ahead.appendleft(self._start({"job": "scan", "rows": fields["rest"]}, seed))
            if plan["seeds"] and not finished and len(body) <= _TELLING_BYTES:
                seed = body
            finished += 1
            yield fields, body
        if self._supply.failure:
            raise self._supply.failure

    def _merged(self, replies: list[Reply]) -> Generator[Reply, None, Reply]:
        fields, body = _joined(replies)
        if sum(bool(one) for _, one in replies) > 1 or (len(fields["groups"]) > 1 and body):
            # The client merges anyway, so partials that cannot be merged here are sent as they are.
            merge, merged = yield from _awaited(self._start({"job": "merge"}, body, may_fail=True))
            if "error" not in merge:
                fields |= {"rows": merge["rows"], "decoded_bytes": merge["decoded_bytes"]}
                fields["cpu_seconds"] += merge["cpu_seconds"]
                self._hold(-len(body))
                body = merged
        return fields, body

    def _start(self, job: Fields, body: bytes = b"", may_fail: bool = False) -> Future[Reply]:
        return self._threads.submit(self._run, job, body, may_fail)

    def _run(self, job: Fields, body: bytes, may_fail: bool) -> Reply:
        supply, fields = self._supply, dict[str, Any]()
        try:
            with self._pool.worker(supply.file.caller) as worker:
                if not supply.failure:
                    job = {**job, "request": supply.number}
                    fields, body, _ = worker.run(job, body, supply.answer)
        except NotOffloadableError:
            _log.warning("a worker was lost while it scanned %a", supply.file.location)
            raise
        if supply.failure:
            raise supply.failure
        if "error" in fields and not may_fail:
            if job["job"] == "scan" and fields["error"] in ("OutOfRangeError", "RangeError"):
                raise OutOfRangeError(f"{fields['detail']!s:.300}")
            _log.warning("cannot scan %a: %.300a", supply.file.location, fields["detail"])
            if fields["error"] == "UnsupportedError":
                raise UnavailableError("a server does not support the scan", "see the server's log")
            raise NotOffloadableError("a server could not scan the file", "see the server's log")
        self._hold(len(body))
        return fields, body


def _awaited(future: Future[Reply]) -> Generator[Reply, None, Reply]:
    while not wait([future], HEARTBEAT_SECONDS).done:
        yield {"status": "waiting"}, b""
    return future.result()


def _joined(replies: list[Reply]) -> Reply:
    fields: Fields = {name: sum(one[name] for one, _ in replies) for name in _SUMS}
    for name in ("ranges", "groups"):
        fields[name] = [item for one, _ in replies for item in one[name]]
    return fields | {"status": "more"}, b"".join(body for _, body in replies)


def _decoded_bytes(replies: list[Reply]) -> int:
    return sum(fields["decoded_bytes"] for fields, _ in replies)
