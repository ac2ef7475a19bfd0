"""What storage can test of a Dask filter, under pandas' rules. pandas tests the rows again.

In pandas, a test of a missing value is false for some dtypes and NA for others, but never true.
A null float is NaN there.
"""

import datetime as dt
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from dask.dataframe.dask_expr import _expr as nodes
from dask.dataframe.dask_expr._accessor import FunctionMap, PropertyMap

from lakehouse_offload.filters.arrow_literals import comparand
from lakehouse_offload.filters.operands import MIRRORED, Comparison, Operand
from lakehouse_offload.filters.truth import MAX_NESTING, UNTRANSLATED, Truth, both, either
from lakehouse_offload.model.columns import Column
from lakehouse_offload.model.predicate import TRUE, IsNull, Predicate, StartsWith, any_of
from lakehouse_offload.model.values import Literal

_COMPARISONS: dict[type, Comparison] = {
    nodes.EQ: "=",
    nodes.LT: "<",
    nodes.LE: "<=",
    nodes.GT: ">",
    nodes.GE: ">=",
}
_ROW_BY_ROW = (
    *(nodes.Projection, nodes.Binop, nodes.Unaryop, nodes.Abs, nodes.Between, nodes.Isin),
    *(nodes.IsNa, nodes.NotNull, FunctionMap, PropertyMap),
)
_STRINGS = (pa.string(), pa.large_string())
# Below this, integers and doubles compare alike whichever is converted.
_EXACT_IN_DOUBLE = 2**53


def necessary_predicate(columns: Sequence[Column], read: Any, condition: Any) -> Predicate:
    """Return a predicate on `columns` that keeps at least the rows that `read[condition]` has."""
    if not _is_row_by_row(read, condition):
        return TRUE
    return _Translator(columns, read).translate(condition, 0).true


def _is_row_by_row(read: Any, condition: Any) -> bool:
    """Tell whether a row's fate is its own: a mean, a shift or a lookup needs the other rows."""
    pending = [condition]
    while pending:
        node = pending.pop()
        if node._name == read._name:
            continue
        if not isinstance(node, _ROW_BY_ROW):
            return False
        if not isinstance(node, nodes.Isin):
            pending += node.dependencies()
        elif isinstance(node.values, nodes._DelayedExpr):
            pending.append(node.frame)
        else:
            return False
    return True


class _Translator:
    def __init__(self, columns: Sequence[Column], read: Any) -> None:
        self._types = {column.name: column.type for column in columns if not column.children}
        self._read = read

    def translate(self, node: Any, depth: int) -> Truth:
        if depth > MAX_NESTING or not isinstance(node, nodes.Expr):
            return UNTRANSLATED
        if isinstance(node, nodes.And | nodes.Or):
            terms = (self.translate(term, depth + 1) for term in _chained(node))
            return both(terms) if isinstance(node, nodes.And) else either(terms)
        if isinstance(node, nodes.Invert):
            return ~self.translate(node.frame, depth + 1)
        if isinstance(node, nodes.NE):
            return ~self._comparison(node.left, "=", node.right)
        if operator := _COMPARISONS.get(type(node)):
            return self._comparison(node.left, operator, node.right)
        if isinstance(node, nodes.Between):
            above: Comparison = ">=" if node.inclusive in ("both", "left") else ">"
            below: Comparison = "<=" if node.inclusive in ("both", "right") else "<"
            ends = ((above, node.left), (below, node.right))
            return both(self._comparison(node.frame, *end) for end in ends)
        if flag := self._operand(node):
            return flag.compare("=", 1) if flag.type == pa.bool_() else UNTRANSLATED
        operand = self._operand(node.operands[0])
        return _test(operand, node) if operand else UNTRANSLATED

    def _comparison(self, left: Any, operator: Comparison, right: Any) -> Truth:
        if not isinstance(left, nodes.Expr):
            left, operator, right = right, MIRRORED[operator], left
        if (operand := self._operand(left)) is None:
            return UNTRANSLATED
        if isinstance(right, str) and _is_moment(operand.type):
            right = _parsed(right, getattr(operand.type, "tz", None))
        if (literal := _literal(operand.type, right)) is None:
            return UNTRANSLATED
        readings = [operand.compare(operator, literal)]
        if operand.type == pa.float32():
            # Whether NumPy first rounds the number to a float32 depends on how it was written.
            with np.errstate(over="ignore"):
                readings.append(operand.compare(operator, float(np.float32(right))))
        return _one_of(operand, readings)

    def _operand(self, node: Any) -> Operand | None:
        if not isinstance(node, nodes.Projection) or node.frame._name != self._read._name:
            return None
        name = node.operand("columns")
        is_known = isinstance(name, str) and name in self._types
        return Operand((name,), self._types[name]) if is_known else None


def _test(operand: Operand, node: Any) -> Truth:
    floating = pa.types.is_floating(operand.type)
    if isinstance(node, nodes.IsNa | nodes.NotNull):
        missing = either([operand.is_null(), operand.is_nan()]) if floating else operand.is_null()
        return missing if isinstance(node, nodes.IsNa) else ~missing
    if isinstance(node, nodes.Isin) and not floating:
        # Dask wraps the list in a graph that holds nothing else.
        wrapped = node.values.obj
        listed = wrapped.dask[wrapped.key]
        listed = getattr(listed, "value", listed)
        if isinstance(listed, np.ndarray | pd.Series):
            listed = listed.tolist()
        if isinstance(listed, list | tuple | set | frozenset | range):
            literals = [_literal(operand.type, value) for value in listed]
            if None not in literals:
                return _one_of(operand, [operand.is_in(literals)])
    if isinstance(node, FunctionMap) and (node.accessor, node.attr) == ("str", "startswith"):
        prefix = node.args[0] if len(node.args) == 1 and not node.kwargs else None
        if isinstance(prefix, str) and operand.type in _STRINGS:
            return _one_of(operand, [Truth.of(StartsWith(operand.path, prefix.encode()))])
    return UNTRANSLATED


def _one_of(operand: Operand, readings: Sequence[Truth]) -> Truth:
    """Return what covers each reading of a test, and a null being false."""
    return Truth(
        any_of(reading.true for reading in readings),
        any_of([IsNull(operand.path), *(reading.false for reading in readings)]),
        exact=False,
    )


def _literal(kind: pa.DataType, value: Any) -> Literal | None:
    """Return a value in a column's units, if pandas surely compares the two as they are."""
    types = pa.types
    if isinstance(value, np.integer | np.bool_):
        value = value.item()
    if types.is_integer(kind) and type(value) is int:
        return value
    if types.is_integer(kind) or kind in (pa.float32(), pa.float64()):
        is_exact = isinstance(value, int | float) and abs(value) < _EXACT_IN_DOUBLE
        return float(value) if is_exact else None
    if _is_moment(kind):
        is_naive = getattr(kind, "tz", None) is None
        if isinstance(value, np.datetime64 | dt.datetime):
            value = pd.Timestamp(value)
        if not isinstance(value, pd.Timestamp) or (value.tz is None) != is_naive:
            return None
        return comparand(kind, pa.scalar(int(value.asm8.view("int64")), pa.timestamp(value.unit)))
    if types.is_decimal(kind) and type(value) in (int, Decimal):
        number = Decimal(value)
        fits = number.is_finite() and len(f"{number:f}") <= 38
        return comparand(kind, pa.scalar(number)) if fits else None
    if kind in _STRINGS and isinstance(value, str):
        return value.encode()
    return int(value) if types.is_boolean(kind) and isinstance(value, bool) else None


def _is_moment(kind: pa.DataType) -> bool:
    """Dates are datetime64 too."""
    return bool(pa.types.is_timestamp(kind) or pa.types.is_date(kind))


def _parsed(text: str, zone: str | None) -> pd.Timestamp | None:
    """Only text that starts with a year: "now" means another time when the rows are tested."""
    if not text[:4].isdecimal():
        return None
    try:
        moment = pd.Timestamp(text)
        return moment.tz_localize(zone) if moment.tz is None else moment
    except ValueError:
        return None


def _chained(node: Any) -> list[Any]:
    """Return the terms of a chain of one operator, however long."""
    terms, pending = [], [node]
    while pending:
        term = pending.pop()
        if type(term) is type(node):
            pending += [term.right, term.left]
        else:
            terms.append(term)
    return terms
