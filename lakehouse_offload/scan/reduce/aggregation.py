"""Partial aggregates: a row for each group of each run of rows, for the caller to merge."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import pyarrow as pa

from lakehouse_offload import _native
from lakehouse_offload.model.columns import Column, Path
from lakehouse_offload.model.predicate import TRUE, Predicate, Value
from lakehouse_offload.model.statistics import Bounds, BoundsLookup
from lakehouse_offload.model.values import to_array
from lakehouse_offload.scan.reduce.reduction import Part

StepKind = Literal["Column", "Constant", "Convert", "Add", "Subtract", "Multiply", "Divide"]
Function = Literal["Rows", "Count", "Sum", "Min", "Max"]

# Until replies say otherwise, a row group is taken to hold this many groups.
_LIKELY_GROUPS = 16
_GATHERED_ROWS = 1 << 14


@dataclass(frozen=True)
class Step:
    """One operation on each row; see scan.fbs."""

    kind: StepKind
    domain: Literal["Integer", "Float", "Double", "Stored"]
    left: int = 0
    right: int = 0
    lowest: int = 0
    highest: int = 0
    real: float = 0.0


@dataclass(frozen=True)
class Measure:
    function: Function
    step: int
    type: pa.DataType
    """Of the result. A sum of integers or decimals is a 38-digit decimal, and never wraps."""


class Aggregation:
    """A `Reduction` whose keys are the first of `columns`. Its rows are keys, then measures."""

    cutoff: Predicate = TRUE
    tightens = False

    def __init__(
        self,
        columns: Sequence[Column],
        key_count: int,
        steps: Sequence[Step],
        measures: Sequence[Measure],
    ) -> None:
        self._columns, self._keys = columns, columns[:key_count]
        self._steps, self._measures = steps, measures
        # Every reply repeats the schema, so its fields go unnamed.
        types = [key.type for key in self._keys] + [measure.type for measure in measures]
        self.schema = pa.schema([("", kind) for kind in types])
        self.kernel = _native.Reduction.aggregate(
            key_count,
            steps,
            [(measure.function, measure.step) for measure in measures],
            self.schema.serialize().to_pybytes(),
        )
        self._may_answer = all(
            measure.function == "Rows" or steps[measure.step].domain == "Stored"
            for measure in measures
        )
        self.paths: Sequence[Path] = [(c.name,) for c in columns] if self._may_answer else []
        self._answers: list[list[Value | None]] = []

    def likely_rows(self, matching_rows: float) -> float:
        return min(matching_rows, _LIKELY_GROUPS if self._keys else 1)

    def ordered(
        self, parts: Sequence[Part], bounds_of: Callable[[Part], BoundsLookup]
    ) -> Sequence[Part]:
        return parts

    def answer(self, bounds_of: BoundsLookup, row_count: int) -> bool:
        if not self._may_answer:
            return False
        try:
            keys = [_only_value(key, bounds_of((key.name,)), row_count) for key in self._keys]
            values = [self._measured(one, bounds_of, row_count) for one in self._measures]
        except _UnknownError:
            return False
        self._answers.append(keys + values)
        return True

    def results(self, replies: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Replies are gathered, since a batch of a few rows costs as much as one of thousands."""
        gathered, rows = [], 0
        for reply in replies:
            gathered.append(reply)
            if (rows := rows + reply.num_rows) >= _GATHERED_ROWS:
                yield pa.concat_batches(gathered)
                gathered, rows = [], 0
        if self._answers:
            columns = zip(zip(*self._answers, strict=True), self.schema.types, strict=True)
            arrays = [to_array(values, kind) for values, kind in columns]
            gathered.append(pa.record_batch(arrays, schema=self.schema))
        if gathered:
            yield pa.concat_batches(gathered)

    def _measured(self, measure: Measure, bounds_of: BoundsLookup, row_count: int) -> Value | None:
        if measure.function == "Rows":
            return row_count
        column = self._columns[self._steps[measure.step].left]
        bounds = bounds_of((column.name,))
        nulls = _null_count(bounds, row_count)
        if measure.function == "Count" and nulls is not None:
            return row_count - nulls
        if nulls == row_count:
            return None
        # Bounds say nothing of NaN, nor of the sign of a zero.
        if measure.function == "Count" or not bounds.attained or pa.types.is_floating(column.type):
            raise _UnknownError
        return bounds.lower if measure.function == "Min" else bounds.upper


class _UnknownError(Exception):
    """Statistics do not settle a value."""


def _null_count(bounds: Bounds, row_count: int) -> int | None:
    if not bounds.may_be_null:
        return 0
    return bounds.null_count if bounds.may_be_ordinary or bounds.may_be_nan else row_count


def _only_value(column: Column, bounds: Bounds, row_count: int) -> Value | None:
    if _null_count(bounds, row_count) == row_count:
        return None
    is_constant = bounds.lower is not None and bounds.lower == bounds.upper
    if bounds.may_be_null or pa.types.is_floating(column.type) or not is_constant:
        raise _UnknownError
    return bounds.lower
