"""A source narrowed to some of its files, or opened through another filesystem."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from lakehouse_offload.model.columns import Column
from lakehouse_offload.model.predicate import Predicate
from lakehouse_offload.model.source import FileTask, PrunedFiles, Source, pinned
from lakehouse_offload.settings import Settings
from lakehouse_offload.storage.address import StoreAddress, address_of
from lakehouse_offload.storage.files import StoredFile


@dataclass(frozen=True)
class SourceView:
    """A `Source` that is `base` in all that is left as None."""

    base: Source
    tasks: Sequence[FileTask] | None = None
    excluded: Collection[str] = ()
    """Locations of files to leave out."""
    opener: Callable[[str], StoredFile] | None = None

    @property
    def name(self) -> str:
        return self.base.name

    @property
    def root(self) -> str:
        return self.base.root

    @property
    def settings(self) -> Settings:
        return self.base.settings

    @property
    def columns(self) -> Sequence[Column]:
        return self.base.columns

    @property
    def address(self) -> StoreAddress | None:
        return None if self.opener else address_of(self.base)

    def plan(self, predicate: Predicate) -> Iterator[FileTask | PrunedFiles]:
        for task in self.base.plan(predicate) if self.tasks is None else self.tasks:
            left_out = isinstance(task, FileTask) and task.location in self.excluded
            yield PrunedFiles(1) if left_out else task

    def pinned(self, predicate: Predicate, names: Collection[str] | None) -> "SourceView":
        if self.tasks is not None:
            return self
        return replace(self, base=pinned(self.base, predicate, names))

    def open(self, location: str) -> StoredFile:
        return (self.opener or self.base.open)(location)
