"""Copies of data files in `offload.pool`, as they are stored.

A copy's key is a hash of its file's location, size and version, so a file that changes has none.
`KEY.N` holds row group N. `KEY.index` is written last, and says how to scan them; its omap names
the tables that want the copy. `table.HASH` lists in its omap the copies that one table wants.
"""

import errno
import hashlib
import json
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any

from lakehouse_offload.ceph.connection import CephError, connect
from lakehouse_offload.ceph.objects import ObjectName, ObjectReader
from lakehouse_offload.ceph.omap import change_omap, read_omap
from lakehouse_offload.errors import InvalidInputError, NotOffloadableError
from lakehouse_offload.placement.extent import COPY_REMEDY, Extent, ListedExtents
from lakehouse_offload.settings import Settings
from lakehouse_offload.storage.files import StoredFile

FORMAT_VERSION = 1
NAMESPACE = "lakehouse-offload.copies"
_MAX_INDEX_BYTES = 64 << 20


@dataclass(frozen=True)
class Copy:
    """A Parquet file of which only the row groups and the footer are kept."""

    footer: bytes
    ranges: Sequence[tuple[int, int]]
    """The offset and length, in that file, of what each object holds."""
    checksums: Sequence[int] | None
    """None where the footer has its own."""
    truncates_nanoseconds: bool = False
    """INT96 timestamps were rewritten as microseconds."""


@dataclass(frozen=True)
class Claim:
    """A table's wish that a copy be kept. The copy may be unfinished."""

    key: str
    location: str
    claimed_at: float


def copy_key(file: StoredFile) -> str | None:
    """None for a file whose store cannot tell when it changes."""
    return file.version and _digest(json.dumps([file.location, file.size, file.version]))


class CopyStore:
    def __init__(self, settings: Settings) -> None:
        if settings.pool is None:
            raise InvalidInputError("copies need a pool: set offload.pool to a replicated one")
        self.pool = settings.pool
        self.connection = connect(settings)

    def find(self, key: str, reader: ObjectReader | None = None) -> Copy | None:
        stored, index = b"", ObjectName(self.pool, NAMESPACE, f"{key}.index")
        with _unless_missing():
            stored = (reader or self.connection).read(index, 0, _MAX_INDEX_BYTES)
        return _decode_index(stored) if stored else None

    def placement(self, key: str, copy: Copy) -> ListedExtents:
        names = (ObjectName(self.pool, NAMESPACE, f"{key}.{number}") for number in count())
        pairs = zip(copy.ranges, names, strict=False)
        return ListedExtents(
            sorted(
                (Extent(*span, name) for span, name in pairs),
                key=lambda extent: (extent.file_offset, extent.length),
            )
        )

    def part_sizes(self, key: str) -> list[int]:
        """Return the sizes of a copy's objects, up to the first that is missing."""
        sizes: list[int] = []
        with _unless_missing(), self._objects() as objects:
            while True:
                sizes.append(objects.stat(f"{key}.{len(sizes)}")[0])
        return sizes

    def write_part(self, key: str, number: int, data: bytes) -> None:
        with self._objects() as objects:
            objects.write_full(f"{key}.{number}", data)

    def write_index(self, key: str, copy: Copy) -> None:
        with self._objects() as objects:
            objects.write_full(f"{key}.index", _encode_index(copy))

    def claim(self, table: str, key: str, location: str) -> None:
        """Record, before any of it is written, that the table at this location wants a copy."""
        details = json.dumps({"location": location, "claimed_at": time.time()})
        self._change_omap(_registry(table), key, details)
        self._change_omap(f"{key}.index", _digest(table), table)

    def claims(self, table: str) -> list[Claim]:
        entries = self._omap(_registry(table)).items()
        return [Claim(key, **json.loads(details)) for key, details in entries]

    def release(self, table: str, key: str) -> None:
        """Withdraw a claim, and remove the copy unless another table wants it."""
        index = f"{key}.index"
        if set(self._omap(index)) <= {_digest(table)}:
            # The last part goes first, so that an interrupted removal still finds the rest.
            parts = [f"{key}.{number}" for number in range(len(self.part_sizes(key)))]
            for name in [index, *reversed(parts)]:
                with _unless_missing(), self._objects() as objects:
                    objects.remove_object(name)
        else:
            self._change_omap(index, _digest(table), None)
        self._change_omap(_registry(table), key, None)

    def _objects(self) -> AbstractContextManager[Any]:
        return self.connection.ioctx(self.pool, NAMESPACE)

    def _change_omap(self, name: str, key: str, value: str | None) -> None:
        change_omap(self.connection, ObjectName(self.pool, NAMESPACE, name), key, value)

    def _omap(self, name: str) -> dict[str, bytes]:
        return read_omap(self.connection, ObjectName(self.pool, NAMESPACE, name))


@contextmanager
def _unless_missing() -> Iterator[None]:
    try:
        yield
    except CephError as error:
        if error.errno != errno.ENOENT:
            raise


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _registry(table: str) -> str:
    return f"table.{_digest(table)}"


def _encode_index(copy: Copy) -> bytes:
    """A line with the version and a CRC-32 of the rest, a line of JSON, then the footer."""
    details = {
        "ranges": copy.ranges,
        "checksums": copy.checksums,
        "truncates_nanoseconds": copy.truncates_nanoseconds,
    }
    body = json.dumps(details).encode() + b"\n" + copy.footer
    return b"%d %08x\n" % (FORMAT_VERSION, zlib.crc32(body)) + body


def _decode_index(stored: bytes) -> Copy:
    head, _, body = stored.partition(b"\n")
    if head != b"%d %08x" % (FORMAT_VERSION, zlib.crc32(body)):
        raise NotOffloadableError("the file's copy is damaged or from a later release", COPY_REMEDY)
    details, _, footer = body.partition(b"\n")
    return Copy(footer, **json.loads(details))
