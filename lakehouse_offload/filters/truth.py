"""Three-valued conditions, and the one walk over AND, OR and NOT that all translators use."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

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
# A test of a condition, such as IS TRUE, may double its predicates, so only a few may nest.
_LEVELS_OF_A_TEST = 8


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


def opposite(terms: Sequence[Truth]) -> Truth:
    """SQL's NOT, of the only term."""
    (term,) = terms
    return ~term


@dataclass(frozen=True)
class Branch:
    """A node of a host's filter whose value follows from the conditions under it."""

    combine: Callable[[Sequence[Truth]], Truth]
    """`both`, `either`, `opposite`, or any other function of the terms' values."""
    terms: Sequence[Any]


Reader = Callable[[Any], Truth | Branch]
"""All that a translator supplies: what one node of its host's filters means."""


def translate(root: Any, read: Reader, levels: int = MAX_NESTING) -> Truth:
    """Translate a filter. Chains may have any length, and may alternate `levels` deep."""
    return both(truth for _, _, truth in _chain([root], both, read, levels))


def split_conjuncts(root: Any, read: Reader) -> list[tuple[Any, bool, Truth]]:
    """Return each term of a filter's top-level AND: its node, whether a NOT applies to that
    node, and the term's translation."""
    return _chain([root], both, read, MAX_NESTING)


def _chain(
    nodes: Sequence[Any], combine: Callable[..., Truth], read: Reader, levels: int
) -> list[tuple[Any, bool, Truth]]:
    """Flatten a run of ANDs, or of ORs, in a loop. Only a change of operator recurses."""
    under_not = either if combine is both else both
    terms, pending = [], [(node, False) for node in reversed(nodes)]
    while pending:
        node, negated = pending.pop()
        found = read(node)
        if isinstance(found, Branch):
            if found.combine in (opposite, under_not if negated else combine):
                negated ^= found.combine is opposite
                pending += [(term, negated) for term in reversed(found.terms)]
                continue
            found = _combined(found, read, levels) if levels > 0 else UNTRANSLATED
        terms.append((node, negated, ~found if negated else found))
    return terms


def _combined(branch: Branch, read: Reader, levels: int) -> Truth:
    if branch.combine in (both, either):
        terms = _chain(branch.terms, branch.combine, read, levels - 1)
        return branch.combine([truth for _, _, truth in terms])
    levels -= _LEVELS_OF_A_TEST
    return branch.combine([translate(term, read, levels) for term in branch.terms])
