"""One call of the class's `scan` method, and what its reply means."""

import errno
import time
from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa

from lakehouse_offload import _native
from lakehouse_offload.ceph.connection import CephError, Connection
from lakehouse_offload.ceph.objects import ObjectName
from lakehouse_offload.errors import NotOffloadableError, OutOfRangeError

_UPGRADE = "install this release's class and worker (`lakehouse-offload class export DIR`)"
_REFUSALS = {
    "Disabled": ("offload is turned off on an OSD", "see its lakehouse-offload.conf"),
    "WrongVersion": ("an OSD speaks another protocol version", _UPGRADE),
    "Unsupported": ("an OSD's worker lacks an operation", _UPGRADE),
    "TooLarge": ("the call is past a limit of the OSDs", ""),
    "ShortObject": ("the object is shorter than the footer says", ""),
    "ChecksumMismatch": ("the object does not match its checksums", ""),
    "WorkerLost": ("an OSD's worker was lost", "see the OSD's log"),
    "Failed": ("an OSD could not decode the row group", ""),
}
REQUEST_TOO_LARGE = NotOffloadableError(f"{_REFUSALS['TooLarge'][0]} (the filter is too large)")
# The binding allocates the room for a reply in advance. Megabytes of it are mapped and unmapped for
# each call, which costs half as much as the call. A reply that does not fit is asked for again.
_LEAST_ROOM_BYTES = 64 << 10
_ROOM_TO_SPARE = 4
_ONE_THREAD = pa.ipc.IpcReadOptions(use_threads=False)


class BusyError(NotOffloadableError):
    """The OSD had no idle worker. The same call may succeed in a moment."""


class Answer(NamedTuple):
    batches: Sequence[pa.RecordBatch | _native.Exported]
    """A batch of a few rows is still native, so that it can be merged with others."""
    next_row: int | None
    """Where to continue, if the row group is not finished."""
    size_bytes: int
    seconds: float
    cpu_seconds: float


def call_scan(
    connection: Connection, target: ObjectName, request: bytes, likely_bytes: float
) -> Answer:
    """Raise `NotOffloadableError` for any reply but rows."""
    started = time.perf_counter()
    room = min(max(int(_ROOM_TO_SPARE * likely_bytes), _LEAST_ROOM_BYTES), _native.MAX_REPLY_BYTES)
    try:
        reply, data = call_worker(connection, target, request, room)
    except CephError as error:
        if error.errno != errno.ERANGE:
            raise
        reply, data = call_worker(connection, target, request)
    seconds = time.perf_counter() - started
    batches = [reply.few_rows] if reply.few_rows else []
    if not batches and reply.payload_offset < len(data):
        try:
            payload = pa.py_buffer(data).slice(reply.payload_offset)
            batches = list(pa.ipc.open_stream(payload, options=_ONE_THREAD))
        except (pa.ArrowException, OSError) as error:
            raise NotOffloadableError("an OSD's reply cannot be read", _UPGRADE) from error
    next_row = reply.next_row if reply.status == "More" else None
    return Answer(batches, next_row, len(data), seconds, reply.cpu_micros / 1e6)


def call_worker(
    connection: Connection,
    target: ObjectName,
    request: bytes,
    room_bytes: int = _native.MAX_REPLY_BYTES,
) -> tuple[_native.Reply, bytes]:
    """Return a reply that is no refusal, and the bytes within which its payload lies."""
    if len(request) > _native.MAX_REQUEST_BYTES:
        raise NotOffloadableError(REQUEST_TOO_LARGE.reason)
    data = connection.execute(target, "scan", request, room_bytes)
    try:
        reply = _native.Reply(data)
    except _native.NativeError as error:
        raise NotOffloadableError("an OSD's reply cannot be read", _UPGRADE) from error
    if (status := reply.status) == "Done":
        return reply, data
    if status == "Busy":
        raise BusyError("the OSD was busy")
    if status == "Overflow":
        raise OutOfRangeError(reply.message)
    if status in _REFUSALS:
        reason, remedy = _REFUSALS[status]
        message = f"{reason} ({reply.message})" if reply.message else reason
        raise NotOffloadableError(message, remedy)
    return reply, data
