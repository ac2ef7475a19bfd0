"""Which tables and files cannot be rewritten. Writers refuse them, and scans do not advise it."""

from pyiceberg.table import StaticTable, Table
from pyiceberg.table.metadata import TableMetadata

from lakehouse_offload.formats.iceberg.write.specs import writable_spec


def refusal(table: Table) -> str | None:
    """Say why no file of this table can be written, if that is so."""
    if table.metadata.format_version >= 3:
        return "a rewrite would lose the row lineage of Iceberg format version 3"
    if isinstance(table, StaticTable):
        return "it was opened from a metadata file, so there is no catalog to commit to"
    if "encryption.key-id" in table.properties:
        return "it is encrypted"
    return None


def spec_refusal(metadata: TableMetadata, spec_id: int) -> str | None:
    """Say why a file of this partition spec cannot be, in words that do not name the file."""
    if writable_spec(metadata, spec_id) is None:
        return "the type of one of the file's partition fields is unknown"
    return None
