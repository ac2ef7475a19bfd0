"""What a write adds, removes and has read, in the form that each format's committer takes."""

import random
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum

from lakehouse_offload.errors import ConflictError
from lakehouse_offload.model.predicate import FALSE, Predicate
from lakehouse_offload.model.source import FileTask
from lakehouse_offload.writing.files import WrittenFile
from lakehouse_offload.writing.partitions import Partition

_COMMIT_ATTEMPTS = 12


class Operation(Enum):
    """The kind of a write, which decides the later commits that it conflicts with.

    Every kind conflicts with a commit that removed, or deleted rows from, a file that it removes.
    """

    APPEND = "append"
    DELETE = "delete"
    """Also conflicts with new rows that match `Change.read`, if the table's isolation says so."""
    OVERWRITE = "overwrite"
    """As `DELETE`, for a write that also adds rows."""
    UPSERT = "upsert"
    """Conflicts with new rows that match `Change.read` under any isolation, to keep keys unique."""
    FLUSH = "flush"
    """As `UPSERT`. It also conflicts with a new schema, whose columns pending rows may have."""
    REWRITE = "rewrite"
    """The added files hold just the live rows of the removed ones."""


@dataclass(frozen=True)
class NewFile:
    file: WrittenFile
    partition: Partition


@dataclass(frozen=True)
class Change:
    """One commit."""

    removed: Sequence[FileTask]
    """Tasks of the writer's own `source`."""
    added: Sequence[NewFile]
    stem: str
    """Unique to this commit. It starts the name of any metadata file written for it."""
    operation: Operation = Operation.REWRITE
    read: Predicate = FALSE
    """The rows that the write looked for, in the columns of the writer's `source`: a delete's
    filter, or an upsert's keys. Rows that others add meanwhile conflict only if they match."""
    marker: tuple[str, int] | None = None
    """A counter that the same commit sets: an Iceberg table property, or a Delta `txn`.
    The commit conflicts with any other that has moved it."""

    @property
    def changes_rows(self) -> bool:
        return self.operation != Operation.REWRITE


class StaleFilesError(ConflictError):
    """Files that a change removes are gone, or have lost rows since they were read."""

    def __init__(self, locations: Iterable[str]) -> None:
        self.locations = frozenset(locations)
        super().__init__(f"another writer changed {min(self.locations)} while it was rewritten")


def commit_attempts(table_name: str, count: int | None = None) -> Iterator[None]:
    """Yield for each attempt, waiting longer each time, then raise `ConflictError`."""
    for attempt in range(count or _COMMIT_ATTEMPTS):
        if attempt:
            time.sleep(random.uniform(0, min(2.0, 0.02 * 2 ** min(attempt, 10))))
        yield
    raise ConflictError(f"other writers were first at each attempt to commit to {table_name}")
