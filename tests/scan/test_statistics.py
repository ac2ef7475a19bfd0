"""Pruning may keep too much, never too little."""

import math
import operator
from fractions import Fraction

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lakehouse_offload.model.predicate import (
    FALSE,
    TRUE,
    And,
    Compare,
    In,
    IsNan,
    IsNull,
    Or,
    StartsWith,
    all_of,
    any_of,
    negate,
)
from lakehouse_offload.model.statistics import Bounds, simplify
from lakehouse_offload.model.values import compare

X = ("x",)
OPERATORS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def holds(predicate, value):
    if isinstance(predicate, And | Or):
        combine = all if isinstance(predicate, And) else any
        return combine(holds(term, value) for term in predicate.terms)
    if isinstance(predicate, IsNull):
        return (value is None) != predicate.negated
    if value is None:
        return False
    match predicate:
        case Compare():
            plain = OPERATORS[predicate.operator](value, predicate.value)
        case In():
            plain = any(value == listed for listed in predicate.values)
        case IsNan():
            plain = value != value
        case StartsWith():
            plain = value.startswith(predicate.prefix)
    return plain != predicate.negated


def predicates(values, *others):
    tests = st.one_of(
        st.builds(Compare, st.just(X), st.sampled_from(list(OPERATORS)), values),
        st.sets(values, max_size=3).map(lambda listed: In(X, tuple(sorted(listed)))),
        st.just(IsNull(X)),
        *others,
    )
    return st.recursive(
        tests,
        lambda inner: (
            inner.map(negate)
            | st.lists(inner, min_size=2, max_size=3).map(all_of)
            | st.lists(inner, min_size=2, max_size=3).map(any_of)
        ),
        max_leaves=5,
    )


floats = st.sampled_from([-math.inf, -1.0, -0.0, 0.0, 1.0, 2.0, math.inf])
texts = st.sampled_from([b"", b"a", b"ab", b"abc", b"b", b"\xff"])
cases = st.one_of(
    st.tuples(
        predicates(floats, st.just(IsNan(X))),
        st.lists(floats | st.sampled_from([None, math.nan]), min_size=1, max_size=4),
    ),
    st.tuples(
        predicates(texts, st.builds(StartsWith, st.just(X), texts)),
        st.lists(texts | st.none(), min_size=1, max_size=4),
    ),
)


@settings(derandomize=True, max_examples=1000, deadline=None, database=None)
@given(cases, st.sets(st.sampled_from(["lower", "upper", "may_be_null", "may_be_nan"])))
def test_what_is_left_to_test_keeps_the_same_rows(case, unknown):
    predicate, column = case
    ordinary = [value for value in column if value is not None and value == value]
    known = {
        "lower": min(ordinary, default=None),
        "upper": max(ordinary, default=None),
        "may_be_null": None in column,
        "may_be_nan": any(value != value for value in column),
        "may_be_ordinary": bool(ordinary),
    }
    bounds = Bounds(**{name: fact for name, fact in known.items() if name not in unknown})
    rest = simplify(predicate, lambda _: bounds)
    assert [holds(rest, value) for value in column] == [holds(predicate, value) for value in column]


@pytest.mark.parametrize(
    ("predicate", "rest"),
    [
        (Compare(X, "<", 10), FALSE),
        (Compare(X, "<=", 20), TRUE),
        (In(X, (5, 15, 25)), In(X, (15,))),
        (In(X, (5, 25), negated=True), TRUE),
        (IsNull(X), FALSE),
        (all_of([Compare(X, ">", 0), Compare(X, "<", 15)]), Compare(X, "<", 15)),
    ],
)
def test_bounds_settle_what_they_can(predicate, rest):
    assert (
        simplify(predicate, lambda _: Bounds(10, 20, may_be_null=False, may_be_nan=False)) == rest
    )


@pytest.mark.parametrize("sign", OPERATORS)
@pytest.mark.parametrize(
    ("kind", "column", "literals"),
    [
        (pa.int8(), [-128, 1, 2, 127], [Fraction(3, 2), 2, 128, -129, math.inf, math.nan]),
        (pa.float64(), [2.0**53, 2.0**53 + 2, math.nan], [2**53 + 1, Fraction(1, 3)]),
    ],
)
def test_a_literal_that_does_not_fit_its_column_compares_exactly(sign, kind, column, literals):
    for literal in literals:
        test = compare(X, kind, sign, literal)
        assert [holds(test, value) for value in column] == [
            OPERATORS[sign](value, literal) for value in column
        ]
        assert not holds(test, None)
        assert not holds(negate(test), None)
