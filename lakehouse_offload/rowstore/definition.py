"""What a table records about its row objects, in one property."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from enum import Enum
from typing import Protocol

from lakehouse_offload.errors import UnreadableError, UnsupportedError
from lakehouse_offload.model.source import Source

FORMAT_VERSION = 1
PROPERTY = "lakehouse-offload.rows"
MAX_OBJECTS = 1024


@dataclass(frozen=True)
class KeyPart:
    label: str
    kind: str
    """"integer" or "bytes": how the column is hashed."""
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
            if (version := fields.pop("format_version")) != FORMAT_VERSION:
                raise UnsupportedError(
                    f"the row objects of {table_name} have format version {version}; "
                    "upgrade lakehouse-offload"
                )
            key = tuple(KeyPart(**part) for part in fields.pop("key"))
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


Position = tuple[int, ...]
"""Names a commit. The first number grows from one commit to the next."""


class History(Protocol):
    """The commits that led to one snapshot."""

    @property
    def position(self) -> Position: ...

    def break_since(self, position: Position, checked_ms: int) -> tuple[Break, int] | None:
        """Look at the commits after `position`, which was current at the time `checked_ms`.

        With `RESTORED` comes the time of the earliest commit that was restored, and else 0.
        """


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
