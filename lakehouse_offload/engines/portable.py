"""A planned scan that other processes can run: it pickles, and holds no secret.

It lists its files with their statistics and deletes, so a worker needs no catalog, reads no
manifest or log, and cannot see another snapshot.
"""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from cachetools.func import ttl_cache
from pyiceberg.io import PY_IO_IMPL, FileIO, load_file_io
from pyiceberg.io.pyarrow import PyArrowFileIO

from lakehouse_offload.engines.arrow.scanner import SourceScanner, testable_columns
from lakehouse_offload.formats.iceberg.read.files import open_location
from lakehouse_offload.model.columns import Column, Path
from lakehouse_offload.model.predicate import TRUE, Predicate, all_of
from lakehouse_offload.model.source import Deletes, FileTask
from lakehouse_offload.model.statistics import UNKNOWN, Bounds
from lakehouse_offload.scan.plan.planning import live_files
from lakehouse_offload.scan.profiling import Recorder
from lakehouse_offload.settings import Settings
from lakehouse_offload.storage.address import StoreAddress
from lakehouse_offload.storage.files import LocalFile, StoredFile, open_file
from lakehouse_offload.storage.s3_access import is_s3, split_s3

# Opening a file has a cost of its own, however small the file is.
_MAX_FILES_PER_TASK = 16
# How soon a worker notices new credentials.
_CLIENT_SECONDS = 60


@dataclass(frozen=True)
class Opener:
    """Opens files as the table does until it is pickled, and then with a worker's own rights."""

    address: StoreAddress
    file_io: str | None
    """The class of an Iceberg table's FileIO."""
    original: Callable[[str], StoredFile] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Opener, (self.address, self.file_io)

    def open(self, location: str) -> StoredFile:
        if self.original:
            return self.original(location)
        if not (self.file_io or is_s3(location)):
            return LocalFile(location, location)
        io = _file_io(self.address, self.file_io, is_s3(location), os.getpid())
        if self.file_io:
            return open_location(io, location)
        assert isinstance(io, PyArrowFileIO)
        bucket, key = split_s3(location)
        return open_file(location, io.fs_by_scheme("s3", bucket), f"{bucket}/{key}")


@ttl_cache(ttl=_CLIENT_SECONDS)
def _file_io(address: StoreAddress, name: str | None, on_s3: bool, _process: int) -> FileIO:
    """A forked child must not share its parent's sockets, so it makes clients of its own."""
    properties = address.properties() if on_s3 else address.section()
    return load_file_io({**properties, PY_IO_IMPL: name}) if name else PyArrowFileIO(properties)


@dataclass(frozen=True)
class KnownBounds:
    by_path: Mapping[Path, Bounds]

    def __call__(self, path: Path) -> Bounds:
        return self.by_path.get(path, UNKNOWN)


@dataclass(frozen=True)
class LoadedDeletes:
    deletes: Deletes

    def __call__(self) -> Deletes:
        return self.deletes


@dataclass(frozen=True, repr=False)
class ListedSource:
    """A `Source` whose files are all known."""

    name: str
    root: str
    settings: Settings
    columns: Sequence[Column]
    tasks: Sequence[FileTask]
    opener: Opener

    def plan(self, predicate: Predicate) -> Sequence[FileTask]:
        return self.tasks

    def open(self, location: str) -> StoredFile:
        held = next((task.held for task in self.tasks if task.location == location), None)
        return held or self.opener.open(location)


@dataclass(frozen=True, eq=False, repr=False)
class PortableScan:
    """The `names` of the rows of `source`, read as `schema`, that pass both conditions."""

    source: ListedSource
    schema: pa.Schema
    names: tuple[str, ...]
    condition: pc.Expression | None
    task_bytes: int
    predicate: Predicate = TRUE

    @property
    def output_schema(self) -> pa.Schema:
        return pa.schema([self.schema.field(name) for name in self.names])

    @property
    def testable(self) -> list[Column]:
        """The columns that `narrowed` may test."""
        return [c for c in testable_columns(self.source, self.schema) if c.name in self.names]

    def narrowed(self, predicate: Predicate, names: Sequence[str] | None = None) -> "PortableScan":
        return replace(
            self,
            predicate=all_of([self.predicate, predicate]),
            names=self.names if names is None else tuple(names),
        )

    def parts(self) -> list["PortableScan"]:
        """Return at least one scan, which together give this one's rows in order."""
        packs: list[list[FileTask]] = [[]]
        room: float = self.task_bytes
        for task, size in self._shares():
            if packs[-1] and (size > room or len(packs[-1]) == _MAX_FILES_PER_TASK):
                packs.append([])
                room = self.task_bytes
            packs[-1].append(task)
            room -= size
        return [replace(self, source=replace(self.source, tasks=pack)) for pack in packs]

    def scanner(self) -> SourceScanner:
        return SourceScanner(
            self.source, self.schema, self.names, self.condition, predicate=self.predicate
        )

    def _shares(self) -> Iterator[tuple[FileTask, float]]:
        for file in live_files(self.source, self.predicate, Recorder([])):
            task = file.task
            count = math.ceil(task.size_bytes / self.task_bytes)
            if count <= 1 or task.held:
                yield task, task.size_bytes
                continue
            for number in range(count):
                yield replace(task, share=(number, count), row_count=None), task.size_bytes / count
