"""The one place that tells which format a caller's table has."""

import os
import re
from collections.abc import Mapping
from typing import Any

import deltalake
import pyarrow.dataset as ds
from pyiceberg.catalog import Catalog
from pyiceberg.table import Table

from lakehouse_offload.errors import InvalidInputError, UnsupportedError
from lakehouse_offload.formats.delta.operations import DeltaFolder, DeltaOperations
from lakehouse_offload.formats.delta.store import TableStore
from lakehouse_offload.formats.iceberg.config import catalog_settings
from lakehouse_offload.formats.iceberg.operations import IcebergCatalog, IcebergOperations
from lakehouse_offload.formats.operations import LiveTableOperations, TableCatalog, TableOperations
from lakehouse_offload.model.source import Source
from lakehouse_offload.settings import Settings
from lakehouse_offload.storage.s3_access import delta_options, is_s3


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


def find_catalog(
    name: str, catalog: Catalog | None, properties: Mapping[str, str]
) -> tuple[str, TableCatalog, Settings]:
    """Return a table's own name, where it would be listed, and the caller's settings.

    The table need not exist. Without an Iceberg `catalog`, `name` is a Delta table's location.
    """
    name = name.strip()
    if catalog is not None:
        return name, IcebergCatalog(catalog), catalog_settings(catalog).updated(properties)
    root = TableStore(name, {}).root if re.match(r"\w+:/", name) else name
    if "://" not in root:
        root = os.path.realpath(os.path.expanduser(root))
    options = delta_options(properties) if is_s3(root) else None
    return root, DeltaFolder(root, options), Settings().updated(properties)
