"""Turns a test of a time's date, year or the like into ranges of the time itself.

Statistics and partitions prune by those, and storage then has nothing to compute.
"""

import struct
from collections.abc import Callable, Iterable

import pyarrow as pa

from lakehouse_offload.filters.times import first_day_of, first_month_from, is_moment
from lakehouse_offload.model.expression import (
    Apply,
    ColumnRef,
    Expression,
    LiteralValue,
    fail_if,
    literal,
)
from lakehouse_offload.model.predicate import (
    Compare,
    Holds,
    In,
    Predicate,
    Test,
    all_of,
    any_of,
    passes,
)
from lakehouse_offload.model.values import compare

_Ranges = list[tuple[int, int]]
"""Each from its start to before its end; sorted, and apart."""

_FAR = 2**64
_MAX_RANGES = 64


def as_ranges(test: Test, tested: Expression) -> Predicate | None:
    """Return a predicate that is true, and fails, in just the rows where the test does."""
    match test:
        case Compare(operator=operator, value=int(value)):
            edge = value + (operator in ("<=", ">"))
            wanted = [(-_FAR, edge)] if "<" in operator else [(edge, _FAR)]
        case In(values=values) if len(values) <= _MAX_RANGES:
            wanted = _merged((value, value + 1) for value in values if isinstance(value, int))
        case _:
            return None
    passing = _sources(tested, _complement(wanted) if test.negated else wanted)
    defined = _sources(tested, [(-_FAR, _FAR)])
    if passing is None or defined is None or len(passing[1]) + len(defined[1]) > _MAX_RANGES:
        return None
    column = passing[0]
    outside = _within(column, _complement(defined[1]))
    failure = fail_if(literal(False), passes(outside, {column.path: column}))
    # Statistics rule the second term out for nearly all files.
    return any_of([_within(*passing), all_of([outside, Holds(failure)])])


def _sources(expression: Expression, ranges: _Ranges) -> tuple[ColumnRef, _Ranges] | None:
    """Return the values of a column that give a result in these ranges. None if unknown."""
    kind = expression.type
    if not (pa.types.is_signed_integer(kind) or is_moment(kind)):
        return None
    ranges = _clipped(ranges, -(2 ** (kind.bit_width - 1)), 2 ** (kind.bit_width - 1))
    if isinstance(expression, ColumnRef):
        return expression, ranges
    if not isinstance(expression, Apply):
        return None
    inner, *others = expression.arguments
    match (
        expression.function,
        [one.value if isinstance(one, LiteralValue) else None for one in others],
    ):
        case "shift", [bytes(edges), bytes(offsets)]:
            starts = _numbers(edges)
            stretches = zip(starts, starts[1:], _numbers(offsets), strict=False)
            found = _merged(
                piece
                for start, end, offset in stretches
                for piece in _clipped([(a - offset, b - offset) for a, b in ranges], start, end)
            )
        case name, constants if least := _inverse(name, constants):
            found = _merged((least(start), least(end)) for start, end in ranges)
        case _:
            return None
    return _sources(inner, found)


def _inverse(name: str, constants: list[int | float | bytes | None]) -> Callable[[int], int] | None:
    """For a function that never falls, return the least argument that reaches each result."""
    match name, constants:
        case "add", [int(term)]:
            return lambda result: result - term
        case "multiply", [int(factor)] if factor > 0:
            return lambda result: -(-result // factor)
        case "floor_divide", [int(divisor)]:
            return lambda result: result * divisor
        case "round_divide", [int(divisor)] if divisor % 2 == 0:
            return lambda result: result * divisor - divisor // 2 + (result <= 0)
        case "cast", []:
            return lambda result: result
        case "month_of_day", []:
            return first_day_of
        case "first_day_of_month", []:
            return first_month_from
    return None


def _within(column: ColumnRef, ranges: _Ranges) -> Predicate:
    half = 2 ** (column.type.bit_width - 1)
    terms = []
    for start, end in _clipped(ranges, -half, half):
        # A range with two open ends keeps the upper one, which rules out nulls.
        lower = [compare(column.path, column.type, ">=", start)] if start > -half else []
        upper = [compare(column.path, column.type, "<", end)] if end < half or not lower else []
        terms.append(all_of(lower + upper))
    return any_of(terms)


def _numbers(table: bytes) -> tuple[int, ...]:
    return struct.unpack(f"<{len(table) // 8}q", table)


def _clipped(ranges: _Ranges, low: int, high: int) -> _Ranges:
    return [
        (max(start, low), min(end, high)) for start, end in ranges if start < high and low < end
    ]


def _complement(ranges: _Ranges) -> _Ranges:
    edges = [-_FAR, *(edge for pair in ranges for edge in pair), _FAR]
    return _merged(zip(edges[::2], edges[1::2], strict=True))


def _merged(ranges: Iterable[tuple[int, int]]) -> _Ranges:
    merged: _Ranges = []
    for start, end in sorted(ranges):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        elif start < end:
            merged.append((start, end))
    return merged
