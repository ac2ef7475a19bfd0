"""Data files opened for ranged reads."""

import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa
from pyarrow import fs

from lakehouse_offload.errors import UnreadableError


class StoredFile(ABC):
    """An open file that any thread may read. It closes when the last reference goes."""

    location: str
    size: int
    version: str | None
    """Changes whenever the content does. None where the store cannot tell."""
    bytes_read = 0
    """Exact only while one thread reads, as when a scan opens the file."""

    def read(self, offset: int, length: int) -> bytes:
        with _reading(self.location):
            data = self._read(offset, length)
        self.bytes_read += len(data)
        if len(data) != length:
            raise UnreadableError(
                f"{self.location} is truncated: it ends before byte {offset + length}"
            )
        return data

    @abstractmethod
    def _read(self, offset: int, length: int) -> bytes: ...


class LocalFile(StoredFile):
    """A file on a mounted filesystem, which may be CephFS."""

    def __init__(self, location: str, path: str) -> None:
        self.location = location
        with _reading(location):
            self.descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self.descriptor)
            self.stat = os.fstat(self.descriptor)
        self.path = path
        self.size = self.stat.st_size
        self.version = f"{self.stat.st_ino}-{self.stat.st_mtime_ns}-{self.stat.st_ctime_ns}"

    def _read(self, offset: int, length: int) -> bytes:
        return os.pread(self.descriptor, length, offset)


class StreamFile(StoredFile):
    """A file behind a seekable Arrow stream, such as an S3 object."""

    def __init__(self, location: str, stream: pa.NativeFile, version: str | None) -> None:
        self.location = location
        self.size = stream.size()
        self.version = version
        self._stream = stream

    def _read(self, offset: int, length: int) -> bytes:
        data: bytes = self._stream.read_at(length, offset)
        return data


class MemoryFile(StoredFile):
    """A file that no store holds."""

    def __init__(self, location: str, content: bytes) -> None:
        self.location = location
        self.size = len(content)
        self.version = None
        self._content = content

    def _read(self, offset: int, length: int) -> bytes:
        return self._content[offset : offset + length]


def open_file(location: str, filesystem: fs.FileSystem, path: str) -> StoredFile:
    """Open `path` on `filesystem`; `location` is the name that the table gives the file."""
    if isinstance(filesystem, fs.LocalFileSystem):
        return LocalFile(location, path)
    with _reading(location):
        stream = filesystem.open_input_file(path)
        if etag := stream.metadata().get("ETag"):
            return StreamFile(location, stream, etag.decode())
        modified = filesystem.get_file_info(path).mtime_ns
        return StreamFile(location, stream, None if modified is None else str(modified))


@contextmanager
def _reading(location: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UnreadableError(f"cannot read {location}: {error.strerror or error}") from error
