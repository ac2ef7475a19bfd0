"""The process in which a server decodes callers' file scans, footers and pages.

It is confined as an OSD's worker is. It has no signature, no Ceph key and no socket but the one to
the server, which is its standard input. So a hostile file or request ends at most this process.
"""

import resource
import signal
import socket
import sys
import time

# Whatever a job may come to need is imported now, while files can still be opened.
import pyarrow.parquet  # noqa: F401
from cachetools import LRUCache

from lakehouse_offload import _native
from lakehouse_offload.scan.plan.conversions import legacy_zones
from lakehouse_offload.scan.run.server_protocol import Fields
from lakehouse_offload.server.channel import Channel
from lakehouse_offload.server.jobs import Jobs

_JOB_CPU_SECONDS = 30
_REMEMBERED_REQUESTS = 4
# A larger request counts as several, so that the next caller's job has the memory to itself.
_USUAL_REQUEST_BYTES = 8 << 20


def main(memory_mb: int) -> None:
    channel = Channel(socket.socket(fileno=sys.stdin.fileno()), memory_mb << 20)
    legacy_zones()
    # This bounds each file of the cache that it is given to fill.
    resource.setrlimit(resource.RLIMIT_FSIZE, (memory_mb << 20, memory_mb << 20))
    _native.confine(memory_mb)
    requests: LRUCache[tuple[int, bool], Jobs] = LRUCache(_REMEMBERED_REQUESTS, _weight)
    while True:
        job, body, _ = channel.receive()
        signal.setitimer(signal.ITIMER_PROF, _JOB_CPU_SECONDS)
        started = time.process_time()
        try:
            fields, body = _run(job, body, channel, requests)
        except (OSError, EOFError, MemoryError):
            raise  # A message may have been left half read.
        except Exception as error:
            fields, body = {"error": type(error).__name__, "detail": f"{error!s:.300}"}, b""
        channel.send(fields | {"cpu_seconds": time.process_time() - started}, body)


def _weight(jobs: Jobs) -> int:
    return min(jobs.size_bytes // _USUAL_REQUEST_BYTES + 1, _REMEMBERED_REQUESTS)


def _run(
    job: Fields, body: bytes, channel: Channel, requests: LRUCache[tuple[int, bool], Jobs]
) -> tuple[Fields, bytes]:
    if job["job"] == "ping":
        return {}, b""
    seed = body if job["job"] == "scan" else b""
    key = job["request"], bool(seed)
    if (jobs := requests.get(key)) is None:
        jobs = requests[key] = Jobs(channel, seed)
    if job["job"] == "plan":
        return jobs.plan(job["may_decline"], job["may_count"])
    return jobs.merge(body) if job["job"] == "merge" else jobs.scan(*job["rows"])


if __name__ == "__main__":
    main(int(sys.argv[1]))
