"""Predicates: the filters that every front end translates into, and that statistics prune by.

Logic is SQL's: a test of a null is unknown, negated or not, and a row is kept only where the whole
predicate is true. `IsNull` and `KeyIn` are never unknown. Floats compare as IEEE 754 says: NaN
fails every comparison and equals nothing (so it passes every negated one), and -0.0 equals 0.0.
Negation lives in the tests, so that pruning and evaluation need only "true" and "not true".

Statistics understand the tests of one column. `Holds` makes a term of any other condition, and
`passes` puts a predicate inside an expression.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import pyarrow as pa

from lakehouse_offload.model.columns import Path
from lakehouse_offload.model.expression import Expression, Operation, paths_in
from lakehouse_offload.model.expression import Value as Value

Operator = Literal["<", "<=", ">", ">="]


@dataclass(frozen=True)
class Test:
    """A test of one column or struct field. A field of a null struct is null."""

    path: Path
    negated: bool = field(default=False, kw_only=True)


@dataclass(frozen=True)
class Compare(Test):
    operator: Operator
    value: Value


@dataclass(frozen=True)
class In(Test):
    """Equality with any of the values. With no values it is false, and unknown for a null."""

    values: tuple[Value, ...]
    """Sorted, distinct and free of NaN."""


@dataclass(frozen=True)
class InBitmap(Test):
    """The bit for a value is set. Values are stored as integers, and fit an int64."""

    first: int
    """The value that the lowest bit of the first byte stands for."""
    bits: bytes = field(repr=False)


@dataclass(frozen=True)
class IsNull(Test):
    """The only test that also takes structs, lists and maps."""


@dataclass(frozen=True)
class IsNan(Test):
    pass


@dataclass(frozen=True)
class HasSignBit(Test):
    """Tells -0.0 from 0.0 and -NaN from NaN, for hosts that hash or totally order floats."""


@dataclass(frozen=True)
class StartsWith(Test):
    prefix: bytes


@dataclass(frozen=True)
class Matches(Test):
    """A regular expression, in the syntax of Rust's `regex` crate, matches part of a string."""

    pattern: bytes


@dataclass(frozen=True)
class MayBeIn(Test):
    """A Bloom filter holds the value. It also passes a few values that it was never given."""

    bits: bytes = field(repr=False)
    key_count: int


@dataclass(frozen=True, eq=False)
class KeyIn:
    """Several columns together equal a row of `keys`, where null equals null."""

    paths: tuple[Path, ...]
    keys: pa.Table
    """One column for each path, of that path's type."""
    negated: bool = False


@dataclass(frozen=True)
class Holds:
    """A boolean expression is true, or if negated, false."""

    expression: Expression
    negated: bool = False


@dataclass(frozen=True)
class And:
    terms: tuple["Predicate", ...]


@dataclass(frozen=True)
class Or:
    terms: tuple["Predicate", ...]


Predicate = Test | KeyIn | Holds | And | Or


@dataclass(frozen=True)
class Passes(Operation):
    """A predicate as a boolean expression. Each of its `paths` stands for one argument."""

    predicate: Predicate
    paths: tuple[Path, ...]


TRUE = And(())
FALSE = Or(())
MAX_PREDICATE_DEPTH = 100


def passes(predicate: Predicate, operands: Mapping[Path, Expression]) -> Passes:
    """Return the predicate's truth, null if unknown, with an expression for each of its paths.

    `passes(StartsWith((), b"a"), {(): name})` tests a computed `name`.
    """
    paths = tuple(paths_of(predicate))
    return Passes(pa.bool_(), tuple(operands[path] for path in paths), predicate, paths)


def all_of(terms: Iterable[Predicate]) -> Predicate:
    """Return a flat conjunction."""
    flat = list(_flattened(terms, And))
    if FALSE in flat:
        return FALSE
    flat = _merge_lists(flat, negated=True)
    return flat[0] if len(flat) == 1 else And(tuple(flat))


def any_of(terms: Iterable[Predicate]) -> Predicate:
    """Return a flat disjunction."""
    flat = list(_flattened(terms, Or))
    if TRUE in flat:
        return TRUE
    flat = _merge_lists(flat, negated=False)
    return flat[0] if len(flat) == 1 else Or(tuple(flat))


def negate(predicate: Predicate) -> Predicate:
    """Return SQL's NOT. Not for a predicate in which FALSE stands for "unknown"."""
    if isinstance(predicate, And):
        return any_of(map(negate, predicate.terms))
    if isinstance(predicate, Or):
        return all_of(map(negate, predicate.terms))
    return replace(predicate, negated=not predicate.negated)


def not_true(predicate: Predicate) -> Predicate:
    """Return the predicate that keeps just the rows that this one drops, unknown ones included."""
    if isinstance(predicate, And):
        return any_of(map(not_true, predicate.terms))
    if isinstance(predicate, Or):
        return all_of(map(not_true, predicate.terms))
    if isinstance(predicate, Test) and not isinstance(predicate, IsNull):
        return any_of([negate(predicate), IsNull(predicate.path)])
    if isinstance(predicate, Holds):
        is_unknown = passes(IsNull(()), {(): predicate.expression})
        return any_of([negate(predicate), Holds(is_unknown)])
    return negate(predicate)


def conjuncts(predicate: Predicate) -> tuple[Predicate, ...]:
    return predicate.terms if isinstance(predicate, And) else (predicate,)


def paths_of(predicate: Predicate) -> list[Path]:
    """Return each path that the predicate tests, once."""
    if isinstance(predicate, And | Or):
        return list(dict.fromkeys(path for term in predicate.terms for path in paths_of(term)))
    if isinstance(predicate, Holds):
        return paths_in([predicate.expression])
    return list(predicate.paths) if isinstance(predicate, KeyIn) else [predicate.path]


def depth_of(predicate: Predicate) -> int:
    """Return how deeply ANDs and ORs nest, without recursing: it guards what does."""
    depth, level = 0, [predicate]
    while level := [term for node in level if isinstance(node, And | Or) for term in node.terms]:
        depth += 1
    return depth


def _flattened(terms: Iterable[Predicate], kind: type[And | Or]) -> Iterator[Predicate]:
    for term in terms:
        if isinstance(term, kind):
            yield from term.terms
        else:
            yield term


def _merge_lists(terms: list[Predicate], negated: bool) -> list[Predicate]:
    """Turn `x = 1 or x = 2`, and its negation, into one set lookup."""
    lists: dict[Path, list[In]] = {}
    merged = []
    for term in terms:
        if isinstance(term, In) and term.negated == negated:
            lists.setdefault(term.path, []).append(term)
        else:
            merged.append(term)
    for path, tests in lists.items():
        if len(tests) == 1:
            merged.append(tests[0])
        else:
            values = tuple(sorted({value for test in tests for value in test.values}))
            merged.append(In(path, values, negated=negated))
    return merged
