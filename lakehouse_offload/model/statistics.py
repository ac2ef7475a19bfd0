"""What statistics prove about a predicate, for a manifest, a file or a row group alike."""

import bisect
import operator as operators
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lakehouse_offload.model.columns import Path
from lakehouse_offload.model.predicate import (
    FALSE,
    TRUE,
    And,
    Compare,
    In,
    IsNan,
    IsNull,
    MayBeIn,
    Or,
    Predicate,
    StartsWith,
    Test,
    Value,
    all_of,
    any_of,
)


@dataclass(frozen=True, slots=True)
class Bounds:
    """What a set of rows may hold in one column. The defaults claim nothing.

    "Ordinary" values are those that are neither null nor NaN. `lower` and `upper` enclose all of
    them, inclusively, and are never NaN themselves.
    """

    lower: Value | None = None
    upper: Value | None = None
    may_be_null: bool = True
    may_be_nan: bool = True
    """Pass False for types that have no NaN."""
    may_be_ordinary: bool = True
    attained: bool = False
    """Some rows hold exactly `lower` and `upper`: they were not truncated or rounded."""
    null_count: int | None = None

    @staticmethod
    def of_constant(value: Value | None) -> "Bounds":
        """Return the bounds of rows that all hold `value`."""
        if value is None or value != value:
            return Bounds(
                may_be_null=value is None, may_be_nan=value is not None, may_be_ordinary=False
            )
        return Bounds(
            value, value, may_be_null=False, may_be_nan=False, attained=True, null_count=0
        )


BoundsLookup = Callable[[Path], Bounds]
UNKNOWN = Bounds()


def no_bounds(_: Path) -> Bounds:
    return UNKNOWN


def simplify(predicate: Predicate, bounds_of: BoundsLookup) -> Predicate:
    """Return what is left to test in these rows: FALSE if none can match, TRUE if all do."""
    if isinstance(predicate, And):
        return all_of(simplify(term, bounds_of) for term in predicate.terms)
    if isinstance(predicate, Or):
        return any_of(simplify(term, bounds_of) for term in predicate.terms)
    if not isinstance(predicate, Test):
        return predicate
    bounds = bounds_of(predicate.path)
    if isinstance(predicate, In):
        predicate = _within(predicate, bounds)
    outcomes = _outcomes(predicate, bounds)
    if True not in outcomes:
        return FALSE
    return TRUE if outcomes == {True} else predicate


def estimate_selectivity(predicate: Predicate, bounds_of: BoundsLookup) -> float:
    """Guess the share of rows that match, taking values as uniform and columns as independent."""
    if isinstance(predicate, And | Or):
        rest = 1.0
        for term in predicate.terms:
            share = estimate_selectivity(term, bounds_of)
            rest *= share if isinstance(predicate, And) else 1 - share
        return rest if isinstance(predicate, And) else 1 - rest
    guess = (
        _share_in_range(predicate, bounds_of(predicate.path))
        if isinstance(predicate, Test)
        else None
    )
    if guess is None:
        guess = 0.3 if isinstance(predicate, Compare) else 0.05
    return 1 - guess if predicate.negated else guess


_EITHER = frozenset({True, False})
_HOLDS = {"<": operators.lt, "<=": operators.le, ">": operators.gt, ">=": operators.ge}


def _outcomes(test: Test, bounds: Bounds) -> set[bool]:
    """Return whether rows may be kept (True) and whether rows may be dropped (False)."""
    plain: set[bool] = set()
    if bounds.may_be_ordinary:
        plain |= _ordinary_outcomes(test, bounds.lower, bounds.upper)
    if bounds.may_be_nan:
        decided = isinstance(test, Compare | In | IsNull | IsNan | StartsWith)
        plain |= {isinstance(test, IsNan)} if decided else _EITHER
    outcomes = {outcome != test.negated for outcome in plain}
    if bounds.may_be_null:
        outcomes.add(isinstance(test, IsNull) and not test.negated)
    return outcomes


def _ordinary_outcomes(test: Test, lower: Any, upper: Any) -> frozenset[bool] | set[bool]:
    match test:
        case IsNull() | IsNan():
            return {False}
        case In(values=values):
            if not values:
                return {False}
            return {True} if lower is not None and lower == upper else _EITHER
        case Compare(operator=operator, value=value):
            # Comparisons are monotonic, so the ends decide; an open end lies beyond the value.
            keeps_low = "<" in operator
            at_lower = keeps_low if lower is None else _HOLDS[operator](lower, value)
            at_upper = not keeps_low if upper is None else _HOLDS[operator](upper, value)
            return {at_lower, at_upper}
        case StartsWith(prefix=prefix):
            size = len(prefix)
            if (lower is not None and lower[:size] > prefix) or (
                upper is not None and upper < prefix
            ):
                return {False}
            if lower is not None and upper is not None and lower[:size] == prefix == upper[:size]:
                return {True}
    return _EITHER


def _within(test: In, bounds: Bounds) -> In:
    """Drop the values that these rows cannot hold, so that they need not travel."""
    values: Any = test.values
    start = 0 if bounds.lower is None else bisect.bisect_left(values, bounds.lower)
    end = len(values) if bounds.upper is None else bisect.bisect_right(values, bounds.upper)
    if end - start == len(values):
        return test
    return In(test.path, values[start:end], negated=test.negated)


def _share_in_range(test: Test, bounds: Bounds) -> float | None:
    lower, upper = bounds.lower, bounds.upper
    if not (isinstance(lower, int | float) and isinstance(upper, int | float)):
        return None
    if not 0 < upper - lower < float("inf"):
        return None
    if isinstance(test, In) and isinstance(lower, int):
        return min(1.0, len(test.values) / (upper - lower + 1))
    if isinstance(test, MayBeIn):
        return min(1.0, test.key_count / (upper - lower + 1))
    if isinstance(test, Compare) and not isinstance(test.value, bytes):
        below = min(1.0, max(0.0, (test.value - lower) / (upper - lower)))
        return below if "<" in test.operator else 1 - below
    return None
