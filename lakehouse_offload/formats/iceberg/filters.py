"""Translates pyiceberg's row filters into predicates that keep exactly the same rows.

pyiceberg binds a filter and has Arrow evaluate it. That is SQL's logic, except:
- IN with two or more values is false for a null, so NOT IN keeps nulls. It tells -0.0 from 0.0.
- Binding alone decides a null test of a required field, a NaN test of anything but floats, and a
  comparison with a number beyond the column's type. Nulls then fare like any other row.
"""

import math
from typing import Any

import pyarrow as pa
from pyiceberg import expressions as iceberg
from pyiceberg.expressions import BooleanExpression

from lakehouse_offload.errors import InvalidInputError, UnsupportedError, error_like
from lakehouse_offload.formats.iceberg.filter_text import to_expression
from lakehouse_offload.formats.iceberg.literals import Binder, OutOfRange
from lakehouse_offload.formats.iceberg.selection import ColumnNames
from lakehouse_offload.model.columns import Column, Path
from lakehouse_offload.model.predicate import (
    FALSE,
    MAX_PREDICATE_DEPTH,
    TRUE,
    HasSignBit,
    In,
    IsNan,
    IsNull,
    Operator,
    Predicate,
    StartsWith,
    all_of,
    any_of,
    negate,
)
from lakehouse_offload.model.source import Source
from lakehouse_offload.model.values import compare, is_bytes, is_in

_OPERATORS: dict[type, Operator] = {
    iceberg.LessThan: "<",
    iceberg.LessThanOrEqual: "<=",
    iceberg.GreaterThan: ">",
    iceberg.GreaterThanOrEqual: ">=",
}
_NEGATIONS = (
    iceberg.NotNull,
    iceberg.NotNaN,
    iceberg.NotIn,
    iceberg.NotEqualTo,
    iceberg.NotStartsWith,
)


def parse_filter(
    source: Source, row_filter: str | BooleanExpression, case_sensitive: bool = True
) -> Predicate:
    """Return a filter in pyiceberg's syntax as a predicate on the columns of any source."""
    expression = to_expression(row_filter)
    if isinstance(expression, iceberg.AlwaysTrue):
        return TRUE
    return _translate(expression, False, ColumnNames(source.columns, case_sensitive), depth=0)


def _translate(root: BooleanExpression, negated: bool, names: ColumnNames, depth: int) -> Predicate:
    """Walk one run of ANDs, or of ORs, in a loop. Only a change between the two recurses."""
    if depth > MAX_PREDICATE_DEPTH:
        raise UnsupportedError(
            f"the filter nests AND and OR more than {MAX_PREDICATE_DEPTH} levels deep; flatten it"
        )
    terms, pending = [], [(root, negated)]
    conjunction = None
    while pending:
        expression, negated = pending.pop()
        if isinstance(expression, iceberg.Not):
            pending.append((expression.child, not negated))
        elif isinstance(expression, iceberg.And | iceberg.Or):
            is_conjunction = isinstance(expression, iceberg.And) != negated
            if conjunction in (None, is_conjunction):
                conjunction = is_conjunction
                pending += [(expression.right, negated), (expression.left, negated)]
            else:
                terms.append(_translate(expression, negated, names, depth + 1))
        else:
            terms.append(_test(expression, negated != isinstance(expression, _NEGATIONS), names))
    return all_of(terms) if conjunction else any_of(terms)


def _test(expression: BooleanExpression, negated: bool, names: ColumnNames) -> Predicate:
    """Translate the positive form of a test, negated or not."""
    if isinstance(expression, iceberg.AlwaysTrue | iceberg.AlwaysFalse):
        return _constant(isinstance(expression, iceberg.AlwaysTrue) != negated)
    term = getattr(expression, "term", None)
    if not isinstance(term, iceberg.Reference):
        raise error_like(
            InvalidInputError,
            TypeError,
            f"cannot filter by {type(expression).__name__}; use unbound tests of columns",
        )
    path, column = _find(names, term.name)
    if isinstance(expression, iceberg.IsNull | iceberg.NotNull):
        return IsNull(path, negated=negated) if column.field.nullable else _constant(negated)
    if isinstance(expression, iceberg.IsNaN | iceberg.NotNaN):
        floating = pa.types.is_floating(column.type)
        return IsNan(path, negated=negated) if floating else _constant(negated)

    binder = Binder(term.name, column.type)
    if isinstance(expression, iceberg.SetPredicate):
        values = {binder.bind(literal)[0] for literal in expression.literals}
        return _membership(path, column.type, values, negated)
    assert isinstance(expression, iceberg.LiteralPredicate)
    value, beyond = binder.bind(expression.literal)
    if isinstance(expression, iceberg.StartsWith | iceberg.NotStartsWith):
        if not (is_bytes(column.type) and isinstance(value, bytes)):
            raise InvalidInputError(f"LIKE needs text, but column {term.name!r} is {column.type}")
        return StartsWith(path, value, negated=negated)
    operator = _OPERATORS.get(type(expression))
    if beyond:
        holds = operator is not None and ("<" in operator) == (beyond is OutOfRange.ABOVE)
        return _constant(holds != negated)
    if operator is None:
        return _membership(path, column.type, {value}, negated)
    comparison = compare(path, column.type, operator, value)
    return negate(comparison) if negated else comparison


def _membership(path: Path, kind: pa.DataType, values: set[Any], negated: bool) -> Predicate:
    test: Predicate = is_in(path, kind, values)
    if len(values) == 1:
        return negate(test) if negated else test
    if pa.types.is_floating(kind) and 0 in values:
        zero = next(value for value in values if value == 0)
        same_sign = HasSignBit(path, negated=math.copysign(1, zero) > 0)
        test = any_of([is_in(path, kind, values - {0}), all_of([In(path, (0.0,)), same_sign])])
    return any_of([IsNull(path), negate(test)]) if negated else test


def _find(names: ColumnNames, name: str) -> tuple[Path, Column]:
    chain = names.find(name)
    if not all(isinstance(parent.type, pa.StructType) for parent in chain[:-1]):
        raise InvalidInputError(f"cannot filter by {name!r}, which lies inside a list or a map")
    return tuple(column.name for column in chain), chain[-1]


def _constant(holds: bool) -> Predicate:
    return TRUE if holds else FALSE
