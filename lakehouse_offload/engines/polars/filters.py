"""What storage can test of a Polars expression. Polars tests the rows that arrive again.

This module alone reads the JSON that Polars serialises expressions to. What it does not recognise
there is not pushed.
"""

import io
import json
from collections.abc import Sequence
from typing import Any

import polars as pl
import pyarrow as pa

from lakehouse_offload.filters.arrow_literals import comparand, members
from lakehouse_offload.filters.operands import MIRRORED, Comparison, FloatOrder, Operand
from lakehouse_offload.filters.truth import MAX_NESTING, UNKNOWN, UNTRANSLATED, Truth, both, either
from lakehouse_offload.model.columns import Column, Path, find_column
from lakehouse_offload.model.predicate import TRUE, Predicate, StartsWith
from lakehouse_offload.model.values import is_bytes

_COMPARISONS: dict[str, Comparison] = {
    "Eq": "=",
    "NotEq": "!=",
    "Lt": "<",
    "LtEq": "<=",
    "Gt": ">",
    "GtEq": ">=",
}
_FLOATS = {"Float32": pl.Float32, "Float64": pl.Float64}


def necessary_predicate(columns: Sequence[Column], expression: pl.Expr) -> Predicate:
    """Return a predicate on `columns` that keeps at least the rows that Polars would."""
    try:
        tree = json.loads(expression.meta.serialize(format="json"))
    except (pl.exceptions.PolarsError, RecursionError):
        return TRUE  # a Python function that does not pickle, or thousands of levels
    return _Translator(columns).translate(tree, 0).true


class _Translator:
    def __init__(self, columns: Sequence[Column]) -> None:
        self._columns = columns

    def translate(self, node: Any, depth: int) -> Truth:
        if depth > MAX_NESTING:
            return UNTRANSLATED
        match node:
            case {"BinaryExpr": {"op": "And" | "Or" as operator}}:
                terms = (self.translate(term, depth + 1) for term in _chained(node, operator))
                return both(terms) if operator == "And" else either(terms)
            case {"BinaryExpr": {"left": left, "op": str(name), "right": right}}:
                if name in _COMPARISONS:
                    return self._comparison(left, _COMPARISONS[name], right)
            case {"Function": {"function": {"Boolean": "Not"}, "input": [term]}}:
                return ~self.translate(term, depth + 1)
            case {"Function": {"function": {"Boolean": {"IsBetween": {"closed": closed}}}}}:
                tested, lower, upper = node["Function"]["input"]
                above: Comparison = ">=" if closed in ("Both", "Left") else ">"
                below: Comparison = "<=" if closed in ("Both", "Right") else "<"
                return both(
                    [self._comparison(tested, above, lower), self._comparison(tested, below, upper)]
                )
            case {"Function": {"function": function, "input": [tested, *arguments]}}:
                if operand := self._operand(tested):
                    return _test(operand, function, arguments)
        flag = self._operand(node)
        return flag.compare("=", 1) if flag and flag.type == pa.bool_() else UNTRANSLATED

    def _comparison(self, left: Any, operator: Comparison, right: Any) -> Truth:
        if "Literal" in left:
            left, operator, right = right, MIRRORED[operator], left
        operand, values = self._operand(left), _literal(right)
        if operand is None or values is None or not _is_comparable(operand, values.dtype):
            return UNTRANSLATED
        if values.has_nulls():
            return UNKNOWN
        literal = comparand(operand.type, _arrow(values)[0])
        return UNTRANSLATED if literal is None else operand.compare(operator, literal)

    def _operand(self, node: Any) -> Operand | None:
        path = _path(node)
        if path is None or not any(column.name == path[0] for column in self._columns):
            return None
        return Operand(path, find_column(self._columns, path).type, FloatOrder.NAN_LAST)


def _test(operand: Operand, function: Any, arguments: list[Any]) -> Truth:
    argument = _literal(arguments[0]) if len(arguments) == 1 else None
    if argument is not None and argument.has_nulls():
        return UNTRANSLATED
    match function:
        case {"Boolean": "IsNull"}:
            return operand.is_null()
        case {"Boolean": "IsNotNull"}:
            return ~operand.is_null()
        case {"Boolean": "IsNan" | "IsNotNan" as name} if pa.types.is_floating(operand.type):
            return operand.is_nan() if name == "IsNan" else ~operand.is_nan()
        case {"StringExpr": "StartsWith"} if argument is not None and is_bytes(operand.type):
            return Truth.of(StartsWith(operand.path, argument.item().encode()))
        case {"Boolean": {"IsIn": {"nulls_equal": False}}} if argument is not None:
            listed = argument.item()
            if isinstance(listed, pl.Series) and _is_comparable(operand, listed.dtype):
                values = members(operand.type, _arrow(listed))
                return UNTRANSLATED if values is None else operand.is_in(values)
    return UNTRANSLATED


def _is_comparable(operand: Operand, given: pl.DataType) -> bool:
    """Tell whether Polars compares the values as they are, without rounding either side."""
    own = pl.Schema(pa.schema([("value", operand.type)]))["value"]
    if own.is_integer() or own.is_decimal():
        return given.is_integer() == own.is_integer() and given.is_decimal() == own.is_decimal()
    return own == given


def _literal(node: Any) -> pl.Series | None:
    match node:
        case {"Literal": {"Scalar": {**scalar}}}:
            ((kind, value),) = scalar.items()
            if kind in _FLOATS:
                # JSON has null for NaN and both infinities, and Polars may misread a last digit.
                return None if value is None else pl.Series([value], dtype=_FLOATS[kind])
            if kind in ("Int128", "UInt128"):  # Arrow has no such types
                return None
            try:
                text = io.StringIO(json.dumps(node))
                return pl.select(pl.Expr.deserialize(text, format="json")).to_series()
            except pl.exceptions.PolarsError:
                return None
    return None


def _arrow(values: pl.Series) -> pa.Array:
    return values.to_arrow(compat_level=pl.CompatLevel.oldest())


def _path(node: Any) -> Path | None:
    match node:
        case {"Column": str(name)}:
            return (name,)
        case {"Function": {"function": {"StructExpr": {"FieldByName": name}}, "input": [parent]}}:
            path = _path(parent)
            return path and (*path, name)
    return None


def _chained(node: Any, operator: str) -> list[Any]:
    """Return the terms of a chain of one operator, however long."""
    terms, pending = [], [node]
    while pending:
        match term := pending.pop():
            case {"BinaryExpr": {"left": left, "op": found, "right": right}} if found == operator:
                pending += [right, left]
            case _:
                terms.append(term)
    return terms
