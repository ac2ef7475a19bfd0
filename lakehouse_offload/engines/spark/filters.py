"""What storage can test of the filters that Spark pushes. Spark tests the rows again."""

from collections.abc import Iterable, Sequence
from typing import Any

import pyarrow as pa
from pyspark.sql import datasource as spark

from lakehouse_offload.filters.arrow_literals import comparand
from lakehouse_offload.filters.operands import Comparison, FloatOrder, Operand
from lakehouse_offload.filters.truth import UNTRANSLATED, Truth
from lakehouse_offload.model.columns import Column, find_column
from lakehouse_offload.model.predicate import TRUE, Predicate, StartsWith, all_of
from lakehouse_offload.model.values import Literal, is_bytes

_COMPARISONS: dict[type, Comparison] = {
    spark.EqualTo: "=",
    spark.LessThan: "<",
    spark.LessThanOrEqual: "<=",
    spark.GreaterThan: ">",
    spark.GreaterThanOrEqual: ">=",
}


def necessary_predicate(columns: Sequence[Column], filters: Iterable[spark.Filter]) -> Predicate:
    """Return a predicate on `columns` that keeps at least the rows that pass all the filters."""
    return all_of(_translate(columns, pushed).true for pushed in filters)


def _translate(columns: Sequence[Column], pushed: Any) -> Truth:
    if isinstance(pushed, spark.Not):
        return ~_translate(columns, pushed.child)
    path = pushed.attribute
    if not any(column.name == path[0] for column in columns):
        return UNTRANSLATED
    operand = Operand(path, find_column(columns, path).type, FloatOrder.NAN_LAST)
    if isinstance(pushed, spark.IsNull | spark.IsNotNull):
        return operand.is_null() if isinstance(pushed, spark.IsNull) else ~operand.is_null()
    if isinstance(pushed, spark.In):
        literals = [_literal(operand, value) for value in pushed.value if value is not None]
        if None in literals:
            return UNTRANSLATED
        found = operand.is_in(literals)
        # Whether Spark finds -0.0 in a list with 0.0 depends on the length of the list.
        return Truth(found.true, TRUE, False) if pa.types.is_floating(operand.type) else found
    literal = _literal(operand, pushed.value)
    if literal is None:
        return UNTRANSLATED
    if operator := _COMPARISONS.get(type(pushed)):
        return operand.compare(operator, literal)
    if isinstance(pushed, spark.EqualNullSafe):
        return operand.compare("=", literal).is_true()
    if isinstance(pushed, spark.StringStartsWith) and isinstance(literal, bytes):
        return Truth.of(StartsWith(path, literal))
    return UNTRANSLATED


def _literal(operand: Operand, value: Any) -> Literal | None:
    """Spark has cast each literal to its column's type."""
    if value is None or (isinstance(value, str) and not is_bytes(operand.type)):
        return None
    return comparand(operand.type, pa.scalar(value))
