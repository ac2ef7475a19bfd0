"""A file as a worker sees it: every byte comes from the server, which checks what is asked."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress

from lakehouse_offload import _native
from lakehouse_offload.errors import UnreadableError
from lakehouse_offload.model.source import StoredFile
from lakehouse_offload.server.channel import MAX_DESCRIPTORS, Channel

# Reading over a gap this small costs less than another request to the gateway.
_MAX_GAP_BYTES = 32 << 10
# What one row group may add to the cache. Chunks past it are decompressed as they are scanned.
_MAX_FILLED_BYTES = 1 << 30


class NotCachedError(Exception):
    pass


class SuppliedFile(StoredFile):
    """Its `read` is for footers and indexes, which the server caches as they are stored."""

    def __init__(self, channel: Channel, size: int, version: str) -> None:
        self.location, self.size, self.version = "the file", size, version
        self.channel = channel

    def parts(self, offset: int, lengths: Sequence[int], keep: bool = False) -> Iterator[bytes]:
        """Yield adjacent parts of the file. The caller must take them all."""
        if offset + sum(lengths) > self.size:
            raise UnreadableError("the file is truncated")
        self.channel.send({"ask": "read", "offset": offset, "lengths": lengths, "keep": keep})
        for length in lengths:
            part = self.channel.read(length)
            if self.channel.read(1) != b"\1":
                raise UnreadableError("the server could not read the file")
            yield part

    def _read(self, offset: int, length: int) -> bytes:
        (data,) = self.parts(offset, [length], keep=True)
        return data


class ChunkReader:
    """The kernel's input for one row group."""

    def __init__(self, file: SuppliedFile, may_read: bool, fills: bool) -> None:
        self.place = "cache"
        self._file, self._may_read, self._fills = file, may_read, fills
        self._room = _MAX_FILLED_BYTES

    def __call__(self, offset: int, length: int) -> bytes:
        if not self._may_read:
            raise NotCachedError
        self.place = "gateway"
        (data,) = self._file.parts(offset, [length])
        return data

    def unpacked(self, chunks: Sequence[_native.Chunk]) -> list[_native.Unpacked | None]:
        starts = range(0, len(chunks), MAX_DESCRIPTORS)
        return [one for at in starts for one in self._unpacked(chunks[at : at + MAX_DESCRIPTORS])]

    def _unpacked(self, chunks: Sequence[_native.Chunk]) -> list[_native.Unpacked | None]:
        channel = self._file.channel
        ranges = [[chunk.offset, chunk.length] for chunk in chunks]
        channel.send({"ask": "chunks", "chunks": ranges, "fills": self._fills and self._room > 0})
        fields, _, descriptors = channel.receive(takes_descriptors=True)
        if "fill" in fields:
            filled: list[int] = []
            # The kernel reads what is left out here for itself, and meets the same failure.
            with suppress(UnreadableError):
                self._fill(chunks, dict(zip(fields["fill"], descriptors, strict=True)), filled)
            _close(descriptors)
            channel.send({"ask": "sizes", "filled": filled})
            fields, _, descriptors = channel.receive(takes_descriptors=True)
        found: list[_native.Unpacked | None] = [None] * len(chunks)
        for (at, size), descriptor in zip(fields["sizes"], descriptors, strict=True):
            found[at] = _native.Unpacked(descriptor, size)
        _close(descriptors)
        return found

    def _fill(
        self, chunks: Sequence[_native.Chunk], empty: dict[int, int], filled: list[int]
    ) -> None:
        self.place = "gateway"
        runs: list[tuple[int, list[int], list[int]]] = []
        end = -1
        for at in sorted(empty, key=lambda at: chunks[at].offset):
            chunk = chunks[at]
            if not (runs and 0 <= chunk.offset - end <= _MAX_GAP_BYTES):
                runs.append((end := chunk.offset, [], []))
            runs[-1][1].extend([chunk.offset - end, chunk.length])
            runs[-1][2].append(at)
            end = chunk.offset + chunk.length
        for offset, lengths, numbers in runs:
            parts = self._file.parts(offset, lengths)
            for at, _gap, stored in zip(numbers, parts, parts, strict=True):
                # A damaged page matters only if the scan comes to it.
                with suppress(_native.NativeError):
                    if size := chunks[at].unpack(stored, empty[at], max(self._room, 0)):
                        filled.append(at)
                    self._room -= size
                    continue
                self._room = 0


def _close(descriptors: Sequence[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
