"""From file tasks to row-group tasks: pruning by statistics, then binding to each file."""

import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from lakehouse_offload import _native
from lakehouse_offload.model.columns import Column, Path
from lakehouse_offload.model.predicate import FALSE, TRUE, Predicate, all_of, conjuncts, paths_of
from lakehouse_offload.model.source import Deletes, FileTask, PrunedFiles, Source
from lakehouse_offload.model.statistics import Bounds, BoundsLookup, estimate_selectivity, simplify
from lakehouse_offload.model.values import is_bytes, to_values
from lakehouse_offload.scan.plan.binding import Binding, in_file_layout
from lakehouse_offload.scan.plan.footer import ParquetFile, RowGroup, decoding
from lakehouse_offload.scan.profiling import Recorder
from lakehouse_offload.scan.reduce.reduction import Reduction

# Testing a string costs about this many times what testing a number does.
_BYTES_COST = 4

_Compiled = tuple[Sequence[Predicate], list[_native.Expression]]


@dataclass(frozen=True)
class LiveFile:
    """A file that may hold matching rows."""

    task: FileTask
    predicate: Predicate
    """What the file's statistics leave to be tested."""


def live_files(source: Source, predicate: Predicate, recorder: Recorder) -> Iterator[LiveFile]:
    started = time.perf_counter()
    for task in source.plan(predicate):
        if isinstance(task, PrunedFiles):
            recorder.add(files_pruned=task.count)
        elif task.row_count == 0 or (rest := simplify(predicate, file_bounds(task))) == FALSE:
            recorder.add(files_pruned=1)
        else:
            recorder.add(planning_seconds=time.perf_counter() - started)
            yield LiveFile(task, rest)
            started = time.perf_counter()
    recorder.add(planning_seconds=time.perf_counter() - started)


def file_bounds(task: FileTask) -> BoundsLookup:
    """Return a lookup in a file's partition values, then in its statistics."""
    known: dict[Path, Bounds] = {}

    def bounds_of(path: Path) -> Bounds:
        if path not in known:
            value = task.constants.get(path)
            known[path] = task.bounds(path) if value is None else _bounds_of_scalar(value)
        return known[path]

    return bounds_of


def _bounds_of_scalar(value: pa.Scalar) -> Bounds:
    if not value.is_valid:
        return Bounds.of_constant(None)
    plain = value.value if isinstance(value, pa.ExtensionScalar) else value
    return Bounds.of_constant(to_values(pa.repeat(plain, 1))[0])


@dataclass(frozen=True)
class RowGroupTask:
    group: RowGroup
    kernel: _native.RowGroupScan
    live_rows: int
    selectivity: float
    """The share of live rows that statistics suggest will match."""
    terms: Sequence[Predicate]
    """The conjuncts that statistics leave to be tested."""
    is_reduced: bool = False
    """If so, `selectivity` is the rows of the reply against the live rows."""

    @property
    def is_estimate(self) -> bool:
        return bool(self.terms) or self.is_reduced


class Binder:
    """Binds one scan to each schema that its files have, once."""

    def __init__(
        self,
        columns: Sequence[Column],
        output: Sequence[Column],
        follow_file_layout: bool,
        reduction: Reduction | None = None,
    ) -> None:
        self.reduction = reduction
        self._columns = tuple(columns)
        self._output = output
        self._follow_file_layout = follow_file_layout
        self._bindings: dict[object, Binding] = {}
        self._lock = threading.Lock()
        self.reads_nanoseconds = any(map(_has_nanoseconds, columns))

    def bind(
        self, parquet: ParquetFile, task: FileTask, predicate: Predicate, extra: tuple[Column, ...]
    ) -> Binding:
        tested, partition_paths = tuple(paths_of(predicate)), tuple(task.constants)
        if self.reduction:
            tested = tuple(dict.fromkeys((*tested, *self.reduction.paths)))
        key = (parquet.schema_key, tested, partition_paths, extra)
        with self._lock:
            if key not in self._bindings:
                output = self._output
                if self._follow_file_layout:
                    output = in_file_layout(output, list(parquet.written_schema))
                self._bindings[key] = Binding(
                    parquet, self._columns + extra, output, tested, partition_paths
                )
            return self._bindings[key]


def _has_nanoseconds(column: Column) -> bool:
    return getattr(column.type, "unit", None) == "ns" or any(map(_has_nanoseconds, column.children))


class FilePlan:
    """A scan of one file, laid out as `parquet` says: the file itself, or a copy of it."""

    def __init__(
        self, file: LiveFile, deletes: Deletes, parquet: ParquetFile, binder: Binder
    ) -> None:
        self.parquet = parquet
        self._reduction = binder.reduction
        self._predicate = all_of(
            [file.predicate, simplify(deletes.survivors, file_bounds(file.task))]
        )
        self._binding = binder.bind(parquet, file.task, self._predicate, deletes.columns)
        self._projection = self._binding.projection(file.task.constants)
        self._bounds = self._binding.row_group_bounds(parquet, file.task.constants)
        self._last: tuple[Predicate, _Compiled] = TRUE, ([], [])
        self._deleted = (
            _native.Positions(deletes.positions.serialize()) if deletes.positions else None
        )

    def bounds_in(self, group: RowGroup) -> BoundsLookup:
        return lambda path: self._bounds[path][group.index]

    def keeps_all(self, group: RowGroup) -> bool:
        """Tell whether statistics prove that every row is live and matches."""
        return not self._deleted and simplify(self._predicate, self.bounds_in(group)) == TRUE

    def row_group_task(self, group: RowGroup) -> RowGroupTask | None:
        """Return None if the row group can hold no live, matching row."""
        bounds_of, reduction = self.bounds_in(group), self._reduction
        predicate = simplify(self._predicate, bounds_of)
        if reduction and reduction.tightens:
            predicate = all_of([predicate, simplify(reduction.cutoff, bounds_of)])
        if predicate == FALSE:
            return None
        dead_rows, deleted = (
            self._deleted.within(group.first_row, group.row_count) if self._deleted else (0, b"")
        )
        if dead_rows >= group.row_count:
            return None
        terms, filters = self._compiled(predicate, bounds_of)
        with decoding(self.parquet.location):
            kernel = _native.RowGroupScan(
                self.parquet.native,
                group.index,
                self._projection,
                filters,
                deleted,
                reduction.kernel if reduction else None,
            )
        selectivity = estimate_selectivity(predicate, bounds_of)
        live_rows = group.row_count - dead_rows
        if reduction:
            selectivity = reduction.likely_rows(selectivity * live_rows) / live_rows
        return RowGroupTask(group, kernel, live_rows, selectivity, terms, reduction is not None)

    def stored_leaf(self, path: Path) -> tuple[int, pa.DataType] | None:
        """Return the leaf and type of a tested path, if its values are read unconverted."""
        leaf = self._binding.unconverted_leaves.get(path)
        return None if leaf is None else (leaf, self._binding.types[path])

    def _compiled(self, predicate: Predicate, bounds_of: BoundsLookup) -> _Compiled:
        """Most row groups of a file are left with the same tests, and may share their order."""
        known, compiled = self._last
        if known != predicate:
            terms = sorted(conjuncts(predicate), key=lambda term: self._rank(term, bounds_of))
            compiled = terms, [self._binding.filter(term) for term in terms]
            self._last = predicate, compiled
        return compiled

    def _rank(self, term: Predicate, bounds_of: BoundsLookup) -> float:
        """Cheap tests that drop many rows go first."""
        types = self._binding.types
        cost = sum(_BYTES_COST if is_bytes(types[path]) else 1 for path in paths_of(term))
        return cost / max(1 - estimate_selectivity(term, bounds_of), 1e-9)
