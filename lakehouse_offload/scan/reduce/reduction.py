"""What a scan needs to know of a reduction, which makes an answer smaller than its rows."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import pyarrow as pa

from lakehouse_offload import _native
from lakehouse_offload.model.columns import Path
from lakehouse_offload.model.predicate import TRUE, Predicate
from lakehouse_offload.model.statistics import BoundsLookup

Part = TypeVar("Part")
"""A file or a row group."""


class Reduction:
    """It works on the scan's output columns, and holds the state of one run.

    Each kind is a dataclass, whose fields are what a serialised file scan carries of it.
    """

    kernel: _native.Reduction
    schema: pa.Schema
    paths: Sequence[Path] = ()
    """The columns whose bounds it consults."""
    cutoff: Predicate = TRUE
    """What a row must also satisfy to matter. It may tighten while the scan runs."""
    tightens = False

    def likely_rows(self, matching_rows: float) -> float:
        """Guess how many rows a row group's reply has."""
        return matching_rows

    def ordered(
        self, parts: Sequence[Part], bounds_of: Callable[[Part], BoundsLookup]
    ) -> Sequence[Part]:
        """Return parts in the order in which they are best read."""
        return parts

    def answer(self, bounds_of: BoundsLookup, row_count: int) -> bool:
        """Account for rows that are all live and all match, if statistics say enough of them."""
        return False

    def results(self, replies: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Yield the scan's batches, given the kernel's."""
        return replies
