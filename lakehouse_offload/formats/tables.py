"""The one place that tells which format a caller's table has."""

from typing import Any

import deltalake
import pyarrow.dataset as ds
from pyiceberg.table import Table

from lakehouse_offload.errors import InvalidInputError, UnsupportedError
from lakehouse_offload.formats.delta.operations import DeltaOperations
from lakehouse_offload.formats.iceberg.operations import IcebergOperations
from lakehouse_offload.formats.operations import LiveTableOperations, TableOperations
from lakehouse_offload.model.source import Source


class _DatasetOperations(TableOperations):
    def __init__(self, source: Source) -> None:
        self.settings = source.settings
        self._source = source

    def source(self) -> Source:
        return self._source


def operations_of(table: Any) -> TableOperations:
    """Take a pyiceberg or deltalake table, ours or plain, or a dataset of ours."""
    if isinstance(table, Table):
        return IcebergOperations(table)
    if isinstance(table, deltalake.DeltaTable):
        return DeltaOperations(table)
    if isinstance(table, ds.Dataset) and hasattr(table, "source"):
        return _DatasetOperations(table.source)
    raise InvalidInputError(
        f"expected a pyiceberg Table or a deltalake.DeltaTable, not {type(table).__name__}"
    )


def live_operations_of(table: Any) -> LiveTableOperations:
    operations = operations_of(table)
    if not (isinstance(operations, LiveTableOperations) and operations.has_commits):
        raise UnsupportedError(
            "a metadata file or a dataset cannot have row objects; load the table from its "
            "catalog, or as a Delta table"
        )
    return operations


def source_of(table: Any) -> Source:
    """Return what a read of a table, or of one of our datasets, sees now."""
    return operations_of(table).source()
