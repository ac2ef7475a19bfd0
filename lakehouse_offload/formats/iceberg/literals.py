"""Binds the literals of pyiceberg's expressions to Arrow types, in the units of those types.

Where pyiceberg converts a literal, its result holds, rounding included. Where it refuses one whose
meaning is plain (`price > 10.5` at scale 2, a date for a timestamp), the literal is taken exactly.
"""

import math
import re
import struct
from datetime import datetime
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from typing import Any

import pyarrow as pa
from pyiceberg import types
from pyiceberg.expressions import literals
from pyiceberg.utils.datetime import datetime_to_micros

from lakehouse_offload.errors import InvalidInputError, error_like
from lakehouse_offload.filters.operands import tick_nanoseconds
from lakehouse_offload.model.values import Literal, is_bytes

_ICEBERG_TYPES: dict[pa.DataType, types.IcebergType] = {
    pa.bool_(): types.BooleanType(),
    pa.int32(): types.IntegerType(),
    pa.int64(): types.LongType(),
    pa.float32(): types.FloatType(),
    pa.float64(): types.DoubleType(),
    pa.date32(): types.DateType(),
    pa.string(): types.StringType(),
    pa.large_string(): types.StringType(),
    pa.string_view(): types.StringType(),
}
_TIMESTAMP = re.compile(
    r"(\d{4}-\d\d-\d\d)(?:[T ](\d\d:\d\d(?::\d\d)?)(\.\d{1,9})?)? ?(Z|UTC|[-+]\d\d(?::?\d\d)?)?"
)


class OutOfRange(Enum):
    """A literal beyond its column's type. pyiceberg then decides without looking at any row."""

    ABOVE = 1
    BELOW = -1


class ColumnLiterals:
    """Binds literals to one column."""

    def __init__(self, name: str, kind: pa.DataType) -> None:
        self._name = name
        self._kind = kind
        self._iceberg_type = _iceberg_type(kind)

    def bind(self, literal: literals.Literal[Any]) -> tuple[Literal, OutOfRange | None]:
        """Return the value, which is the type's own limit if the literal lies beyond that."""
        try:
            return self._as_pyiceberg(literal)
        except (TypeError, ValueError, ArithmeticError) as refusal:
            try:
                return self._exactly(literal), None
            except (TypeError, ValueError, ArithmeticError) as error:
                hint = f": {error}" if isinstance(error, InvalidInputError) else ""
                raise error_like(
                    InvalidInputError,
                    TypeError if isinstance(refusal, TypeError) else ValueError,
                    f"cannot compare column {self._name!r} of type "
                    f"{self._iceberg_type or self._kind} with {literal.value!r:.80}{hint}",
                ) from refusal

    def _as_pyiceberg(self, literal: literals.Literal[Any]) -> tuple[Literal, OutOfRange | None]:
        target, value = self._iceberg_type, literal.value
        if target is None:
            raise TypeError("no Iceberg type holds these values")
        # `to` costs microseconds, which long lists of plain values would feel.
        if type(literal) is literals.StringLiteral and type(target) is types.StringType:
            return value.encode(), None
        is_integer = isinstance(target, types.IntegerType | types.LongType)
        if type(literal) is literals.LongLiteral and is_integer and abs(value) < 2**31:
            return value, None
        bound = literal.to(target)
        value = self._in_units(bound.value)
        if isinstance(bound, literals.AboveMax):
            return value, OutOfRange.ABOVE
        return value, OutOfRange.BELOW if isinstance(bound, literals.BelowMin) else None

    def _in_units(self, value: Any) -> Literal:
        if isinstance(value, str):
            return value.encode()
        if isinstance(value, Decimal):
            return _fraction(value) * 10**self._kind.scale  # type: ignore[no-any-return]
        if self._kind == pa.float32():
            return float(struct.unpack("f", struct.pack("f", value))[0])
        return int(value) if isinstance(value, bool) else value

    def _exactly(self, literal: literals.Literal[Any]) -> Literal:
        kind, value = self._kind, literal.value
        if pa.types.is_timestamp(kind) or pa.types.is_time(kind):
            if isinstance(literal, literals.LongLiteral):
                return literal.value
            return self._seconds(literal) * 10**9 / tick_nanoseconds(kind)
        if isinstance(literal, literals.BinaryLiteral | literals.FixedLiteral) and is_bytes(kind):
            return literal.value
        numbers = (
            literals.LongLiteral,
            literals.FloatLiteral,
            literals.DoubleLiteral,
            literals.DecimalLiteral,
            literals.StringLiteral,
        )
        is_decimal = pa.types.is_decimal(kind)
        if isinstance(literal, numbers) and (is_decimal or pa.types.is_integer(kind)):
            if isinstance(value, float) and math.isinf(value):
                return value
            scale: int = kind.scale if is_decimal else 0
            return _fraction(Decimal(str(value))) * Fraction(10) ** scale
        raise TypeError("the types differ")

    def _seconds(self, literal: literals.Literal[Any]) -> Fraction:
        if pa.types.is_time(self._kind):
            return Fraction(literal.to(types.TimeType()).value, 10**6)
        if isinstance(literal, literals.TimestampLiteral):
            return Fraction(literal.value, 10**6)
        is_date = isinstance(literal, literals.DateLiteral)
        parts = None if is_date else _TIMESTAMP.fullmatch(str(literal.value).strip())
        example = f"'2024-01-31T12:00:00{'+00:00' if self._kind.tz else ''}'"
        if is_date and not self._kind.tz:
            return Fraction(literal.value * 86_400)
        if not parts or bool(parts[4]) != bool(self._kind.tz):
            raise InvalidInputError(f"write it like {example}")
        day, time, fraction, zone = parts.groups(default="")
        digits = ("+00" if zone in ("", "Z", "UTC") else zone).replace(":", "").ljust(5, "0")
        moment = datetime.fromisoformat(f"{day}T{time or '00:00'}{digits[:3]}:{digits[3:]}")
        return Fraction(datetime_to_micros(moment), 10**6) + Fraction(fraction or 0)


def _fraction(number: Decimal) -> Fraction:
    if abs(number.adjusted()) > 1000:
        raise InvalidInputError("its exponent is too large")
    return Fraction(number)


def _iceberg_type(kind: pa.DataType) -> types.IcebergType | None:
    if kind == pa.uuid():
        return types.UUIDType()
    if pa.types.is_decimal128(kind) and kind.scale >= 0:
        return types.DecimalType(kind.precision, kind.scale)
    if pa.types.is_timestamp(kind) and kind.unit == "us":
        return types.TimestamptzType() if kind.tz else types.TimestampType()
    if kind == pa.time64("us"):
        return types.TimeType()
    if pa.types.is_fixed_size_binary(kind):
        return types.FixedType(kind.byte_width)
    if pa.types.is_float16(kind):
        return types.DoubleType()
    known = None if isinstance(kind, pa.BaseExtensionType) else _ICEBERG_TYPES.get(kind)
    return known or (types.BinaryType() if is_bytes(kind) else None)
