"""Where a Delta table records its row objects: in a property and in a `txn` action."""

import os
import re
from contextlib import suppress
from functools import partial

import deltalake

from lakehouse_offload.formats.delta import host
from lakehouse_offload.formats.delta.source import DeltaSource, reading_log
from lakehouse_offload.formats.delta.store import TableStore
from lakehouse_offload.formats.delta.writer import DeltaWriter, reloaded
from lakehouse_offload.model.source import Source
from lakehouse_offload.rowstore.definition import Committed, Definition, definition_in
from lakehouse_offload.rowstore.flush import flush
from lakehouse_offload.rowstore.objects import MissingObjectsError, RowObjects
from lakehouse_offload.rowstore.source import current_source
from lakehouse_offload.settings import Settings


def places_of(root: str) -> tuple[str, ...]:
    """Return what tells a table from its copies. An inode is the same through every mount."""
    places = [re.sub("^s3[an]:", "s3:", root)]
    with suppress(OSError):
        places.append(f"inode {os.stat(f'{root}/_delta_log').st_ino}")
    return tuple(places)


def definition_of(table: deltalake.DeltaTable) -> Definition | None:
    metadata = table.metadata()
    found = definition_in(metadata.configuration, str(metadata.id), table.table_uri)
    is_original = found and set(found.places) & set(places_of(TableStore(table.table_uri, {}).root))
    return found if is_original else None


def committed_of(table: deltalake.DeltaTable, source: DeltaSource) -> Committed:
    """`source` is of the version that `table` has loaded."""
    if (definition := definition_of(table)) is None:
        return Committed(source)
    with reading_log(source.name):
        return Committed(source, definition, table.transaction_version(definition.marker) or 0)


def latest_committed(uri: str, storage_options: dict[str, str], settings: Settings) -> Committed:
    with reading_log(uri):
        table = deltalake.DeltaTable(uri, storage_options=storage_options)
    return committed_of(table, DeltaSource(table, settings))


def flush_first(table: deltalake.DeltaTable, settings: Settings) -> None:
    """Commit what is pending and move the handle there, so that a write comes after it."""
    if (definition := definition_of(table)) is None:
        return
    objects = RowObjects(definition, settings, table.table_uri)
    try:
        flush(objects, lambda: DeltaWriter(reloaded(table), settings))
    except MissingObjectsError:
        table.update_incremental()
        if definition_of(table) == definition:
            raise
        flush_first(table, settings)
    table.update_incremental()


def plain_source(table: deltalake.DeltaTable, snapshot: DeltaSource) -> Source:
    """Return what a handle sees that does not remember why it loaded its version."""
    with reading_log(table.table_uri):
        if table.version() < host.latest_version(table):
            return snapshot
    options = host.storage_options_of(table)
    reload = partial(latest_committed, table.table_uri, options, snapshot.settings)
    return current_source(committed_of(table, snapshot), reload)
