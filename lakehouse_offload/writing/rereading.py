"""Reads chosen files of a snapshot again: to find rows in them, or to write theirs elsewhere."""

import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Protocol

import pyarrow as pa
import pyarrow.compute as pc
from pyroaring import BitMap64

from lakehouse_offload.model.columns import Column
from lakehouse_offload.model.predicate import TRUE, Predicate
from lakehouse_offload.model.source import Deletes, FileTask, Source, StoredFile
from lakehouse_offload.scan.plan.planning import LiveFile, live_files
from lakehouse_offload.scan.profiling import Recorder
from lakehouse_offload.scan.run.executor import Scan
from lakehouse_offload.settings import Settings

Batches = Iterator[pa.RecordBatch]

NUMBER = f"number_{uuid.uuid4().hex}"
"""A name for a column of our own, which no table has."""


class Residual(Protocol):
    """The part of a filter that only the host library can evaluate."""

    @property
    def column_names(self) -> Sequence[str]: ...

    @property
    def apply(self) -> Callable[[Batches], Batches]:
        """Keeps the matching rows, with all their columns."""


class SomeFiles:
    """A source that has only the given tasks of another."""

    def __init__(
        self, source: Source, tasks: Sequence[FileTask], settings: Settings | None = None
    ) -> None:
        self.name = source.name
        self.root = source.root
        self.settings = settings or source.settings
        self.columns = source.columns
        self._source = source
        self._tasks = tasks

    def plan(self, predicate: Predicate) -> Sequence[FileTask]:
        return self._tasks

    def open(self, location: str) -> StoredFile:
        return self._source.open(location)


def candidate_files(source: Source, predicate: Predicate) -> list[LiveFile]:
    """Return the files whose statistics allow a matching row."""
    return list(live_files(source, predicate, Recorder([])))


def numbered_rows(
    source: Source,
    tasks: Sequence[FileTask],
    columns: Sequence[Column],
    predicate: Predicate = TRUE,
    settings: Settings | None = None,
) -> Batches:
    """Scan the tasks in order. The column `NUMBER` says which of them each row is from."""
    numbered = [
        replace(task, constants={**task.constants, (NUMBER,): pa.scalar(number)})
        for number, task in enumerate(tasks)
    ]
    output = [*columns, Column(pa.field(NUMBER, pa.int64()))]
    return Scan(SomeFiles(source, numbered, settings), output, predicate).batches()


def count_matches(
    source: Source,
    tasks: Sequence[FileTask],
    predicate: Predicate,
    residual: Residual | None = None,
    settings: Settings | None = None,
) -> dict[FileTask, int]:
    """Return the tasks that hold matching rows, with how many."""
    if settings and settings.mode == "always":  # A write must not fail for lack of offload.
        settings = replace(settings, mode="auto")
    tested = [c for c in source.columns if residual and c.name in residual.column_names]
    batches = numbered_rows(source, tasks, tested, predicate, settings)
    counts: Counter[int] = Counter()
    for batch in residual.apply(batches) if residual else batches:
        found = pc.value_counts(batch[NUMBER]).to_pylist()
        counts.update({entry["values"]: entry["counts"] for entry in found})
    return {tasks[number]: count for number, count in sorted(counts.items())}


def deletes_of(task: FileTask) -> Deletes:
    return task.load_deletes() if task.load_deletes else Deletes()


def without(task: FileTask, positions: BitMap64) -> FileTask:
    """Return the task with the rows at these positions deleted too."""

    def load_deletes() -> Deletes:
        known = deletes_of(task)
        return replace(known, positions=positions | (known.positions or BitMap64()))

    return replace(task, load_deletes=load_deletes)


def only(task: FileTask, positions: BitMap64, row_count: int) -> FileTask:
    """Return the task with just the rows at these positions, where they are live."""
    return without(task, positions.flip(0, row_count))
