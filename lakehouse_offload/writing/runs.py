"""A small record beside the table's files says that a rewrite is under way, and what it committed.

It goes when the run has cleaned up after itself. One that stays tells `gc` which files are ours,
and whether their writer can still commit them.
"""

import itertools
import json
import os
import re
import threading
import time
import uuid
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from lakehouse_offload.errors import ConflictError, OffloadError, UnreadableError, UnsupportedError
from lakehouse_offload.writing.change import Change
from lakehouse_offload.writing.table import TableWriter

_FORMAT_VERSION = 1
_FOLDER = "_offload_runs"
_ALIGNED = "-aligned"
_RENEW_SECONDS = 60
_LEASE_SECONDS = 1800
_FILE_NAME = re.compile(r"offload-(?P<run>[0-9a-f]{32})-(?P<step>\d+)-[^/]*$")


class Run:
    """Names a rewrite's files and commits them. Use it as a context manager."""

    def __init__(self, writer: TableWriter) -> None:
        self.id = uuid.uuid4().hex
        self.may_have_strays = False
        """Set while files exist that are neither committed nor deleted."""
        self._writer = writer
        self._steps = itertools.count()
        self._revisions = itertools.count()
        self._committed: set[int] = set()
        self._in_doubt = False
        self._lapsed = False
        self._renewed = time.time()
        self._location: str | None = None
        self._lock = threading.Lock()
        self._ended = threading.Event()
        self._renewer = threading.Thread(target=self._keep_renewing, daemon=True)

    def __enter__(self) -> "Run":
        self._record()
        self._renewer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._renewer.join()
        with suppress(OffloadError):
            if self._in_doubt or self.may_have_strays:
                self._record()
            else:
                self._writer.store.delete(str(self._location))

    def new_stem(self) -> str:
        """Return the start of the names of files that will be committed together or not at all."""
        return f"offload-{self.id}-{next(self._steps)}"

    def commit(self, writer: TableWriter, change: Change) -> None:
        """Commit as `writer.commit` does. `change.stem` and its files' come from `new_stem`."""
        if self._lapsed or self._overdue():
            raise ConflictError("this run stalled for so long that gc may have removed its files")
        in_doubt, self._in_doubt = self._in_doubt, True
        try:
            writer.commit(change)
        except ConflictError:
            self._in_doubt = in_doubt
            raise
        names = [f"{change.stem}-", *(new.file.location for new in change.files)]
        with self._lock:
            self._committed.update(step for _, step in filter(None, map(step_of, names)))
        self._in_doubt = in_doubt
        with suppress(OffloadError):
            self._record()

    def _overdue(self) -> bool:
        return time.time() - self._renewed > _LEASE_SECONDS / 2

    def _keep_renewing(self) -> None:
        while not self._ended.wait(_RENEW_SECONDS):
            with suppress(OffloadError):
                self._record()

    def _record(self) -> None:
        """Write the next revision before removing the last, so that there always is one."""
        with self._lock:
            record = {
                "format-version": _FORMAT_VERSION,
                "table": self._writer.table_id,
                "base": self._writer.commit_id,
                "machine": _machine(),
                "pid": os.getpid(),
                "ended": self._ended.is_set(),
                "committed": sorted(self._committed),
            }
            location = f"{_folder(self._writer)}/{self.id}-{next(self._revisions):08}.json"
            with self._writer.store.create(location) as output:
                output.write(json.dumps(record).encode())
            self._lapsed |= self._overdue()
            self._renewed = time.time()
            previous, self._location = self._location, location
            if previous:
                self._writer.store.delete(previous)


@dataclass(frozen=True)
class RecordedRun:
    id: str
    locations: list[str]
    last_seen: float
    running: bool
    committed_steps: frozenset[int]
    base: int | None
    """The snapshot or version that it began to read."""


def step_of(location: str) -> tuple[str, int] | None:
    """Return the run and the step that wrote a file, if a run did."""
    match = _FILE_NAME.match(location.rpartition("/")[2])
    return (match["run"], int(match["step"])) if match else None


def unrecorded_stem() -> str:
    """Return the start of the names of files that are written outside any run."""
    return f"{uuid.uuid4()}{_ALIGNED}"


def has_our_name(location: str) -> bool:
    """Tell, without opening it, whether a file came from our writer."""
    name = location.rpartition("/")[2]
    return name.startswith("offload-") or f"{_ALIGNED}-" in name


def recorded_runs(writer: TableWriter) -> Iterable[RecordedRun]:
    """Yield this table's runs that are under way or did not clean up."""
    try:
        files = sorted(writer.store.list_files(_folder(writer)), key=lambda file: file.location)
    except UnsupportedError:  # A store that cannot be written has seen no run.
        return
    for run_id, group in itertools.groupby(files, lambda f: f.location.rpartition("/")[2][:32]):
        revisions = list(group)
        records = [_read(writer, file.location) for file in revisions]
        record: dict[str, Any] = next(filter(None, reversed(records)), {})
        if record.get("format-version") != _FORMAT_VERSION or record["table"] != writer.table_id:
            continue
        last_seen = max(file.modified for file in revisions)
        running = not record["ended"] and time.time() - last_seen < _LEASE_SECONDS
        if running and record["machine"] == _machine():
            running = _is_alive(record["pid"])
        locations = [file.location for file in revisions]
        steps = frozenset(record["committed"])
        yield RecordedRun(run_id, locations, last_seen, running, steps, record.get("base"))


def _read(writer: TableWriter, location: str) -> dict[str, Any] | None:
    try:
        file = writer.source.open(location)
        record = json.loads(file.read(0, file.size))
    except (UnreadableError, ValueError):  # Replaced meanwhile, or cut short by a kill.
        return None
    return record if isinstance(record, dict) else None


def _folder(writer: TableWriter) -> str:
    return f"{writer.data_folder}/{_FOLDER}"


def _is_alive(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def _machine() -> str:
    """Return a name shared only by processes that see the same process ids."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')} {os.getuid()}"
    except OSError:
        return uuid.uuid4().hex
