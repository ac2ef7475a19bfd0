"""Translates a sqlglot condition. What differs between SQL engines comes in as `SqlRules`."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pyarrow as pa
from sqlglot import exp

from lakehouse_offload.filters.operands import MIRRORED, Comparison, FloatOrder, Operand
from lakehouse_offload.filters.truth import MAX_NESTING, UNTRANSLATED, Truth, both, either
from lakehouse_offload.model.columns import Column, Path, find_column
from lakehouse_offload.model.predicate import TRUE, StartsWith
from lakehouse_offload.model.values import Literal

TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view())

_COMPARISONS: dict[type[exp.Expr], Comparison] = {
    exp.EQ: "=",
    exp.NEQ: "!=",
    exp.LT: "<",
    exp.LTE: "<=",
    exp.GT: ">",
    exp.GTE: ">=",
}


@dataclass(frozen=True)
class SqlRules:
    """One engine's meaning of a comparison."""

    floats: FloatOrder
    coerce: Callable[[pa.DataType, Sequence[exp.Expr]], Sequence[Literal] | None]
    """Gives the values that a column of this type is compared with, in its units, when these
    non-null expressions stand in one test. None if they are not constant, or if it is unsure."""
    like_escape: str | None = None
    hashed_list_size: int | None = None
    """IN lists of at least this many items tell -0.0 from 0.0."""


class SqlTranslator:
    """Names must be spelled as `columns` spell them, with no table qualifier."""

    def __init__(self, columns: Sequence[Column], rules: SqlRules) -> None:
        self._columns = columns
        self._rules = rules

    def translate(self, node: exp.Expr, depth: int = 0) -> Truth:
        node = node.unnest()
        if depth > MAX_NESTING:
            return UNTRANSLATED
        if isinstance(node, exp.And | exp.Or):
            terms = (self.translate(term, depth + 1) for term in _chained(node))
            return both(terms) if isinstance(node, exp.And) else either(terms)
        if isinstance(node, exp.Not):
            return ~self.translate(node.this, depth + 1)
        truth = self._is(node, depth) if isinstance(node, exp.Is) else self._test(node)
        return ~truth if node.args.get("negate") else truth

    def _is(self, node: exp.Is, depth: int) -> Truth:
        if isinstance(node.expression, exp.Null):
            if operand := self._operand(node.this):
                return operand.is_null()
            return self.translate(node.this, depth + 1).is_unknown()
        if isinstance(node.expression, exp.Boolean):
            tested = self.translate(node.this, depth + 1)
            return (tested if node.expression.this else ~tested).is_true()
        return UNTRANSLATED

    def _test(self, node: exp.Expr) -> Truth:
        if isinstance(node, exp.Boolean | exp.Null):
            return Truth.constant(node.this)
        if operator := _COMPARISONS.get(type(node)):
            return self._comparison(node.this, operator, node.expression)
        if isinstance(node, exp.NullSafeEQ | exp.NullSafeNEQ):
            same = self._not_distinct(node.this, node.expression)
            return same if isinstance(node, exp.NullSafeEQ) else ~same
        if flag := self._operand(node):
            return flag.compare("=", 1) if pa.types.is_boolean(flag.type) else UNTRANSLATED
        operand = self._operand(node.this) if isinstance(node.this, exp.Expr) else None
        return self._test_of(operand, node) if operand else UNTRANSLATED

    def _test_of(self, operand: Operand, node: exp.Expr) -> Truth:
        match node:
            case exp.In() if node.expressions:
                if (values := self._values(operand, node.expressions)) is not None:
                    hashed = self._rules.hashed_list_size
                    return operand.is_in(values, hashed is not None and len(values) >= hashed)
            case exp.Between() if not node.args.get("symmetric"):
                if ends := self._values(operand, [node.args["low"], node.args["high"]]):
                    return both([operand.compare(">=", ends[0]), operand.compare("<=", ends[1])])
            case exp.IsNan() if pa.types.is_floating(operand.type):
                return operand.is_nan()
            case exp.StartsWith() if operand.type in TEXT_TYPES and node.expression.is_string:
                return Truth.of(StartsWith(operand.path, node.expression.name.encode()))
            case exp.Like() if operand.type in TEXT_TYPES and node.expression.is_string:
                return like(operand, node.expression.name, self._rules.like_escape)
        return UNTRANSLATED

    def _comparison(self, left: exp.Expr, operator: Comparison, right: exp.Expr) -> Truth:
        operand = self._operand(left)
        if operand is None:
            operand, operator, right = self._operand(right), MIRRORED[operator], left
        if operand and (values := self._values(operand, [right])):
            return operand.compare(operator, values[0])
        return UNTRANSLATED

    def _not_distinct(self, left: exp.Expr, right: exp.Expr) -> Truth:
        if isinstance(right, exp.Null) and (operand := self._operand(left)):
            return operand.is_null()
        if isinstance(left.unnest(), exp.Null) or isinstance(right.unnest(), exp.Null):
            return UNTRANSLATED
        return self._comparison(left, "=", right).is_true()

    def _values(self, operand: Operand, nodes: Sequence[exp.Expr]) -> list[Literal | None] | None:
        values = self._rules.coerce(operand.type, [n for n in nodes if not isinstance(n, exp.Null)])
        if values is None:
            return None
        remaining = iter(values)
        return [None if isinstance(node, exp.Null) else next(remaining) for node in nodes]

    def _operand(self, node: exp.Expr) -> Operand | None:
        path = _path(node)
        if path is None:
            return None
        return Operand(path, find_column(self._columns, path).type, self._rules.floats)


def like(operand: Operand, pattern: str, escape: str | None) -> Truth:
    """Translate LIKE: exactly if the pattern is a word or a prefix, else by its fixed start."""
    if escape and escape in pattern:
        start, rest = re.split(f"[%_{re.escape(escape)}]", pattern, maxsplit=1)[0], None
    else:
        start = re.split("[%_]", pattern, maxsplit=1)[0]
        rest = pattern[len(start) :]
    if rest == "":
        return operand.compare("=", start.encode())
    prefix = StartsWith(operand.path, start.encode())
    if rest and not rest.strip("%"):
        return Truth.of(prefix)
    return Truth(prefix, TRUE, exact=False) if start else UNTRANSLATED


def _chained(node: exp.And | exp.Or) -> list[exp.Expr]:
    """Return the terms of a chain of one operator, however long, from left to right."""
    terms = []
    pending: list[exp.Expr] = [node]
    while pending:
        term = pending.pop().unnest()
        if type(term) is type(node):
            pending += [term.expression, term.this]
        else:
            terms.append(term)
    return terms


def _path(node: exp.Expr) -> Path | None:
    node = node.unnest()
    if isinstance(node, exp.Column) and isinstance(node.this, exp.Identifier):
        return tuple(part.name for part in node.parts)
    if isinstance(node, exp.Dot) and isinstance(node.expression, exp.Identifier):
        parent = _path(node.this)
        return parent and (*parent, node.expression.name)
    return None
