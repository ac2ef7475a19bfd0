"""Partition transforms over Arrow arrays, and the rows that lie in given partitions."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyiceberg import transforms
from pyiceberg.types import IcebergType

from lakehouse_offload.model.columns import Path
from lakehouse_offload.model.predicate import (
    TRUE,
    HasSignBit,
    In,
    IsNan,
    IsNull,
    Predicate,
    Value,
    all_of,
    any_of,
)
from lakehouse_offload.model.values import SMALL_LAYOUTS

_MICROS_PER_HOUR = 3_600_000_000
_DAYS_PER_400_YEARS = 146_097


def transformed(
    transform: transforms.Transform[Any, Any], kind: IcebergType, values: pa.Array
) -> pa.Array:
    """Return the partition value of each of a column's values."""
    if isinstance(transform, transforms.TimeTransform):
        return _time_units(transform, values).cast(pa.int32(), safe=False)
    if isinstance(transform, transforms.TruncateTransform):  # pyiceberg's lacks large binaries.
        values = values.cast(SMALL_LAYOUTS.get(values.type, values.type))
    return transform.pyarrow_transform(kind)(values)


def in_partitions(paths: Sequence[Path], partitions: Sequence[Sequence[Value | None]]) -> Predicate:
    """Return the test that columns hold the values of one of these identity partitions.

    Partitions that begin alike share their tests, so that thousands stay cheap to prune by.
    """
    if not paths:
        return TRUE
    by_first: dict[Predicate, list[Sequence[Value | None]]] = defaultdict(list)
    for values in partitions:
        by_first[_holds(paths[0], values[0])].append(values[1:])
    by_rest: dict[Predicate, list[Predicate]] = defaultdict(list)
    for first, rests in by_first.items():
        by_rest[in_partitions(paths[1:], rests)].append(first)
    return any_of(all_of([any_of(firsts), rest]) for rest, firsts in by_rest.items())


def _holds(path: Path, value: Value | None) -> Predicate:
    """Unlike in a filter, null and NaN equal themselves, and the two zeros differ."""
    if value is None:
        return IsNull(path)
    if value != value:
        return IsNan(path)
    if isinstance(value, float) and value == 0:
        return all_of([In(path, (0.0,)), HasSignBit(path, negated=math.copysign(1, value) > 0)])
    return In(path, (value,))


def _time_units(transform: transforms.TimeTransform[Any], values: pa.Array) -> pa.Array:
    """Count whole units from 1970, rounding down. pyiceberg rounds some earlier times up."""
    if pa.types.is_date(values.type):
        days = values.view(pa.int32()).cast(pa.int64())
    else:
        hours = _floor_divide(values.view(pa.int64()), _MICROS_PER_HOUR)
        if isinstance(transform, transforms.HourTransform):
            return hours
        days = _floor_divide(hours, 24)
    if isinstance(transform, transforms.DayTransform):
        return days
    # The calendar repeats, which keeps far dates within the years that Arrow can count.
    cycles = _floor_divide(days, _DAYS_PER_400_YEARS)
    dates = pc.subtract(days, pc.multiply(cycles, _DAYS_PER_400_YEARS))
    dates = dates.cast(pa.int32()).view(pa.date32())
    years = pc.add(pc.multiply(cycles, 400), pc.subtract(pc.year(dates), 1970))
    if isinstance(transform, transforms.YearTransform):
        return years
    return pc.add(pc.multiply(years, 12), pc.subtract(pc.month(dates), 1))


def _floor_divide(numbers: pa.Array, divisor: int) -> pa.Array:
    quotients = pc.divide(numbers, divisor)
    rounded_up = pc.greater(pc.multiply(quotients, divisor), numbers)
    return pc.subtract(quotients, rounded_up.cast(pa.int64()))
