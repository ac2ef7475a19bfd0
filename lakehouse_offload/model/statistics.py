"""What statistics prove about a predicate, for a manifest, a file or a row group alike.

The rule for a single test is native (`cls/python/src/bounds.rs`), since each row group needs it.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from lakehouse_offload import _native
from lakehouse_offload.model.columns import Path
from lakehouse_offload.model.predicate import (
    FALSE,
    TRUE,
    And,
    Compare,
    In,
    InBitmap,
    MayBeIn,
    Or,
    Predicate,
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
Verdict = tuple[bool, bool, tuple[int, int]]
"""See `_native.verdict`."""


def no_bounds(_: Path) -> Bounds:
    return UNKNOWN


def simplify(predicate: Predicate, bounds_of: BoundsLookup) -> Predicate:
    """Return what is left to test in these rows: FALSE if none can match, TRUE if all do."""
    verdicts = (_native.verdict(test, bounds_of(test.path)) for test in tests_in(predicate))
    return residual(predicate, verdicts)


def tests_in(predicate: Predicate) -> list[Test]:
    """Return the tests that bounds can decide, from left to right."""
    if isinstance(predicate, And | Or):
        return [test for term in predicate.terms for test in tests_in(term)]
    return [predicate] if isinstance(predicate, Test) else []


def residual(predicate: Predicate, verdicts: Iterator[Verdict]) -> Predicate:
    """Return what is left of a predicate, given a verdict on each of its `tests_in`."""
    if isinstance(predicate, And | Or):
        terms = [residual(term, verdicts) for term in predicate.terms]
        return all_of(terms) if isinstance(predicate, And) else any_of(terms)
    if not isinstance(predicate, Test):
        return predicate
    may_pass, may_fail, (start, end) = next(verdicts)
    if not (may_pass and may_fail):
        return TRUE if may_pass else FALSE
    if isinstance(predicate, In) and end - start < len(predicate.values):
        return In(predicate.path, predicate.values[start:end], negated=predicate.negated)
    if isinstance(predicate, InBitmap) and end - start < len(predicate.bits):
        return replace(predicate, first=predicate.first + 8 * start, bits=predicate.bits[start:end])
    return predicate


def estimate_selectivity(predicate: Predicate, bounds_of: BoundsLookup) -> float:
    """Guess the share of rows that match, taking values as uniform and columns as independent."""
    if isinstance(predicate, Or):
        return 1 - math.prod(1 - estimate_selectivity(one, bounds_of) for one in predicate.terms)
    if isinstance(predicate, And):
        # The two ends of a range are not independent.
        shares: dict[object, float] = {}
        for number, term in enumerate(predicate.terms):
            share = estimate_selectivity(term, bounds_of)
            key = term.path if isinstance(term, Compare) else number
            other = shares.get(key, 1.0)
            shares[key] = share + other - 1 if share + other > 1 else share * other
        return math.prod(shares.values())
    guess = (
        _share_in_range(predicate, bounds_of(predicate.path))
        if isinstance(predicate, Test)
        else None
    )
    if guess is None:
        guess = 0.3 if isinstance(predicate, Compare) else 0.05
    return 1 - guess if predicate.negated else guess


def _share_in_range(test: Test, bounds: Bounds) -> float | None:
    lower, upper = bounds.lower, bounds.upper
    if not (isinstance(lower, int | float) and isinstance(upper, int | float)):
        return None
    if not 0 < upper - lower < float("inf"):
        return None
    if isinstance(test, In) and isinstance(lower, int):
        return min(1.0, len(test.values) / (upper - lower + 1))
    if isinstance(test, InBitmap):
        return min(1.0, int.from_bytes(test.bits, "little").bit_count() / (upper - lower + 1))
    if isinstance(test, MayBeIn):
        return min(1.0, test.key_count / (upper - lower + 1))
    if isinstance(test, Compare) and not isinstance(test.value, bytes):
        below = min(1.0, max(0.0, (test.value - lower) / (upper - lower)))
        return below if "<" in test.operator else 1 - below
    return None
