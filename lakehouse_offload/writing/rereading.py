"""Reads chosen files of a snapshot again, to write their rows elsewhere."""

from collections.abc import Sequence

from lakehouse_offload.scan.predicate import (
    And,
    IsNull,
    Or,
    Predicate,
    Test,
    all_of,
    any_of,
    negate,
)
from lakehouse_offload.scan.source import FileTask, Source
from lakehouse_offload.storage.files import StoredFile


class SomeFiles:
    """A source that has only the given tasks of another."""

    def __init__(self, source: Source, tasks: Sequence[FileTask]) -> None:
        self.name = source.name
        self.settings = source.settings
        self.columns = source.columns
        self._source = source
        self._tasks = tasks

    def plan(self, predicate: Predicate) -> Sequence[FileTask]:
        return self._tasks

    def open(self, location: str) -> StoredFile:
        return self._source.open(location)


def not_true(predicate: Predicate) -> Predicate:
    """Return the predicate that keeps just the rows that this one drops, unknown ones included."""
    if isinstance(predicate, And):
        return any_of(map(not_true, predicate.terms))
    if isinstance(predicate, Or):
        return all_of(map(not_true, predicate.terms))
    if isinstance(predicate, Test) and not isinstance(predicate, IsNull):
        return any_of([negate(predicate), IsNull(predicate.path)])
    return negate(predicate)
