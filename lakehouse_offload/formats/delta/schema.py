"""What a Delta table's protocol and metadata say about reading it."""

from collections.abc import Iterable

import deltalake
import pyarrow as pa

from lakehouse_offload.errors import UnreadableError, UnsupportedError
from lakehouse_offload.model.columns import Column, child_fields, in_dialect

READER_FEATURES = frozenset(
    {
        "columnMapping",
        "deletionVectors",
        "timestampNtz",
        "typeWidening",
        "typeWidening-preview",
        "v2Checkpoint",
        "vacuumProtocolCheck",
        "variantType",
        "variantType-preview",
    }
)
_MAX_READER_VERSION = 3
_PHYSICAL_NAME = b"delta.columnMapping.physicalName"
_FIELD_ID = b"delta.columnMapping.id"


def check_readable(table: deltalake.DeltaTable, name: str) -> None:
    """Refuse a table that needs more of its readers than we do."""
    protocol = table.protocol()
    if protocol.min_reader_version > _MAX_READER_VERSION:
        raise UnsupportedError(
            f"{name} needs Delta reader version {protocol.min_reader_version}; "
            f"the highest supported is {_MAX_READER_VERSION}"
        )
    if unknown := sorted(set(protocol.reader_features or ()) - READER_FEATURES):
        raise UnsupportedError(
            f"{name} needs Delta reader features that are not supported: {', '.join(unknown)}; "
            "drop them from the table, or read it with the engine that wrote it"
        )


def column_mapping_of(table: deltalake.DeltaTable) -> str:
    """Return "none", "name" or "id". The property counts only where the protocol allows it."""
    protocol = table.protocol()
    if protocol.min_reader_version != 2 and "columnMapping" not in (protocol.reader_features or ()):
        return "none"
    mode = table.metadata().configuration.get("delta.columnMapping.mode", "none").lower()
    if mode not in ("none", "name", "id"):
        raise UnsupportedError(f"the column mapping mode {mode!r} is not supported")
    return mode


def columns_of(
    fields: Iterable[pa.Field], column_mapping: str, legacy_zone: str | None = None
) -> tuple[Column, ...]:
    """Return the columns for the fields of the table."""
    return in_dialect([_column(field, column_mapping) for field in fields], "spark", legacy_zone)


def _column(field: pa.Field, column_mapping: str) -> Column:
    children = _children(field.type, column_mapping)
    metadata = field.metadata or {}
    if column_mapping == "none":
        return Column(field, stored_names=(field.name,), children=children)
    if _PHYSICAL_NAME not in metadata or (column_mapping == "id" and _FIELD_ID not in metadata):
        raise UnreadableError(f"the table maps its columns, but has no mapping for {field.name!r}")
    field_id = int(metadata[_FIELD_ID]) if column_mapping == "id" else None
    name = metadata[_PHYSICAL_NAME].decode()
    return Column(field, field_id, (name,), children=children)


def _children(kind: pa.DataType, column_mapping: str) -> tuple[Column, ...]:
    fields = child_fields(kind)
    if isinstance(kind, pa.StructType):
        # The two parts of a variant are no columns of the table, and are never mapped.
        is_variant = kind.names == ["metadata", "value"] and not any(f.metadata for f in fields)
        return tuple(_column(field, "none" if is_variant else column_mapping) for field in fields)
    return tuple(
        Column(field, stored_names=(field.name,), children=_children(field.type, column_mapping))
        for field in fields
    )
