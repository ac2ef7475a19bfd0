"""Changes rows of a table: finds them with our scan, writes what stays and what is new with our
writer, and returns the files to remove and to add. Committing those is the caller's job."""

import itertools
import os
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol, TypeVar

import pyarrow as pa
import pyarrow.compute as pc

from lakehouse_offload.errors import UnsupportedError
from lakehouse_offload.model.columns import Column
from lakehouse_offload.model.predicate import FALSE, TRUE, Predicate, not_true
from lakehouse_offload.model.source import FileTask, Source
from lakehouse_offload.scan.plan.planning import live_files
from lakehouse_offload.scan.profiling import Recorder
from lakehouse_offload.scan.run.executor import Scan
from lakehouse_offload.settings import Settings
from lakehouse_offload.writing.change import Change, NewFile, Operation
from lakehouse_offload.writing.files import FileLayout
from lakehouse_offload.writing.rereading import SomeFiles
from lakehouse_offload.writing.table import TableWriter

Batches = Iterator[pa.RecordBatch]

_FILES_AT_ONCE = min(4, os.cpu_count() or 1)
# A name that no table has.
_NUMBER = Column(pa.field(f"number_{uuid.uuid4().hex}", pa.int64()))


class Residual(Protocol):
    """The part of a filter that only the host library can evaluate."""

    @property
    def column_names(self) -> Sequence[str]: ...

    @property
    def apply(self) -> Callable[[Batches], Batches]:
        """Keeps the matching rows, with all their columns."""


@dataclass(frozen=True)
class Edit:
    removed: Sequence[FileTask] = ()
    rewritten: Sequence[NewFile] = ()
    """The rows of the removed files that stay."""
    appended: Sequence[NewFile] = ()
    count_deleted: Callable[[], int] = field(default=int, repr=False)
    search_seconds: float = 0

    @property
    def added(self) -> list[NewFile]:
        return [*self.rewritten, *self.appended]

    @property
    def rows_deleted(self) -> int:
        """Counted on request, since that may mean reading files that were dropped unread."""
        return self.count_deleted()

    @property
    def rows_copied(self) -> int:
        return sum(new.file.row_count for new in self.rewritten)

    @property
    def rows_written(self) -> int:
        return sum(new.file.row_count for new in self.appended)

    def change(self, stem: str, operation: Operation, read: Predicate) -> Change:
        return Change(self.removed, self.added, stem, operation, read)


def edit_rows(
    writer: TableWriter,
    new_stem: Callable[[], str],
    predicate: Predicate = FALSE,
    *,
    residual: Residual | None = None,
    rows: Iterable[pa.RecordBatch] = (),
    settings: Settings | None = None,
    layout: FileLayout | None = None,
) -> Edit:
    """Delete the rows that pass `predicate` and then `residual`, and add `rows`.

    With the caller's `settings`, the OSDs may search. A failure leaves no file behind.
    """
    source, started = writer.source, time.monotonic()
    files = [] if predicate == FALSE else list(live_files(source, predicate, Recorder([])))
    whole = [file.task for file in files if file.predicate == TRUE and not residual]
    unsure = [file.task for file in files if file.predicate != TRUE or residual]
    matches = count_matches(source, unsure, predicate, residual, settings)
    removed = [*whole, *matches]
    search_seconds = time.monotonic() - started
    require_removable(writer, removed)

    def rewrite(task: FileTask, stem: str, watched: Watch) -> list[NewFile]:
        survivors = watched(_survivors(source, task, predicate, residual))
        return writer.write(survivors, stem, writer.partition_of(task), layout)

    def append(stem: str, watched: Watch) -> list[NewFile]:
        return writer.write(watched(rows), stem, layout=layout)

    partly = [task for task, count in matches.items() if count != task.row_count]
    jobs = [partial(append, new_stem()), *(partial(rewrite, task, new_stem()) for task in partly)]
    appended, *rewritten = write_all(writer, jobs)
    return Edit(
        removed,
        [*itertools.chain(*rewritten)],
        appended,
        lambda: sum(matches.values()) + Scan(SomeFiles(source, whole), []).count(),
        search_seconds,
    )


def count_matches(
    source: Source,
    tasks: Sequence[FileTask],
    predicate: Predicate,
    residual: Residual | None = None,
    settings: Settings | None = None,
) -> Mapping[FileTask, int]:
    """Return the tasks that hold matching rows, with how many, from a single scan of them all."""
    if not tasks:
        return {}
    if settings and settings.mode == "always":  # A write must not fail for lack of offload.
        settings = replace(settings, mode="auto")
    numbered = [
        replace(task, constants={**task.constants, (_NUMBER.name,): pa.scalar(number)})
        for number, task in enumerate(tasks)
    ]
    output = [*_tested(source, residual), _NUMBER]
    batches: Batches = Scan(SomeFiles(source, numbered, settings), output, predicate).batches()
    counts: Counter[int] = Counter()
    for batch in residual.apply(batches) if residual else batches:
        found = pc.value_counts(batch[_NUMBER.name]).to_pylist()
        counts.update({entry["values"]: entry["counts"] for entry in found})
    return {tasks[number]: count for number, count in sorted(counts.items())}


def require_removable(writer: TableWriter, tasks: Iterable[FileTask]) -> None:
    if reason := next(filter(None, map(writer.file_refusal, tasks)), None):
        raise UnsupportedError(f"cannot change rows of {writer.source.name}: {reason}")


Item = TypeVar("Item")


class Watch:
    """Passes items on until another job of the same write fails."""

    def __init__(self) -> None:
        self.stopping = threading.Event()

    def __call__(self, items: Iterable[Item]) -> Iterator[Item]:
        for item in items:
            if self.stopping.is_set():
                raise CancelledError
            yield item


def write_all(
    writer: TableWriter, jobs: Sequence[Callable[[Watch], list[NewFile]]]
) -> list[list[NewFile]]:
    """Run jobs in parallel, and return the files of each. If one fails, no file stays.

    The first runs in the caller's thread, to which a stream of the caller's rows may be tied.
    """
    watch, first = Watch(), []
    pool = ThreadPoolExecutor(_FILES_AT_ONCE, "lakehouse-offload-write")
    futures = []
    try:
        for job in jobs[1:]:
            futures.append(pool.submit(job, watch))
        first = jobs[0](watch)
        for future in as_completed(futures):
            future.result()
        return [first, *(future.result() for future in futures)]
    except BaseException:
        watch.stopping.set()
        pool.shutdown(cancel_futures=True)
        done = (f.result() for f in futures if not f.cancelled() and not f.exception())
        writer.discard(itertools.chain(first, *done))
        raise
    finally:
        pool.shutdown()


def _survivors(
    source: Source, task: FileTask, predicate: Predicate, residual: Residual | None
) -> Batches:
    file = SomeFiles(source, [task])
    yield from Scan(file, source.columns, not_true(predicate), follow_file_layout=True).batches()
    if residual:
        for batch in Scan(file, source.columns, predicate).batches():
            numbers = pa.arange(0, batch.num_rows)
            tested = batch.select(residual.column_names).append_column(_NUMBER.name, numbers)
            matched = [part[_NUMBER.name] for part in residual.apply(iter([tested]))]
            yield batch.filter(pc.invert(pc.is_in(numbers, pa.chunked_array(matched, pa.int64()))))


def _tested(source: Source, residual: Residual | None) -> list[Column]:
    return [c for c in source.columns if residual and c.name in residual.column_names]
