"""What a client and a scan server say to each other, in a Flight ticket and its stream.

A message is a line of JSON and a body. Rows travel as the server's workers packed them, so that
the server itself parses nothing that came from a file.
"""

import json
import struct
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

VERSION = 1
HEALTH_ACTION = "health"
HEARTBEAT_SECONDS = 0.5

Fields = dict[str, Any]
"""A reply's `status` is one of these. After any but the first two, the stream ends.

- `waiting`: the server is alive.
- `more`: the body holds the whole result for the file's rows in `ranges`.
- `done`: every row has been accounted for.
- `direct`: the stored chunks are cheaper to send, so the client should read the rest itself.
- `unavailable`: this server will not go on, but another may.
- `refused`: no server will. `reason` and `remedy` say why.
- `overflow`: a value that the scan computes does not fit its type.
"""

_MAX_FIELDS_BYTES = 16 << 20
_SIZES = struct.Struct("<QQ")
_ZSTD = pa.Codec("zstd", 1)
_READ = pa.ipc.IpcReadOptions(use_threads=False)
_WRITE = pa.ipc.IpcWriteOptions(use_threads=False)


def encode_message(fields: Fields, body: bytes = b"") -> bytes:
    return b"%b\n%b" % (json.dumps(fields, separators=(",", ":")).encode(), body)


def decode_message(
    message: bytes, max_fields_bytes: int = _MAX_FIELDS_BYTES
) -> tuple[Fields, memoryview]:
    """Raise `ValueError` if it is malformed."""
    end = message.index(b"\n", 0, max_fields_bytes)
    if not isinstance(fields := json.loads(message[:end]), dict):
        raise ValueError("a message starts with a JSON object")
    return fields, memoryview(message)[end + 1 :]


def pack(batches: Iterable[pa.RecordBatch]) -> bytes:
    """Return some batches of one schema as a frame. A body is any number of frames."""
    if not (batches := list(batches)):
        return b""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batches[0].schema, options=_WRITE) as writer:
        for batch in batches:
            writer.write_batch(batch)
    stream = sink.getvalue()
    packed = _ZSTD.compress(stream)
    return b"".join([_SIZES.pack(packed.size, stream.size), packed])


def unpack(body: bytes | memoryview) -> Iterator[pa.RecordBatch]:
    reader = pa.BufferReader(pa.py_buffer(body))
    while sizes := reader.read(_SIZES.size):
        packed_bytes, stream_bytes = _SIZES.unpack(sizes)
        stream = _ZSTD.decompress(reader.read_buffer(packed_bytes), stream_bytes)
        yield from pa.ipc.open_stream(stream, options=_READ)
