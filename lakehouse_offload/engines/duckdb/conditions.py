"""DuckDB's conditions as predicates. NaN is the greatest float there, and equals itself."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import pyarrow as pa

from lakehouse_offload import _native
from lakehouse_offload.engines.duckdb import patterns
from lakehouse_offload.engines.duckdb.expressions import (
    FLOATS,
    INTEGERS,
    OTHER,
    Call,
    Constant,
    Expression,
    Field,
    SqlType,
)
from lakehouse_offload.filters.operands import MIRRORED, Comparison, FloatOrder, Operand
from lakehouse_offload.filters.truth import UNTRANSLATED, Branch, Truth, both, either, opposite
from lakehouse_offload.model import expression as kernel
from lakehouse_offload.model.predicate import Holds, Matches
from lakehouse_offload.model.values import Literal, storage_type

_COMPARISONS: dict[str, Comparison] = {
    "COMPARE_EQUAL": "=",
    "COMPARE_NOTEQUAL": "!=",
    "COMPARE_LESSTHAN": "<",
    "COMPARE_LESSTHANOREQUALTO": "<=",
    "COMPARE_GREATERTHAN": ">",
    "COMPARE_GREATERTHANOREQUALTO": ">=",
}
_NEGATIONS = {
    "COMPARE_NOT_IN": "COMPARE_IN",
    "COMPARE_DISTINCT_FROM": "COMPARE_NOT_DISTINCT_FROM",
    "OPERATOR_IS_NOT_NULL": "OPERATOR_IS_NULL",
    "!~~": "~~",
    "!~~*": "~~*",
    "not_like_escape": "like_escape",
    "not_ilike_escape": "ilike_escape",
}
_MICROSECONDS_PER_DAY = 86_400 * 10**6
# Beyond this lie only DuckDB's infinities, which a cast does not scale.
_LAST_TIMESTAMP = 2**63 - 2
_MAX_PATTERN_BYTES = 2000


@dataclass(frozen=True)
class _Tested:
    """A column, seen through casts that lose nothing."""

    operand: Operand
    scale: int | None = None
    """How many units of the outermost cast make one of the column's."""

    def literal(self, constant: Constant) -> Literal | None:
        value = constant.value
        if self.scale is None or value is None or isinstance(value, bytes):
            return value
        return Fraction(value) / self.scale


def read_condition(condition: Expression) -> Truth | Branch:
    """The `Reader` of DuckDB's conditions."""
    if isinstance(condition, Constant):
        return Truth.constant(None if condition.value is None else bool(condition.value))
    if isinstance(condition, Field):
        return _operand(condition).as_condition()
    if condition.name in ("CONJUNCTION_AND", "CONJUNCTION_OR"):
        return Branch(both if condition.name == "CONJUNCTION_AND" else either, condition.arguments)
    if condition.name == "OPERATOR_NOT":
        return Branch(opposite, condition.arguments)
    truth = _test(_NEGATIONS.get(condition.name, condition.name), condition)
    return ~truth if condition.name in _NEGATIONS else truth


def _test(name: str, call: Call) -> Truth:
    arguments, operator = list(call.arguments), _COMPARISONS.get(name)
    if operator and isinstance(arguments[0], Constant):
        arguments, operator = arguments[::-1], MIRRORED[operator]
    if name == "OPERATOR_IS_NULL" and isinstance(arguments[0], Field):
        return _operand(arguments[0]).is_null()
    if operator and not isinstance(arguments[1], Constant):
        left, right = map(_column_value, arguments)
        if left and right and left.type == right.type:
            return Truth.of(Holds(kernel.comparison(operator, left, right)))
    constants = [one for one in arguments[1:] if isinstance(one, Constant)]
    if len(constants) != len(arguments) - 1 or not (tested := _tested(arguments[0], constants)):
        return UNTRANSLATED
    operand, values = tested.operand, [tested.literal(constant) for constant in constants]
    if operator:
        return operand.compare(operator, values[0])
    match name:
        case "COMPARE_IN":
            return operand.is_in(values)
        case "COMPARE_BETWEEN":
            above = operand.compare(">=" if call.options["lower_inclusive"] else ">", values[0])
            below = operand.compare("<=" if call.options["upper_inclusive"] else "<", values[1])
            return both([above, below])
        case "COMPARE_NOT_DISTINCT_FROM":
            return operand.is_null() if values[0] is None else operand.is_in(values).is_true()
        case "isnan":
            return operand.is_nan()
    return (
        _text_test(name, operand, values) if arguments[0].type.name == "VARCHAR" else UNTRANSLATED
    )


def _text_test(name: str, operand: Operand, values: Sequence[Literal | None]) -> Truth:
    texts = [value.decode() for value in values if isinstance(value, bytes)]
    if not texts or len(texts) < len(values) or len(texts[0]) > _MAX_PATTERN_BYTES:
        return UNTRANSLATED
    pattern: str | None = None
    match name, texts:
        case (("prefix" | "starts_with" | "^@"), [text]):
            return operand.starts_with(text.encode())
        case "contains", [text]:
            pattern = patterns.literal(text)
        case (("suffix" | "ends_with"), [text]):
            pattern = patterns.literal(text) + "$"
        case (("~~" | "like_escape" | "~~*" | "ilike_escape"), [text, *escape]):
            pattern = patterns.from_like(text, "".join(escape), name in ("~~*", "ilike_escape"))
        case (("regexp_matches" | "regexp_full_match"), [text, *options]):
            pattern = patterns.from_re2(text, "".join(options), name == "regexp_full_match")
    if pattern is None or not _native.takes_pattern(pattern.encode()):
        return UNTRANSLATED
    return Truth.of(Matches(operand.path, pattern.encode()))


def _operand(column: Field) -> Operand:
    return Operand(column.path, storage_type(column.arrow_type), FloatOrder.NAN_LAST)


def _column_value(expression: Expression) -> kernel.Expression | None:
    """Translate a column, or a cast of one that can neither fail nor round."""
    kind = expression.type
    match expression:
        case Field(path, stored) if kind != OTHER:
            return kernel.ColumnRef(storage_type(stored), path)
        case Call("OPERATOR_CAST", (Field() as inner,)) if column := _column_value(inner):
            if widening(inner.type, kind) or (inner.type.name, kind.name) == ("FLOAT", "DOUBLE"):
                if kind.name == "DECIMAL":
                    return kernel.cast(column, pa.decimal128(kind.width, kind.scale))
                if target := (INTEGERS | FLOATS).get(kind.name):
                    return kernel.cast(column, target)
    return None


def _tested(expression: Expression, constants: Sequence[Constant]) -> _Tested | None:
    kind = expression.type
    if kind == OTHER or any(constant.type != kind for constant in constants):
        return None
    if isinstance(expression, Field):
        return _Tested(_operand(expression))
    if not (isinstance(expression, Call) and expression.name == "OPERATOR_CAST"):
        return None
    if not isinstance(column := expression.arguments[0], Field):
        return None
    if (column.type.name, kind.name) == ("FLOAT", "DOUBLE"):
        return _Tested(_operand(column))
    numbers = [one.value for one in constants if isinstance(one.value, int | float)]
    if (column.type.name, kind.name) == ("DATE", "TIMESTAMP"):
        is_finite = all(abs(number) <= _LAST_TIMESTAMP for number in numbers)
        return _Tested(_operand(column), _MICROSECONDS_PER_DAY) if is_finite else None
    scale = widening(column.type, kind)
    return _Tested(_operand(column), scale) if scale and all(map(math.isfinite, numbers)) else None


def widening(source: SqlType, target: SqlType) -> int | None:
    """Return what a cast multiplies unscaled values by, if it keeps each of them exactly."""
    held = (-(2**53), 2**53) if target.name == "DOUBLE" else target.range
    if not source.range or not held or target.scale < source.scale:
        return None
    factor: int = 10 ** (target.scale - source.scale)
    lowest, highest = source.range
    return factor if held[0] <= lowest * factor and highest * factor <= held[1] else None
