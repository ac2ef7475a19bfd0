"""Filters written as pyarrow Expressions, with the meaning that pyarrow gives them in memory."""

import functools
import operator as operators
from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from lakehouse_offload.engines.arrow.expression_tree import Call, Constant, Field, Node, nodes_of
from lakehouse_offload.filters.arrow_literals import comparand, members
from lakehouse_offload.filters.operands import MIRRORED, Comparison, Operand
from lakehouse_offload.filters.sql_tree import like
from lakehouse_offload.filters.truth import MAX_NESTING, UNKNOWN, UNTRANSLATED, Truth, both, either
from lakehouse_offload.model.columns import Column, find_column
from lakehouse_offload.model.predicate import TRUE, Predicate, StartsWith, all_of, any_of
from lakehouse_offload.model.values import is_bytes

COMPARISONS: dict[str, Comparison] = {
    "equal": "=",
    "not_equal": "!=",
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
}
_MATCH_NULLS, _SKIP_NULLS = 0, 1


@dataclass(frozen=True)
class SplitExpression:
    """A row matches if it passes `predicate`, and then pyarrow finds `residual` true."""

    predicate: Predicate = TRUE
    residual: pc.Expression | None = None


def split_expression(columns: Sequence[Column], expression: pc.Expression) -> SplitExpression:
    """Translate an expression that binds to the schema. Only `columns` are tested in storage."""
    nodes = nodes_of(expression)
    if nodes is None:
        return SplitExpression(residual=expression)
    translator = _Translator(columns)
    terms = _chained(nodes[-1], "and_kleene")
    truths = [translator.translate(term, 0) for term in terms]
    left = [term.expression for term, truth in zip(terms, truths, strict=True) if not truth.exact]
    return SplitExpression(
        all_of(truth.true for truth in truths),
        functools.reduce(operators.and_, left) if left else None,
    )


def names_in(expression: pc.Expression) -> set[str] | None:
    """Return the top-level columns that an expression reads. None if it needs them all."""
    nodes = nodes_of(expression)
    if nodes is None:
        return None
    return {node.path[0] for node in nodes if isinstance(node, Field)}


class _Translator:
    def __init__(self, columns: Sequence[Column]) -> None:
        self._columns = columns
        self._names = {column.name for column in columns}

    def translate(self, node: Node, depth: int) -> Truth:
        if isinstance(node, Constant):
            value = node.value.as_py()
            return Truth.constant(value) if isinstance(value, bool | None) else UNTRANSLATED
        if isinstance(node, Field):
            flag = self._operand(node)
            return flag.compare("=", 1) if flag and flag.type == pa.bool_() else UNTRANSLATED
        if depth > MAX_NESTING:
            return UNTRANSLATED
        if node.function in ("and_kleene", "or_kleene"):
            terms = (self.translate(term, depth + 1) for term in _chained(node, node.function))
            return both(terms) if node.function == "and_kleene" else either(terms)
        if node.function == "invert":
            return ~self.translate(node.arguments[0], depth + 1)
        if node.function == "if_else":
            return self._choice(*(self.translate(term, depth + 8) for term in node.arguments))
        if operator := COMPARISONS.get(node.function):
            return self._comparison(node.arguments[0], operator, node.arguments[1])
        operand = self._operand(node.arguments[0]) if len(node.arguments) == 1 else None
        return _test(operand, node) if operand else UNTRANSLATED

    @staticmethod
    def _choice(condition: Truth, then: Truth, otherwise: Truth) -> Truth:
        """DuckDB and Polars wrap `is_in` like this, to make it unknown for a null."""
        chosen = [(condition.true, then), (condition.false, otherwise)]
        return Truth(
            any_of(all_of([where, value.true]) for where, value in chosen),
            any_of(all_of([where, value.false]) for where, value in chosen),
            condition.exact and then.exact and otherwise.exact,
        )

    def _comparison(self, left: Node, operator: Comparison, right: Node) -> Truth:
        if isinstance(left, Constant):
            left, operator, right = right, MIRRORED[operator], left
        operand = self._operand(left)
        if operand is None or not isinstance(right, Constant):
            return UNTRANSLATED
        if not right.value.is_valid:
            return UNKNOWN
        literal = comparand(operand.type, right.value)
        return UNTRANSLATED if literal is None else operand.compare(operator, literal)

    def _operand(self, node: Node) -> Operand | None:
        if not isinstance(node, Field) or node.path[0] not in self._names:
            return None
        return Operand(node.path, find_column(self._columns, node.path).type)


def _test(operand: Operand, node: Call) -> Truth:
    options = node.options
    match node.function:
        case "is_valid":
            return ~operand.is_null()
        case "is_null":
            nan_too = options is not None and options["nan_is_null"].as_py()
            if nan_too and pa.types.is_floating(operand.type):
                return either([operand.is_null(), operand.is_nan()])
            return operand.is_null()
        case "is_nan" if pa.types.is_floating(operand.type):
            return operand.is_nan()
        case "is_in" if options is not None:
            return _is_in(operand, options)
        case "starts_with" | "match_like" if options is not None and is_bytes(operand.type):
            if options["ignore_case"].as_py():
                return UNTRANSLATED
            if node.function == "match_like":
                return like(operand, options["pattern"].as_py(), "\\")
            return Truth.of(StartsWith(operand.path, options["pattern"].as_py().encode()))
    return UNTRANSLATED


def _is_in(operand: Operand, options: pa.StructScalar) -> Truth:
    """pyarrow looks up bit patterns, and by default says true or false for a null."""
    value_set, nulls = options["value_set"].values, options["null_matching_behavior"].as_py()
    values = members(operand.type, value_set)
    if values is None or nulls not in (_MATCH_NULLS, _SKIP_NULLS):
        return UNTRANSLATED
    found = operand.is_in(values, signed_zero=True)
    if any(value != value for value in values):
        # Only the host can tell one NaN from another.
        found = either([found, both([operand.is_nan(), UNTRANSLATED])])
    if nulls == _MATCH_NULLS and value_set.null_count:
        return either([found, operand.is_null()])
    return Truth(found.true, either([~found, operand.is_null()]).true, found.exact)


def _chained(node: Node, function: str) -> list[Node]:
    """Return the terms of a chain of one function, however long, from left to right."""
    terms, pending = [], [node]
    while pending:
        term = pending.pop()
        if isinstance(term, Call) and term.function == function:
            pending += reversed(term.arguments)
        else:
            terms.append(term)
    return terms
