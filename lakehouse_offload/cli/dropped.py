"""A TABLE or NAMESPACE argument that names no table now, but may name dropped ones."""

import os
from dataclasses import dataclass

import deltalake

from lakehouse_offload.cli.tables import caller_properties, is_location, open_catalog
from lakehouse_offload.formats.delta.operations import DeltaFolder
from lakehouse_offload.formats.delta.source import reading_log
from lakehouse_offload.formats.iceberg.operations import IcebergCatalog
from lakehouse_offload.formats.operations import TableCatalog
from lakehouse_offload.settings import Settings
from lakehouse_offload.storage.s3_access import delta_options, is_s3


@dataclass(frozen=True)
class MissingTable:
    name: str
    catalog: TableCatalog
    settings: Settings
    is_namespace: bool = False

    def covers(self, table_name: str) -> bool:
        is_within = isinstance(self.catalog, IcebergCatalog) and table_name.startswith(
            f"{self.name}."
        )
        return is_within or table_name == self.name


def missing_table(name: str) -> MissingTable | None:
    """None if there is a table of that name, or no pool in which one could have left anything."""
    name, properties = name.strip(), caller_properties()
    if (settings := Settings().updated(properties)).pool is None:
        return None
    if not is_location(name):
        catalog = open_catalog()
        if "." in name and catalog.table_exists(name):
            return None
        return MissingTable(name, IcebergCatalog(catalog), settings, catalog.namespace_exists(name))
    if is_s3(name):
        root, options = name.rstrip("/"), delta_options(properties)
        with reading_log(root):
            exists = deltalake.DeltaTable.is_deltatable(root, options)
    else:
        root, options = os.path.realpath(os.path.expanduser(name)), None
        exists = os.path.isdir(f"{root}/_delta_log")
    return None if exists else MissingTable(root, DeltaFolder(root, options), settings)
