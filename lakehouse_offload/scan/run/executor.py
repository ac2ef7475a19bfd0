"""A scan of a snapshot: plans it, runs its row groups in parallel, and returns rows in order."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain

import pyarrow as pa

from lakehouse_offload import _native
from lakehouse_offload.errors import InvalidInputError, UnsupportedError
from lakehouse_offload.model.columns import MAX_SCHEMA_DEPTH, Column, find_column, schema_of
from lakehouse_offload.model.predicate import (
    MAX_PREDICATE_DEPTH,
    TRUE,
    Predicate,
    depth_of,
    paths_of,
)
from lakehouse_offload.model.source import Source, pinned
from lakehouse_offload.scan.plan.footer import RowGroup
from lakehouse_offload.scan.plan.open_file import OpenFile
from lakehouse_offload.scan.plan.planning import Binder, LiveFile, RowGroupTask, live_files
from lakehouse_offload.scan.profiling import Profile, Recorder
from lakehouse_offload.scan.reduce.reducing import files_to_read, row_groups_to_read
from lakehouse_offload.scan.reduce.reduction import Reduction
from lakehouse_offload.scan.run.pipeline import run_ahead
from lakehouse_offload.scan.run.row_groups import RowGroupRunner

# What a streaming scan holds ahead of its consumer: for each call of its window, and of one row
# group. The rest of a larger one is decoded when the consumer gets there.
_BYTES_PER_CALL = 6 << 20
_PIECE_BYTES = 16 << 20
# The compressed chunks that a scan into one table holds at once.
_FETCH_BYTES = 1 << 30

Work = tuple[OpenFile, RowGroupTask]


class Scan:
    """The `output` columns of the live rows of `source` that satisfy `predicate`.

    With `follow_file_layout`, strings, binaries and lists have 64-bit offsets only where a file's
    writer had them, so batches may differ from `schema` and from each other. With a
    `reduction`, the scan returns that reduction's rows, takes no limit, and runs only once.
    """

    def __init__(
        self,
        source: Source,
        output: Sequence[Column],
        predicate: Predicate = TRUE,
        limit: int | None = None,
        follow_file_layout: bool = False,
        reduction: Reduction | None = None,
    ) -> None:
        _check(source, output, predicate, limit)
        self.source = source
        self.output = output
        self.predicate = predicate
        self.limit = limit
        self.reduction = reduction
        self.schema = reduction.schema if reduction else schema_of(output)
        self.follow_file_layout = follow_file_layout

    def batches(self) -> Generator[pa.RecordBatch, None, None]:
        """Stream in bounded memory. Closing or dropping the generator stops the scan."""
        return _Run(self, Recorder()).batches(streaming=True)

    def reader(self) -> pa.RecordBatchReader:
        return pa.RecordBatchReader.from_batches(self.schema, self.batches())

    def to_table(self) -> pa.Table:
        batches = list(_Run(self, Recorder()).batches(streaming=False))
        if not (batches and self.follow_file_layout):
            return pa.Table.from_batches(batches, self.schema)
        if all(batch.schema == batches[0].schema for batch in batches):
            return pa.Table.from_batches(batches)
        tables = (pa.Table.from_batches([batch]) for batch in batches)
        return pa.concat_tables(tables, promote_options="permissive")

    def count(self) -> int:
        """Count rows, decoding only what the predicate tests, and nothing where statistics do."""
        return _Run(Scan(self.source, (), self.predicate, self.limit), Recorder()).count()

    def explain(self) -> Profile:
        """Return what a run would prune and decide at first, reading footers but no rows."""
        plan = Profile()
        _Run(self, Recorder([plan])).predict()
        return plan


class _Run:
    """One execution of a scan."""

    def __init__(self, scan: Scan, recorder: Recorder) -> None:
        self._scan = scan
        self._recorder = recorder
        self._settings = scan.source.settings
        self._binder = Binder(
            scan.source.columns, scan.output, scan.follow_file_layout, scan.reduction
        )
        self._runner = RowGroupRunner(scan.source, scan.limit, recorder)
        self._threads = max(self._settings.window, os.cpu_count() or 1)
        self._may_stop_early = scan.limit is not None or bool(
            scan.reduction and scan.reduction.tightens
        )

    def batches(self, streaming: bool) -> Generator[pa.RecordBatch, None, None]:
        wanted = self._scan.limit
        if wanted == 0:
            return
        # Few threads should decode a stream: each keeps the memory that it once needed.
        with (
            self._pool() as openers,
            self._pool(None if streaming else _native.use_huge_pages_in_thread) as pool,
        ):
            for batch in self._run(pool, self._work(openers, self._files()), streaming):
                if wanted is not None and (wanted := wanted - batch.num_rows) <= 0:
                    # Before the last batch, because its consumer need not come back for more.
                    self._runner.warn_if_unaided()
                    yield batch.slice(0, batch.num_rows + wanted)
                    return
                yield batch
        self._runner.warn_if_unaided()

    def count(self) -> int:
        limit = self._scan.limit
        total = 0

        def undecided_files() -> Iterator[LiveFile]:
            nonlocal total
            for file in self._files():
                if limit is not None and total >= limit:
                    return
                if file.predicate == TRUE and file.task.row_count and not file.task.load_deletes:
                    total += file.task.row_count
                    self._recorder.add(files_answered=1)
                else:
                    yield file

        with self._pool() as pool:
            for batch in self._run(pool, self._work(pool, undecided_files()), streaming=False):
                total += batch.num_rows
                if limit is not None and total >= limit:
                    break
        self._runner.warn_if_unaided()
        return total if limit is None else min(total, limit)

    def predict(self) -> None:
        with self._pool() as pool:
            for file, task in self._work(pool, self._files()):
                self._runner.predict(file, task)

    @contextmanager
    def _pool(self, prepare: Callable[[], None] | None = None) -> Iterator[ThreadPoolExecutor]:
        pool = ThreadPoolExecutor(self._threads, "lakehouse-offload", prepare)
        try:
            yield pool
        finally:
            # Calls in flight are not waited for: a frozen OSD must not hold up an interrupt.
            self._runner.calls.stopped.set()
            pool.shutdown(wait=False, cancel_futures=True)

    def _files(self) -> Iterator[LiveFile]:
        names = [column.name for column in self._scan.output]
        source = pinned(self._scan.source, self._scan.predicate, names)
        files = live_files(source, self._scan.predicate, self._recorder)
        reduction = self._scan.reduction
        return files_to_read(reduction, files, self._recorder) if reduction else files

    def _work(self, pool: ThreadPoolExecutor, files: Iterable[LiveFile]) -> Iterator[Work]:
        opened = run_ahead(
            pool, self._open, files, max_items=self._threads, slow_start=self._may_stop_early
        )
        for file in opened:
            groups: Iterable[RowGroup] = file.row_groups
            if reduction := self._scan.reduction:
                groups = row_groups_to_read(reduction, file.plan, self._recorder)
            for group in groups:
                if task := file.task_for(group):
                    yield file, task
                else:
                    self._recorder.add(row_groups_pruned=1)

    def _open(self, live: LiveFile) -> OpenFile:
        if live.task.held:
            return OpenFile(live, live.task.held, self._binder, self._settings)
        stored = self._scan.source.open(live.task.location)
        file = OpenFile(live, stored, self._binder, self._settings)
        self._recorder.add(files_scanned=1, bytes_received=stored.bytes_read)
        return file

    def _run(
        self, pool: ThreadPoolExecutor, work: Iterable[Work], streaming: bool
    ) -> Iterator[pa.RecordBatch]:
        def start(item: Work) -> Iterable[pa.RecordBatch]:
            """Scan a row group, or as much of it as a streaming scan may hold."""
            batches = self._runner.batches(*item)
            ready, size = [], 0
            for batch in batches:
                ready.append(batch)
                if streaming and (size := size + batch.get_total_buffer_size()) >= _PIECE_BYTES:
                    return chain(ready, batches)
            return ready

        def weigh(item: Work) -> float:
            kernel = item[1].kernel
            rows_bytes = self._runner.policy.share(item[1]) * kernel.output_decoded_bytes
            return kernel.stored_bytes + (min(rows_bytes, _PIECE_BYTES) if streaming else 0)

        results = run_ahead(
            pool,
            start,
            work,
            max_items=self._threads if streaming else 4 * self._threads,
            slow_start=self._may_stop_early,
            weigh=weigh,
            max_weight=self._settings.window * _BYTES_PER_CALL if streaming else _FETCH_BYTES,
        )
        batches = chain.from_iterable(results)
        return self._scan.reduction.results(batches) if self._scan.reduction else batches


def _check(
    source: Source, output: Sequence[Column], predicate: Predicate, limit: int | None
) -> None:
    if limit is not None and not (isinstance(limit, int) and limit >= 0):
        raise InvalidInputError(f"the limit is {limit!r}; use a whole number, zero or more")
    if depth_of(predicate) > MAX_PREDICATE_DEPTH:
        raise UnsupportedError(f"the filter nests AND and OR more than {MAX_PREDICATE_DEPTH} deep")
    for path in paths_of(predicate):
        find_column(source.columns, path)
    level = list(output)
    for _ in range(MAX_SCHEMA_DEPTH):
        if not (level := [child for column in level for child in column.children]):
            return
    raise UnsupportedError(f"a column of {source.name} nests more than {MAX_SCHEMA_DEPTH} deep")
