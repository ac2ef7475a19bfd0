"""What a table records about its row objects, in one property."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from enum import Enum
from typing import Protocol

from lakehouse_offload._native import RowHeader
from lakehouse_offload.errors import UnreadableError, UnsupportedError
from lakehouse_offload.model.predicate import Predicate
from lakehouse_offload.model.source import Source

FORMAT_VERSION = 2
READ_VERSIONS = (1, 2)
PROPERTY = "lakehouse-offload.rows"
MAX_OBJECTS = 1024
CONCURRENT_MS = 1000
"""Writes that are closer than this count as concurrent, since different clocks time them."""

Position = tuple[int, ...]
"""Names a commit. The first number grows from one commit to the next."""


@dataclass(frozen=True)
class KeyPart:
    label: str
    kind: str
    """How its values are stored; see `fields.key_kind`."""
    name: str
    """As it was when rows were enabled, for messages."""


@dataclass(frozen=True)
class Definition:
    """Fixed from when rows are enabled until they are disabled."""

    table_id: str
    """Clones and copies of a table inherit its properties, but must not share its rows."""
    places: tuple[str, ...]
    """For a format whose id survives copying: ways to recognise the original."""
    fsid: str
    pool: str
    generation: str
    objects: int
    key: tuple[KeyPart, ...]
    sequence: KeyPart | None = None
    """The column whose highest value wins among the writes to a key."""
    enabled_at: Position = field(default=(), compare=False)
    """Known only to the table itself, since the registry is written first."""

    @property
    def marker(self) -> str:
        """The name under which the table holds its last flushed epoch."""
        return f"{PROPERTY}.flushed.{self.generation}"

    def to_text(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self)})

    @staticmethod
    def from_text(text: str, table_name: str) -> "Definition":
        try:
            fields = json.loads(text)
            if (version := fields.pop("format_version")) not in READ_VERSIONS:
                raise UnsupportedError(
                    f"the row objects of {table_name} have format version {version}; "
                    "upgrade lakehouse-offload"
                )
            key = tuple(KeyPart(**part) for part in fields.pop("key"))
            if sequence := fields.get("sequence"):
                fields["sequence"] = KeyPart(**sequence)
            fields["enabled_at"] = tuple(fields.get("enabled_at", ()))
            found = Definition(key=key, places=tuple(fields.pop("places")), **fields)
            if not (key and found.objects in range(1, MAX_OBJECTS + 1)):
                raise ValueError("no key, or no objects")
            if not re.fullmatch("[0-9a-f]{32}", found.generation):
                raise ValueError("a bad generation")
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise UnreadableError(
                f"the property {PROPERTY} of {table_name} is malformed ({error}); "
                "restore it from the table's history"
            ) from error
        return found


def definition_in(properties: Mapping[str, str], table_id: str, name: str) -> Definition | None:
    """Return the table's own definition, or None if it has no row objects."""
    text = properties.get(PROPERTY)
    found = Definition.from_text(text, name) if text else None
    return found if found and found.table_id == table_id else None


class Break(Enum):
    """What may come between pending rows and their table. The values are stored."""

    REPLACED = "the table was replaced"
    RESTORED = "the table was restored to an earlier version"
    UNKNOWN = "the table's history was incomplete"


@dataclass(frozen=True)
class Restore:
    """At the time `at_ms`, the table was put back as it was at `to_ms`."""

    to_ms: int
    at_ms: int

    @property
    def undone_span(self) -> tuple[int, int]:
        """A restore also wins against the writes that are concurrent with either end."""
        return max(0, self.to_ms - CONCURRENT_MS), self.at_ms + CONCURRENT_MS

    def undoes(self, written_ms: int, header: RowHeader) -> bool:
        """Once an object has dropped those records, the ones that it gets are meant to stay."""
        after, until = self.undone_span
        return header.undone_ms < until and after < written_ms <= until


@dataclass(frozen=True)
class PastCommit:
    id: int | None
    time_ms: int
    changed_files: Callable[[Predicate], tuple[Source, Source]] | None = None
    """Gives the files that may have changed matching rows: as they were before the commit, and
    after. None for a flush, and for a commit that says that it changed no row."""
    is_lost: bool = False
    """If so, nothing is known of it and of those before it, except that they are no later."""
    may_be_step: bool = False
    """It may be only a step of the next commit's transaction: the history no longer tells."""


class History(Protocol):
    """The commits that led to one snapshot."""

    @property
    def position(self) -> Position: ...

    @property
    def commit_id(self) -> int: ...

    def is_own(self) -> bool:
        """Tell, if that is cheap, that no other engine has committed since the rows were enabled
        or flushed. Both checked all that came before them."""

    def break_since(self, position: Position, checked_ms: int) -> Break | list[Restore]:
        """Look at the commits after `position`, which was current at the time `checked_ms`.

        Return their restores, oldest first, unless something worse has happened.
        """

    def commits(self) -> Iterator[PastCommit]:
        """Yield the commits that no restore has undone, newest first."""


@dataclass(frozen=True)
class Committed:
    """One snapshot, and what its commit says of the table's row objects."""

    source: Source
    table_id: str = ""
    definition: Definition | None = None
    flushed: int = 0
    """The snapshot holds every record of this epoch and of earlier ones."""
    history: History | None = None
    inherited: Definition | None = None
    """The definition of the table that this one was copied from."""
    original_remains: bool = False
    """If not, this copy may be all that is left of a table that was moved."""
    ended_by: Break | None = None
    """Why `verified` took the definition away."""
    restores: tuple[Restore, ...] = ()
    """Those whose records are still in the objects, as `verified` had no right to move them."""
