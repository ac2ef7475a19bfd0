"""Narrows a row group by its Bloom filters and page index, where reading them is likely to pay."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import pyarrow as pa

from lakehouse_offload import _native
from lakehouse_offload.model.predicate import Compare, In, Operator, Predicate, Value, any_of
from lakehouse_offload.model.statistics import Bounds
from lakehouse_offload.scan.plan.filters import kernel_filter
from lakehouse_offload.scan.plan.footer import ParquetFile
from lakehouse_offload.scan.plan.planning import FilePlan, RowGroupTask

# With more values than this, some pass any Bloom filter.
_MAX_BLOOM_KEYS = 100
# Testing fewer rows costs less than fetching their index.
_MIN_INDEXED_ROWS = 50_000
_LOWER, _UPPER = ("lower",), ("upper",)
_OPPOSITES: dict[Operator, Operator] = {"<": ">=", "<=": ">", ">": "<=", ">=": "<"}

Read = Callable[[int, int], bytes]


def narrowed(task: RowGroupTask, plan: FilePlan, read: Read) -> RowGroupTask | None:
    """Return the task without the pages that cannot match, or None if no row can."""
    footer, index = plan.parquet.native, task.group.index
    excluded: list[tuple[int, int]] = []
    for term in task.terms:
        if (
            not isinstance(term, In | Compare)
            or term.negated
            or not (found := plan.stored_leaf(term.path))
        ):
            continue
        leaf, kind = found
        has_bloom_filter, has_page_index = footer.indexes(index, leaf)
        try:
            keys = _bloom_keys(term, kind) if has_bloom_filter else ()
            if keys and not footer.may_contain(index, leaf, keys, read):
                return None
            if (
                has_page_index
                and task.group.row_count >= _MIN_INDEXED_ROWS
                and _is_clustered(plan.parquet, leaf, kind)
            ):
                test = kernel_filter(
                    _rules_out(term), {_LOWER: 0, _UPPER: 1}, {_LOWER: kind, _UPPER: kind}
                )
                excluded += footer.pages_where(index, leaf, test, read)
        except _native.NativeError:
            # The rows themselves still answer what a damaged or unknown index cannot.
            continue
    if not excluded:
        return task
    kernel, dead_rows = task.kernel.without(excluded)
    if not (live_rows := task.group.row_count - dead_rows):
        return None
    selectivity = min(1.0, task.selectivity * task.live_rows / live_rows)
    return replace(task, kernel=kernel, live_rows=live_rows, selectivity=selectivity)


def _bloom_keys(term: Predicate, kind: pa.DataType) -> Sequence[Value]:
    # Equal floats may differ in their bits, and decimals are stored in several ways.
    if not isinstance(term, In) or pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        return ()
    return term.values if len(term.values) <= _MAX_BLOOM_KEYS else ()


def _is_clustered(parquet: ParquetFile, leaf: int, kind: pa.DataType) -> bool:
    """Guess that pages have distinct ranges if row groups do, or if there is only one."""
    bounds: Sequence[Bounds] = parquet.bounds(leaf, kind)
    first, last = bounds[0], bounds[-1]
    return len(bounds) == 1 or _precedes(first, last) or _precedes(last, first)


def _precedes(one: Bounds, other: Bounds) -> bool:
    if one.upper is None or other.lower is None:
        return False
    return one.upper <= other.lower  # type: ignore[operator]


def _rules_out(term: In | Compare) -> Predicate:
    """Return a test of a page's bounds that is true only if none of its values passes `term`."""
    if isinstance(term, In):
        return any_of([Compare(_LOWER, ">", term.values[-1]), Compare(_UPPER, "<", term.values[0])])
    return Compare(
        _LOWER if "<" in term.operator else _UPPER, _OPPOSITES[term.operator], term.value
    )
