"""Reads chosen files of a snapshot again, to write their rows elsewhere."""

from collections.abc import Sequence

from lakehouse_offload.model.predicate import Predicate
from lakehouse_offload.model.source import FileTask, Source
from lakehouse_offload.settings import Settings
from lakehouse_offload.storage.files import StoredFile


class SomeFiles:
    """A source that has only the given tasks of another."""

    def __init__(
        self, source: Source, tasks: Sequence[FileTask], settings: Settings | None = None
    ) -> None:
        self.name = source.name
        self.root = source.root
        self.settings = settings or source.settings
        self.columns = source.columns
        self._source = source
        self._tasks = tasks

    def plan(self, predicate: Predicate) -> Sequence[FileTask]:
        return self._tasks

    def open(self, location: str) -> StoredFile:
        return self._source.open(location)
