"""Where an Iceberg table records its row objects: in two of its properties."""

from functools import partial

from pyiceberg.table import StaticTable, Table

from lakehouse_offload.errors import UnreadableError
from lakehouse_offload.formats.iceberg.read.source import IcebergSource, table_name
from lakehouse_offload.formats.iceberg.write.commit import reloaded
from lakehouse_offload.formats.iceberg.write.writer import IcebergWriter
from lakehouse_offload.model.source import Source
from lakehouse_offload.rowstore.definition import Committed, Definition, definition_in
from lakehouse_offload.rowstore.flush import flush
from lakehouse_offload.rowstore.objects import MissingObjectsError, RowObjects
from lakehouse_offload.rowstore.source import current_source
from lakehouse_offload.settings import Settings


def definition_of(table: Table) -> Definition | None:
    # A metadata file names one version of a table, as a snapshot id does.
    if isinstance(table, StaticTable):
        return None
    return definition_in(table.properties, str(table.metadata.table_uuid), table_name(table))


def committed_of(table: Table, settings: Settings) -> Committed:
    source, definition = IcebergSource(table, settings), definition_of(table)
    flushed = table.properties.get(definition.marker, "0") if definition else "0"
    if not flushed.isdecimal():
        raise UnreadableError(f"the last flushed epoch of {source.name} is {flushed!r}, no number")
    return Committed(source, definition, int(flushed))


def source_with_pending(table: Table, settings: Settings) -> Source:
    return current_source(committed_of(table, settings), partial(_latest, table, settings))


def flush_first(table: Table, settings: Settings) -> None:
    """Commit what is pending and move the handle there, so that a write comes after it."""
    if (definition := definition_of(table)) is None:
        return
    objects = RowObjects(definition, settings, table_name(table))
    try:
        flush(objects, lambda: IcebergWriter(reloaded(table), settings))
    except MissingObjectsError:
        if definition_of(table.refresh()) == definition:
            raise
        flush_first(table, settings)
    table.refresh()


def _latest(table: Table, settings: Settings) -> Committed:
    return committed_of(reloaded(table), settings)
