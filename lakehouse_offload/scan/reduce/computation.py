"""Computed columns: the values of expressions, in place of the columns that they are made from."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from lakehouse_offload import _native
from lakehouse_offload.model.columns import Column, Path
from lakehouse_offload.model.expression import Expression
from lakehouse_offload.model.predicate import TRUE, Predicate
from lakehouse_offload.model.statistics import BoundsLookup
from lakehouse_offload.scan.plan.filters import kernel_expressions
from lakehouse_offload.scan.reduce.reduction import Part


@dataclass
class Computation:
    """A `Reduction` that has a row for each matching row of `columns`, in their order."""

    columns: Sequence[Column]
    names: Sequence[str]
    expressions: Sequence[Expression]

    def __post_init__(self) -> None:
        self.cutoff: Predicate = TRUE
        self.tightens = False
        self.paths: Sequence[Path] = ()
        self.schema = pa.schema(
            zip(self.names, (one.type for one in self.expressions), strict=True)
        )
        self.kernel = _native.Reduction.compute(
            kernel_expressions(self.expressions, self.columns), self.schema.serialize().to_pybytes()
        )

    def likely_rows(self, matching_rows: float) -> float:
        return matching_rows

    def ordered(
        self, parts: Sequence[Part], bounds_of: Callable[[Part], BoundsLookup]
    ) -> Sequence[Part]:
        return parts

    def answer(self, bounds_of: BoundsLookup, row_count: int) -> bool:
        return False

    def results(self, replies: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        return replies
