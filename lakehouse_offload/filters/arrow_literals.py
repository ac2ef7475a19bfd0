"""The values that pyarrow compares a column with, when a literal is of another type."""

import math
from fractions import Fraction

import pyarrow as pa
import pyarrow.compute as pc

from lakehouse_offload.filters.operands import tick_nanoseconds
from lakehouse_offload.model.values import Literal, is_bytes, to_array, to_values


def comparand(kind: pa.DataType, scalar: pa.Scalar) -> Literal | None:
    """Return a valid scalar in the units of a column of type `kind`. None if unsure."""
    family, given = _family(kind), scalar.type
    if family is None or family != _family(given):
        return None
    (value,) = to_values(pa.repeat(scalar, 1))
    if value is None or isinstance(value, bytes) or family == "boolean":
        return value
    if family != "number":
        return Fraction(value) * tick_nanoseconds(given) / tick_nanoseconds(kind)
    if isinstance(value, float):
        return _among_decimals(kind, scalar, value) if pa.types.is_decimal(kind) else value
    if pa.types.is_floating(kind):
        return None if pa.types.is_decimal(given) else value
    shift = getattr(kind, "scale", 0) - getattr(given, "scale", 0)
    return value * Fraction(10) ** shift if shift else value


def members(kind: pa.DataType, value_set: pa.Array) -> list[Literal] | None:
    """Return the non-null values of type `kind` that `is_in` finds in the set. None if unsure."""
    if pa.types.is_null(value_set.type):
        return []
    if _family(kind) is None or _family(kind) != _family(value_set.type):
        return None
    found = value_set.drop_null()
    if found.type != kind:
        # Whether pyarrow casts the set or the column, only these values can match: ask it.
        if pa.types.is_floating(found.type) and not pa.types.is_floating(kind):
            largest = pc.max(pc.abs(found)).as_py() or 0
            if not largest * 10 ** getattr(kind, "scale", 0) < 2**23:
                return None
        try:
            candidates = found.cast(kind, safe=False)
            found = _kept(candidates, pc.field("x").isin(value_set))
        except pa.ArrowException:
            return None
    return [value for value in to_values(found) if value is not None]


def _among_decimals(kind: pa.DataType, scalar: pa.Scalar, number: float) -> Literal | None:
    """pyarrow rounds the decimals to floats. Ask it where that puts the number among them."""
    if not math.isfinite(number):
        return number
    nearest: int = round(Fraction(number) * Fraction(10) ** kind.scale)
    if abs(nearest) + 2 >= 10**kind.precision:
        return None
    around = to_array(range(nearest - 2, nearest + 3), kind)
    below = len(_kept(around, pc.field("x") < scalar))
    equal = len(_kept(around, pc.field("x") == scalar))
    if below == 0 or below + equal == len(around) or equal > 1:
        return None
    return nearest - 2 + below - (0 if equal else Fraction(1, 2))


def _kept(values: pa.Array, condition: pc.Expression) -> pa.Array:
    return pa.table({"x": values}).filter(condition)["x"].combine_chunks()


def _family(kind: pa.DataType) -> str | None:
    types = pa.types
    if types.is_integer(kind) or types.is_floating(kind) or types.is_decimal(kind):
        return "number"
    if types.is_timestamp(kind) or types.is_date(kind):
        return "moment"
    if types.is_time(kind) or types.is_duration(kind):
        return "span"
    if types.is_boolean(kind):
        return "boolean"
    return "bytes" if is_bytes(kind) else None
