"""Tests of one column against literals, under each host's order of floats and rules for null."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any
from typing import Literal as OneOf

import pyarrow as pa

from lakehouse_offload import _native
from lakehouse_offload.filters.truth import UNKNOWN, UNTRANSLATED, Truth, both, either
from lakehouse_offload.model.columns import Column, Path, find_column
from lakehouse_offload.model.predicate import (
    TRUE,
    HasSignBit,
    In,
    IsNan,
    IsNull,
    Matches,
    Predicate,
    StartsWith,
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
_MAX_PATTERN_CHARS = 8000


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

    @property
    def is_floating(self) -> bool:
        return bool(pa.types.is_floating(self.type))

    def as_condition(self) -> Truth:
        return self.compare("=", 1) if pa.types.is_boolean(self.type) else UNTRANSLATED

    def false_for_null(self, test: Truth) -> Truth:
        """Return a test of this operand as a host has it that says false where SQL says unknown."""
        return Truth(test.true, any_of([IsNull(self.path), test.false]), test.exact)

    def is_null(self) -> Truth:
        if pa.types.is_null(self.type):
            return Truth.constant(True)
        return Truth.of(IsNull(self.path))

    def is_nan(self) -> Truth:
        return Truth.of(IsNan(self.path) if self.is_floating else In(self.path, ()))

    def compare(self, operator: Comparison, literal: Literal | None) -> Truth:
        if literal is None:
            return UNKNOWN
        if operator == "=":
            return self.is_in([literal])
        if operator == "!=":
            return ~self.is_in([literal])
        if not self.is_floating or self.floats is FloatOrder.IEEE:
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
        if self.is_floating:
            if self.floats is not FloatOrder.IEEE:
                special += dict.fromkeys(self._same_nan(v) for v in values if _is_nan(v))
            signs = {_has_sign_bit(value) for value in values if value == 0}
            if signed_zero and len(signs) == 1:
                sign = HasSignBit(self.path, negated=not signs.pop())
                special.append(all_of([In(self.path, (0.0,)), sign]))
                values = [value for value in values if value != 0]
        found = Truth.of(any_of([is_in(self.path, self.type, values), *special]))
        return either([found, UNKNOWN]) if None in literals else found

    def starts_with(self, prefix: bytes) -> Truth:
        return Truth.of(StartsWith(self.path, prefix))

    def ends_with(self, suffix: str) -> Truth:
        return self.matches(literal_pattern(suffix) + "$")

    def contains(self, part: str) -> Truth:
        return self.matches(literal_pattern(part))

    def matches(self, pattern: str | None) -> Truth:
        """The pattern is in the syntax of Rust's `regex` crate, or None if it has no such form."""
        if pattern is None or len(pattern) > _MAX_PATTERN_CHARS:
            return UNTRANSLATED
        is_taken = _native.takes_pattern(pattern.encode())
        return Truth.of(Matches(self.path, pattern.encode())) if is_taken else UNTRANSLATED

    def like(self, pattern: str) -> Truth:
        """LIKE with backslash escapes: exact for a word or a prefix, else by its fixed start."""
        start = re.split(r"[%_\\]", pattern, maxsplit=1)[0]
        rest = pattern[len(start) :]
        if not rest:
            return self.compare("=", start.encode())
        prefix = self.starts_with(start.encode())
        if not rest.strip("%"):
            return prefix
        return Truth(prefix.true, TRUE, exact=False) if start else UNTRANSLATED

    def _same_nan(self, nan: Literal) -> Predicate:
        if self.floats is FloatOrder.NAN_LAST:
            return IsNan(self.path)
        return all_of([IsNan(self.path), HasSignBit(self.path, negated=not _has_sign_bit(nan))])


class Translator(ABC):
    """Finds the columns and the literals in the tests of one host's filters."""

    floats = FloatOrder.IEEE

    def __init__(self, columns: Sequence[Column]) -> None:
        """Tests of other columns than these stay untranslated."""
        self.columns = columns
        self._operands: dict[Path, Operand | None] = {}

    @abstractmethod
    def path(self, node: Any) -> Path | None:
        """Return the column or struct field that a node is, if it is one."""

    @abstractmethod
    def compare(self, operand: Operand, operator: Comparison, node: Any) -> Truth:
        """Compare an operand with a node, if that is a literal."""

    def operand(self, node: Any) -> Operand | None:
        path = self.path(node)
        if path is None:
            return None
        if path not in self._operands:
            top = next((column for column in self.columns if column.name == path[0]), None)
            found = Operand(path, find_column([top], path).type, self.floats) if top else None
            self._operands[path] = found
        return self._operands[path]

    def comparison(self, left: Any, operator: Comparison, right: Any) -> Truth:
        if operand := self.operand(left):
            return self.compare(operand, operator, right)
        operand = self.operand(right)
        return self.compare(operand, MIRRORED[operator], left) if operand else UNTRANSLATED

    def between(self, tested: Any, low: Any, high: Any, closed: str) -> Truth:
        """`closed` names the ends that belong to the range: both, left, right or neither."""
        above = self.comparison(tested, ">=" if closed in ("both", "left") else ">", low)
        below = self.comparison(tested, "<=" if closed in ("both", "right") else "<", high)
        return both([above, below])


def literal_pattern(text: str) -> str:
    return "".join(c if c.isascii() and c.isalnum() else rf"\x{{{ord(c):x}}}" for c in text)


def tick_nanoseconds(kind: pa.DataType) -> int:
    """Return the length of one unit of a temporal type."""
    if pa.types.is_date(kind):
        return NANOSECONDS_PER_DAY if pa.types.is_date32(kind) else NANOSECONDS["ms"]
    return NANOSECONDS[kind.unit]


def _is_nan(literal: Literal) -> bool:
    return literal != literal


def _has_sign_bit(literal: Literal) -> bool:
    return isinstance(literal, float) and math.copysign(1, literal) < 0
