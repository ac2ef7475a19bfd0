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
from lakehouse_offload.filters.operands import Comparison, Operand, Translator
from lakehouse_offload.filters.truth import (
    UNTRANSLATED,
    Branch,
    Truth,
    both,
    either,
    opposite,
    translate,
)
from lakehouse_offload.model.columns import Column, Path
from lakehouse_offload.model.predicate import TRUE, Predicate, any_of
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
    return translate(condition, _DaskTranslator(columns, read).read).true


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


class _DaskTranslator(Translator):
    def __init__(self, columns: Sequence[Column], frame: Any) -> None:
        super().__init__([column for column in columns if not column.children])
        self._frame = frame

    def read(self, node: Any) -> Truth | Branch:
        if not isinstance(node, nodes.Expr):
            return UNTRANSLATED
        if isinstance(node, nodes.And | nodes.Or):
            return Branch(both if isinstance(node, nodes.And) else either, [node.left, node.right])
        if isinstance(node, nodes.Invert):
            return Branch(opposite, [node.frame])
        if isinstance(node, nodes.NE):
            return ~self.comparison(node.left, "=", node.right)
        if operator := _COMPARISONS.get(type(node)):
            return self.comparison(node.left, operator, node.right)
        if isinstance(node, nodes.Between):
            return self.between(node.frame, node.left, node.right, node.inclusive)
        if flag := self.operand(node):
            return flag.as_condition()
        operand = self.operand(node.operands[0])
        return _test(operand, node) if operand else UNTRANSLATED

    def path(self, node: Any) -> Path | None:
        if not isinstance(node, nodes.Projection) or node.frame._name != self._frame._name:
            return None
        name = node.operand("columns")
        return (name,) if isinstance(name, str) else None

    def compare(self, operand: Operand, operator: Comparison, node: Any) -> Truth:
        if isinstance(node, str) and _is_moment(operand.type):
            node = _parsed(node, getattr(operand.type, "tz", None))
        if (literal := _literal(operand.type, node)) is None:
            return UNTRANSLATED
        readings = [operand.compare(operator, literal)]
        if operand.type == pa.float32():
            # Whether NumPy first rounds the number to a float32 depends on how it was written.
            with np.errstate(over="ignore"):
                readings.append(operand.compare(operator, float(np.float32(node))))
        return _one_of(operand, readings)


def _test(operand: Operand, node: Any) -> Truth:
    floating = operand.is_floating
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
            return _one_of(operand, [operand.starts_with(prefix.encode())])
    return UNTRANSLATED


def _one_of(operand: Operand, readings: Sequence[Truth]) -> Truth:
    """Return what covers each reading of a test, and a null being false."""
    true, false = any_of(one.true for one in readings), any_of(one.false for one in readings)
    return operand.false_for_null(Truth(true, false, exact=False))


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
