"""What storage can test of a Dask filter, under pandas' rules. pandas tests the rows again.

In pandas, a test of a missing value is false for some dtypes and NA for others, but never true.
A null float is NaN there.
"""

import datetime as dt
from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from dask.dataframe.dask_expr import _expr as nodes
from dask.dataframe.dask_expr._accessor import FunctionMap, PropertyMap

from lakehouse_offload.engines.dask.values import of_accessor, of_operator
from lakehouse_offload.filters.arrow_literals import comparand
from lakehouse_offload.filters.computed import ComputingTranslator
from lakehouse_offload.filters.operands import Comparison, Operand
from lakehouse_offload.filters.truth import (
    UNTRANSLATED,
    Branch,
    Truth,
    both,
    either,
    opposite,
)
from lakehouse_offload.model.columns import Column, Path
from lakehouse_offload.model.expression import Expression
from lakehouse_offload.model.predicate import TRUE, Predicate, any_of
from lakehouse_offload.model.values import Literal

_COMPARISONS: dict[type, Comparison] = {
    nodes.EQ: "=",
    nodes.LT: "<",
    nodes.LE: "<=",
    nodes.GT: ">",
    nodes.GE: ">=",
}
_OPERATORS = {nodes.Add: "+", nodes.Sub: "-", nodes.Mul: "*"}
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
    return _DaskTranslator(columns, read).necessary(condition)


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


class _DaskTranslator(ComputingTranslator):
    def __init__(self, columns: Sequence[Column], frame: Any) -> None:
        super().__init__([column for column in columns if not column.children])
        self._frame = frame
        self._names = {column.name for column in columns}

    def read_node(self, node: Any) -> Truth | Branch:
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

    def comparison(self, left: Any, operator: Comparison, right: Any) -> Truth:
        truth = super().comparison(left, operator, right)
        if isinstance(left, nodes.Expr) and isinstance(right, nodes.Expr):
            # A column of dates is datetime64, and so unlike what `dt.date` gives.
            sides = (left, right)
            is_object = any(isinstance(one, PropertyMap) and one.attr == "date" for one in sides)
            return UNTRANSLATED if is_object else replace(truth.is_true(), exact=False)
        return truth

    def compute(self, node: Any) -> Expression | None:
        if isinstance(node, FunctionMap | PropertyMap) and (series := self.value(node.frame)):
            is_call = isinstance(node, FunctionMap)
            arguments, keywords = (list(node.args), node.kwargs) if is_call else ([], {})
            return of_accessor(node.accessor, node.attr, series, arguments, keywords)
        if operator := _OPERATORS.get(type(node)):
            sides = [
                self.value(one) if isinstance(one, nodes.Expr) else one for one in node.operands
            ]
            return of_operator(operator, *sides)
        return None

    def path(self, node: Any) -> Path | None:
        if not isinstance(node, nodes.Projection) or node.frame._name != self._frame._name:
            return None
        name = node.operand("columns")
        return (name,) if isinstance(name, str) else None

    def compare(self, operand: Operand, operator: Comparison, node: Any) -> Truth:
        if operand.type == pa.date32() and operand.path[0] not in self._names:
            # `dt.date` gives Python's dates, which equal neither text nor timestamps.
            if type(node) is not dt.date:
                return UNTRANSLATED
            return _one_of(operand, [operand.compare(operator, pa.scalar(node).value)])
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
    if isinstance(node, FunctionMap) and node.accessor == "str" and operand.type in _STRINGS:
        keywords = {
            key: value for key, value in node.kwargs.items() if (key, value) != ("na", False)
        }
        match node.attr, node.args, list(keywords.items()):
            case "startswith", [str(prefix)], []:
                return _one_of(operand, [operand.starts_with(prefix.encode())])
            case "endswith", [str(suffix)], []:
                return _one_of(operand, [operand.ends_with(suffix)])
            case "contains", [str(part)], [("regex", False)]:
                return _one_of(operand, [operand.contains(part)])
            case "contains", [str(part)], [] if not set(part) & set(r"\.^$*+?{}[]|()"):
                return _one_of(operand, [operand.contains(part)])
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
