"""Expressions, which give a value for each row: in filters, group keys, the arguments of
aggregates and computed columns. `model.predicate` has the bridges to and from predicates.

Each function below builds a call of the kernel's, whose list is in `expression/functions.rs`.
Unless it says otherwise, a call is null where an argument is. No type is converted implicitly.
A call fails in a row whose value does not fit its type, or on which hosts might disagree. That
raises `OutOfRangeError`, if the result depends on it.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import pyarrow as pa

from lakehouse_offload.model.columns import Path

Value = int | float | bytes
"""A value in the units of its column's type; see `model.values`."""


@dataclass(frozen=True)
class Expression:
    type: pa.DataType
    """Never a dictionary or an extension type, but that of the values in it."""


@dataclass(frozen=True)
class ColumnRef(Expression):
    """A column or a struct's field. A field of a null struct is null."""

    path: Path


@dataclass(frozen=True)
class LiteralValue(Expression):
    value: Value | None

    def __eq__(self, other: object) -> bool:
        # Unlike equality, the text of a float tells -0.0 from 0.0.
        return isinstance(other, LiteralValue) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))


@dataclass(frozen=True)
class Operation(Expression):
    arguments: tuple[Expression, ...]


@dataclass(frozen=True)
class Apply(Operation):
    function: str


_ARITHMETIC = {"+": "add", "-": "subtract", "*": "multiply", "/": "divide"}
_ARITHMETIC |= {"//": "quotient", "%": "remainder"}
_LITERAL_TYPES = {
    bool: pa.bool_(),
    int: pa.int64(),
    float: pa.float64(),
    str: pa.string(),
    bytes: pa.binary(),
}
_COMPARISONS = {"=": "equal", "!=": "not_equal", "<": "less", "<=": "less_or_equal"}


def literal(value: Value | str) -> LiteralValue:
    plain = value.encode() if isinstance(value, str) else value
    return LiteralValue(_LITERAL_TYPES[type(value)], int(plain) if type(plain) is bool else plain)


def call(function: str, kind: pa.DataType, *arguments: Expression | Value | str) -> Apply:
    parts = (one if isinstance(one, Expression) else literal(one) for one in arguments)
    return Apply(kind, tuple(parts), function)


def arithmetic(operator: str, left: Expression, right: Expression, kind: pa.DataType) -> Apply:
    """Apply +, - or * to two floats, or to two integers or decimals; / to two floats; or
    //, which rounds towards zero, or % to two integers.

    Decimals count as their unscaled integers, so their scales must already suit `kind`.
    """
    return Apply(kind, (left, right), _ARITHMETIC[operator])


def cast(argument: Expression, kind: pa.DataType) -> Apply:
    """Turn a number into a double, or an integer or decimal into one with no smaller a scale.

    A decimal fits a double only if its unscaled value is within 2**53.
    """
    return Apply(kind, (argument,), "cast")


def to_integer(argument: Expression, kind: pa.DataType) -> Apply:
    """Convert a whole float, or the integer that a boolean, a date or a time is stored as."""
    return Apply(kind, (argument,), "to_integer")


def comparison(
    operator: Literal["=", "!=", "<", "<=", ">", ">="], left: Expression, right: Expression
) -> Apply:
    """Compare two values of one type that is not nested. Strings compare by their bytes.

    NaN is the greatest float and equals itself, and -0.0 equals 0.0.
    """
    if ">" in operator:
        return Apply(pa.bool_(), (right, left), _COMPARISONS[operator.replace(">", "<")])
    return Apply(pa.bool_(), (left, right), _COMPARISONS[operator])


def negation(condition: Expression) -> Apply:
    return Apply(pa.bool_(), (condition,), "not")


def case(branches: Sequence[tuple[Expression, Expression]], otherwise: Expression) -> Apply:
    """Give the value of the first branch whose condition is true. The values have one type."""
    arguments = (*(part for branch in branches for part in branch), otherwise)
    return Apply(otherwise.type, arguments, "case")


def coalesce(*arguments: Expression) -> Apply:
    """Give the first argument that is not null. They have one type."""
    return Apply(arguments[0].type, arguments, "coalesce")


def fail_if(value: Expression, condition: Expression) -> Apply:
    return Apply(value.type, (value, condition), "fail_if")


def recover(value: Expression, otherwise: Expression) -> Apply:
    """Give `otherwise` in the rows where `value` fails."""
    return Apply(value.type, (value, otherwise), "recover")


def representative(value: Expression, by: Sequence[Expression] = ()) -> Apply:
    """A group key that does not tell groups apart: `by` does, together with the other keys.

    It is the value in a row that the keys cannot tell from the group's own rows.
    A row in which one of `by` fails is a group of its own.
    """
    return Apply(value.type, (value, *by), "representative")


def struct_field(struct: Expression, name: str) -> Apply:
    position = LiteralValue(pa.int32(), struct.type.get_field_index(name))
    return Apply(struct.type.field(name).type, (struct, position), "field")


def parts_of(expressions: Iterable[Expression]) -> Iterator[Expression]:
    """Yield these expressions and all that are inside them, as often as each is used."""
    pending = list(expressions)
    for expression in pending:
        yield expression
        if isinstance(expression, Operation):
            pending += expression.arguments


def paths_in(expressions: Iterable[Expression]) -> list[Path]:
    """Return each path that the expressions read, once."""
    paths = (part.path for part in parts_of(expressions) if isinstance(part, ColumnRef))
    return list(dict.fromkeys(paths))
