"""Three-valued conditions, as the predicates that say where they are true and where false."""

from collections.abc import Iterable
from dataclasses import dataclass

from lakehouse_offload.model.predicate import (
    FALSE,
    TRUE,
    Predicate,
    all_of,
    any_of,
    negate,
    not_true,
)

MAX_NESTING = 24
"""Conditions that lie under more alternating operators than this are left to the host."""


@dataclass(frozen=True)
class Truth:
    """A condition is unknown in the rows that neither predicate keeps.

    Unless it is `exact`, each predicate may keep more rows than it should, but never fewer.
    """

    true: Predicate
    false: Predicate
    exact: bool = True

    @staticmethod
    def of(predicate: Predicate) -> "Truth":
        return Truth(predicate, negate(predicate))

    @staticmethod
    def constant(value: bool | None) -> "Truth":
        return UNKNOWN if value is None else Truth.of(TRUE if value else FALSE)

    def __invert__(self) -> "Truth":
        return Truth(self.false, self.true, self.exact)

    def is_true(self) -> "Truth":
        """SQL's IS TRUE, which is never unknown."""
        return Truth(self.true, not_true(self.true) if self.exact else TRUE, self.exact)

    def is_unknown(self) -> "Truth":
        return both([~self.is_true(), ~(~self).is_true()])


UNKNOWN = Truth(FALSE, FALSE)
UNTRANSLATED = Truth(TRUE, TRUE, exact=False)


def both(terms: Iterable[Truth]) -> Truth:
    """SQL's AND."""
    listed = list(terms)
    return Truth(
        all_of(term.true for term in listed),
        any_of(term.false for term in listed),
        all(term.exact for term in listed),
    )


def either(terms: Iterable[Truth]) -> Truth:
    """SQL's OR."""
    return ~both(~term for term in terms)
