"""Translates pyiceberg's row filters into predicates that keep exactly the same rows.

pyiceberg binds a filter and has Arrow evaluate it. That is SQL's logic, except:
- IN with two or more values is false for a null, so NOT IN keeps nulls. It tells -0.0 from 0.0.
- Binding alone decides a null test of a required field, a NaN test of anything but floats, and a
  comparison with a number beyond the column's type. Nulls then fare like any other row.
"""

from functools import partial

import pyarrow as pa
from pyiceberg import expressions as iceberg
from pyiceberg.expressions import BooleanExpression

from lakehouse_offload.errors import InvalidInputError, UnsupportedError, error_like
from lakehouse_offload.filters.operands import Comparison, Operand
from lakehouse_offload.filters.truth import Branch, Truth, both, either, opposite, translate
from lakehouse_offload.formats.iceberg.filter_text import to_expression
from lakehouse_offload.formats.iceberg.literals import ColumnLiterals, OutOfRange
from lakehouse_offload.formats.iceberg.selection import ColumnNames
from lakehouse_offload.model.predicate import MAX_PREDICATE_DEPTH, TRUE, Predicate
from lakehouse_offload.model.source import Source
from lakehouse_offload.model.values import is_bytes

_OPERATORS: dict[type, Comparison] = {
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
    read = partial(_read, ColumnNames(source.columns, case_sensitive))
    truth = translate(expression, read, MAX_PREDICATE_DEPTH)
    if not truth.exact:  # Every test has a translation, so only the depth can be at fault.
        raise UnsupportedError(
            f"the filter nests AND and OR more than {MAX_PREDICATE_DEPTH} levels deep; flatten it"
        )
    return truth.true


def _read(names: ColumnNames, node: BooleanExpression) -> Truth | Branch:
    if isinstance(node, iceberg.And | iceberg.Or):
        return Branch(both if isinstance(node, iceberg.And) else either, [node.left, node.right])
    if isinstance(node, iceberg.Not):
        return Branch(opposite, [node.child])
    if isinstance(node, iceberg.AlwaysTrue | iceberg.AlwaysFalse):
        return Truth.constant(isinstance(node, iceberg.AlwaysTrue))
    return ~_test(names, node) if isinstance(node, _NEGATIONS) else _test(names, node)


def _test(names: ColumnNames, node: BooleanExpression) -> Truth:
    """Translate the positive form of a test."""
    term = getattr(node, "term", None)
    if not isinstance(term, iceberg.Reference):
        raise error_like(
            InvalidInputError,
            TypeError,
            f"cannot filter by {type(node).__name__}; use unbound tests of columns",
        )
    *parents, column = chain = names.find(term.name)
    if not all(isinstance(parent.type, pa.StructType) for parent in parents):
        raise InvalidInputError(
            f"cannot filter by {term.name!r}, which lies inside a list or a map"
        )
    operand = Operand(tuple(one.name for one in chain), column.type)
    if isinstance(node, iceberg.IsNull | iceberg.NotNull):
        return operand.is_null() if column.field.nullable else Truth.constant(False)
    if isinstance(node, iceberg.IsNaN | iceberg.NotNaN):
        return operand.is_nan() if operand.is_floating else Truth.constant(False)

    literals = ColumnLiterals(term.name, column.type)
    if isinstance(node, iceberg.SetPredicate):
        values = list({literals.bind(literal)[0] for literal in node.literals})
        if len(values) == 1:
            return operand.is_in(values)
        return operand.false_for_null(operand.is_in(values, signed_zero=True))
    assert isinstance(node, iceberg.LiteralPredicate)
    value, beyond = literals.bind(node.literal)
    if isinstance(node, iceberg.StartsWith | iceberg.NotStartsWith):
        if not (is_bytes(column.type) and isinstance(value, bytes)):
            raise InvalidInputError(f"LIKE needs text, but column {term.name!r} is {column.type}")
        return operand.starts_with(value)
    operator = _OPERATORS.get(type(node), "=")
    if beyond:
        return Truth.constant(operator[0] == ("<" if beyond is OutOfRange.ABOVE else ">"))
    return operand.compare(operator, value)
