"""The one place where `rows` tells Iceberg from Delta."""

from abc import ABC, abstractmethod
from typing import Any

import deltalake
from deltalake.exceptions import DeltaError
from pyiceberg.table import StaticTable, Table

from lakehouse_offload.api.delta.table import DeltaTable
from lakehouse_offload.api.iceberg.table import settings_of
from lakehouse_offload.errors import InvalidInputError, OffloadError, UnsupportedError
from lakehouse_offload.formats.delta import pending as delta
from lakehouse_offload.formats.delta import writer as delta_writer
from lakehouse_offload.formats.delta.host import storage_options_of
from lakehouse_offload.formats.delta.source import DeltaSource, reading_log
from lakehouse_offload.formats.delta.store import TableStore
from lakehouse_offload.formats.iceberg import pending as iceberg
from lakehouse_offload.formats.iceberg.write.commit import reloaded
from lakehouse_offload.formats.iceberg.write.writer import IcebergWriter
from lakehouse_offload.rows.homes import CatalogHome, FolderHome, Home
from lakehouse_offload.rowstore.definition import PROPERTY, Committed, Definition
from lakehouse_offload.rowstore.flush import replaced_error
from lakehouse_offload.settings import Settings
from lakehouse_offload.writing.table import TableWriter


class Follower(ABC):
    """Follows a table's commits, apart from the caller's handle. It is not for several threads."""

    settings: Settings

    @abstractmethod
    def position(self) -> object:
        """Return something that changes when the caller's handle moves. It costs nothing."""

    @abstractmethod
    def latest(self) -> Committed:
        """Load the latest commit. The result is the same object for as long as the commit is."""

    @abstractmethod
    def writer(self) -> TableWriter:
        """Return a writer at the latest commit. Any thread may call this."""

    @abstractmethod
    def move_handle(self) -> None:
        """Move the caller's handle to the latest commit."""

    @abstractmethod
    def record(self, definition: Definition | None) -> None:
        """Commit the table's property."""

    @abstractmethod
    def places(self) -> tuple[str, ...]: ...

    @abstractmethod
    def home(self) -> Home: ...


def follower_of(table: Any) -> Follower:
    if isinstance(table, StaticTable):
        raise UnsupportedError("a metadata file cannot have row objects; use the table's catalog")
    if isinstance(table, Table):
        return _IcebergFollower(table)
    if isinstance(table, deltalake.DeltaTable):
        return _DeltaFollower(table)
    raise InvalidInputError(
        f"expected a pyiceberg Table or a deltalake.DeltaTable, not {type(table).__name__}"
    )


class _IcebergFollower(Follower):
    def __init__(self, table: Table) -> None:
        self.settings = settings_of(table)
        self._table = table
        self._known: tuple[str, Committed] | None = None

    def position(self) -> object:
        return self._table.metadata_location

    def latest(self) -> Committed:
        table = reloaded(self._table)
        if self._known is None or self._known[0] != table.metadata_location:
            self._known = table.metadata_location, iceberg.committed_of(table, self.settings)
        return self._known[1]

    def writer(self) -> TableWriter:
        return IcebergWriter(reloaded(self._table), self.settings)

    def move_handle(self) -> None:
        latest = reloaded(self._table)
        self._table.metadata = latest.metadata
        self._table.metadata_location = latest.metadata_location

    def record(self, definition: Definition | None) -> None:
        table = reloaded(self._table)
        try:
            with table.transaction() as transaction:
                if definition:
                    transaction.set_properties({PROPERTY: definition.to_text()})
                else:
                    ours = (name for name in table.properties if name.startswith(PROPERTY))
                    transaction.remove_properties(*ours)
        except Exception as error:  # Each kind of catalog fails with its own library's errors.
            raise OffloadError(
                f"cannot set a property of {'.'.join(table.name())}: {error}"
            ) from error

    def places(self) -> tuple[str, ...]:
        return ()

    def home(self) -> Home:
        return CatalogHome(self._table.catalog)


class _DeltaFollower(Follower):
    def __init__(self, table: deltalake.DeltaTable) -> None:
        self.settings = table.settings if isinstance(table, DeltaTable) else Settings()
        self._table = table
        self._own = delta_writer.reloaded(table)
        self._known: tuple[int, Committed] | None = None
        self._store = TableStore(table.table_uri, storage_options_of(table) or {})
        self._stamp = self._commit_stamp()

    def position(self) -> object:
        return self._table.version()

    def latest(self) -> Committed:
        # deltalake would go on with a table that was dropped, or add another's commits to it.
        if self._stamp is None or self._stamp != self._commit_stamp():
            fresh = delta_writer.reloaded(self._own)
            if fresh.metadata().id != self._own.metadata().id:
                raise replaced_error(self._store.root)
            self._own, self._known = fresh, None
        with reading_log(self._own.table_uri):
            self._own.update_incremental()
        if self._known is None or self._known[0] != self._own.version():
            self._stamp = self._commit_stamp()
            source = DeltaSource(self._own, self.settings)
            self._known = source.version, delta.committed_of(self._own, source)
        return self._known[1]

    def writer(self) -> TableWriter:
        return delta_writer.DeltaWriter(delta_writer.reloaded(self._table), self.settings)

    def move_handle(self) -> None:
        with reading_log(self._table.table_uri):
            self._table.update_incremental()

    def record(self, definition: Definition | None) -> None:
        # deltalake cannot remove a property.
        properties = {PROPERTY: definition.to_text() if definition else ""}
        table = delta_writer.reloaded(self._table)
        try:
            table.alter.set_table_properties(properties, raise_if_not_exists=False)
        except (DeltaError, OSError) as error:
            raise OffloadError(f"cannot set a property of {table.table_uri}: {error}") from error

    def places(self) -> tuple[str, ...]:
        return delta.places_of(self.latest().source.root)

    def home(self) -> Home:
        return FolderHome(self.latest().source.root, storage_options_of(self._own))

    def _commit_stamp(self) -> tuple[int, int] | None:
        """Return the size and time of the loaded version's commit file; None if it is gone."""
        location = f"{self._store.root}/_delta_log/{self._own.version():020}.json"
        filesystem, path = self._store.resolve(location)
        with reading_log(self._store.root):
            found = filesystem.get_file_info(path)
        return (found.size, found.mtime_ns) if found.is_file else None
