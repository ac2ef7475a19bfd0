"""Orders a write to an Iceberg table after its pending rows."""

from pyiceberg.table import Table

from lakehouse_offload.formats.iceberg.operations import IcebergOperations
from lakehouse_offload.settings import Settings


def flush_first(table: Table, settings: Settings) -> None:
    IcebergOperations(table, settings).flush_first()
