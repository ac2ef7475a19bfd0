"""Tests of one column against literals, under each host's order of floats."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal as OneOf

import pyarrow as pa

from lakehouse_offload.filters.truth import UNKNOWN, Truth, either
from lakehouse_offload.model.columns import Path
from lakehouse_offload.model.predicate import (
    HasSignBit,
    In,
    IsNan,
    IsNull,
    Predicate,
    all_of,
    any_of,
    negate,
)
from lakehouse_offload.model.values import Literal, compare, is_in

Comparison = OneOf["=", "!=", "<", "<=", ">", ">="]

MIRRORED: dict[Comparison, Comparison] = {
    "=": "=",
    "!=": "!=",
    "<": ">",
    "<=": ">=",
    ">": "<",
    ">=": "<=",
}
"""The operator that says the same with its operands swapped."""

NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
NANOSECONDS_PER_DAY = 86_400 * 10**9


class FloatOrder(Enum):
    """Where NaN stands among the numbers. In all three, -0.0 equals 0.0."""

    IEEE = auto()
    """Nowhere: it fails every comparison but `!=`. pyarrow."""
    NAN_LAST = auto()
    """Above them, and equal to itself. DuckDB and Polars."""
    SIGNED_NAN = auto()
    """Above them, or below them if its sign bit is set. DataFusion."""


@dataclass(frozen=True)
class Operand:
    """A column or struct field. Literals are in its units (see `model.values`); None is null."""

    path: Path
    type: pa.DataType
    floats: FloatOrder = FloatOrder.IEEE

    def is_null(self) -> Truth:
        if pa.types.is_null(self.type):
            return Truth.constant(True)
        return Truth.of(IsNull(self.path))

    def is_nan(self) -> Truth:
        return Truth.of(IsNan(self.path) if self._floating else In(self.path, ()))

    def compare(self, operator: Comparison, literal: Literal | None) -> Truth:
        if literal is None:
            return UNKNOWN
        if operator == "=":
            return self.is_in([literal])
        if operator == "!=":
            return ~self.is_in([literal])
        if not self._floating or self.floats is FloatOrder.IEEE:
            return Truth.of(compare(self.path, self.type, operator, literal))
        upwards = ">" in operator
        if _is_nan(literal):
            same = self._same_nan(literal)
            is_last = self.floats is FloatOrder.NAN_LAST or not _has_sign_bit(literal)
            beyond = In(self.path, ()) if upwards == is_last else negate(same)
            return Truth.of(any_of([beyond, same]) if "=" in operator else beyond)
        numbers = compare(self.path, self.type, operator, literal)
        if self.floats is FloatOrder.NAN_LAST and not upwards:
            return Truth.of(numbers)
        return Truth.of(any_of([numbers, self._same_nan(math.nan if upwards else -math.nan)]))

    def is_in(self, literals: Sequence[Literal | None], signed_zero: bool = False) -> Truth:
        """SQL's IN. With `signed_zero`, -0.0 and 0.0 differ, as in a set of bit patterns."""
        values = [literal for literal in literals if literal is not None]
        special: list[Predicate] = []
        if self._floating:
            if self.floats is not FloatOrder.IEEE:
                special += dict.fromkeys(self._same_nan(v) for v in values if _is_nan(v))
            signs = {_has_sign_bit(value) for value in values if value == 0}
            if signed_zero and len(signs) == 1:
                sign = HasSignBit(self.path, negated=not signs.pop())
                special.append(all_of([In(self.path, (0.0,)), sign]))
                values = [value for value in values if value != 0]
        found = Truth.of(any_of([is_in(self.path, self.type, values), *special]))
        return either([found, UNKNOWN]) if None in literals else found

    @property
    def _floating(self) -> bool:
        return bool(pa.types.is_floating(self.type))

    def _same_nan(self, nan: Literal) -> Predicate:
        if self.floats is FloatOrder.NAN_LAST:
            return IsNan(self.path)
        return all_of([IsNan(self.path), HasSignBit(self.path, negated=not _has_sign_bit(nan))])


def tick_nanoseconds(kind: pa.DataType) -> int:
    """Return the length of one unit of a temporal type."""
    if pa.types.is_date(kind):
        return NANOSECONDS_PER_DAY if pa.types.is_date32(kind) else NANOSECONDS["ms"]
    return NANOSECONDS[kind.unit]


def _is_nan(literal: Literal) -> bool:
    return literal != literal


def _has_sign_bit(literal: Literal) -> bool:
    return isinstance(literal, float) and math.copysign(1, literal) < 0
