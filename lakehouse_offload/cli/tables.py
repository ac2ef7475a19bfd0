"""Opens what a TABLE or NAMESPACE argument names."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import deltalake
from pyiceberg.exceptions import NoSuchNamespaceError, NoSuchTableError
from pyiceberg.table import StaticTable
from pyiceberg.utils.config import Config

from lakehouse_offload.api.delta.table import DeltaTable
from lakehouse_offload.api.iceberg.catalog import OffloadedCatalog, load_catalog
from lakehouse_offload.api.iceberg.table import offload_table
from lakehouse_offload.api.tables import open_parquet
from lakehouse_offload.cli.options import given_connection
from lakehouse_offload.errors import InvalidInputError, UnreadableError
from lakehouse_offload.formats.delta.source import reading_log
from lakehouse_offload.formats.iceberg.config import configured_settings
from lakehouse_offload.storage.s3_access import delta_options, is_s3


def open_table(name: str) -> Any:
    """Return an Iceberg table, a Delta table, or a dataset of Parquet files."""
    name = name.strip()
    if not is_location(name):
        return open_catalog().load_table(name)
    location, properties = os.path.expanduser(name), caller_properties()
    if location.endswith(".metadata.json"):
        try:
            return offload_table(StaticTable.from_metadata(location, properties), properties)
        except (OSError, ValueError) as error:
            raise UnreadableError(f"cannot read {location}: {error}") from error
    options = delta_options(properties) if is_s3(location) else None
    if "://" not in location and not os.path.exists(location):
        raise InvalidInputError(f"there is no table, file or folder at {location}")
    with reading_log(location):
        is_delta = not os.path.isfile(location) and deltalake.DeltaTable.is_deltatable(
            location, options
        )
    if is_delta:
        return DeltaTable(location, None, options, properties=properties)
    dataset = open_parquet(location, properties)
    if not dataset.schema.names:
        raise InvalidInputError(f"there is no table or Parquet file in {location}")
    return dataset


def table_openers(name: str) -> Iterator[Callable[[], Any]]:
    """Yield a function for each of those, so that one that cannot be loaded need not end it."""
    name = name.strip()
    if is_location(name):
        yield partial(open_table, name)
        return
    catalog = open_catalog()
    try:
        table = catalog.load_table(name) if "." in name else None
    except NoSuchTableError:
        table = None
    if table is not None:
        yield lambda: table
        return
    namespaces = [tuple(name.split("."))]
    try:
        for namespace in namespaces:
            for identifier in sorted(catalog.list_tables(namespace)):
                yield partial(catalog.load_table, identifier)
            namespaces += [
                inner
                for inner in sorted(catalog.list_namespaces(namespace))
                if inner not in namespaces
            ]
    except NoSuchNamespaceError as error:
        raise InvalidInputError(
            f"catalog {catalog.name!r} has no table or namespace {name!r}"
        ) from error


def table_exists(name: str) -> bool:
    """Tell whether an argument names an Iceberg or a Delta table."""
    if not is_location(name := name.strip()):
        return "." in name and open_catalog().table_exists(name)
    options = delta_options(caller_properties()) if is_s3(name) else None
    location = os.path.expanduser(name)
    if "://" not in location and not location.startswith("file:"):
        return os.path.isdir(f"{location}/_delta_log")
    with reading_log(location):
        return deltalake.DeltaTable.is_deltatable(location, options)


def catalog_for(name: str) -> OffloadedCatalog | None:
    return None if is_location(name.strip()) else open_catalog()


def open_catalog() -> OffloadedCatalog:
    given = given_connection()
    return load_catalog(given.catalog, **given.properties)


def caller_properties() -> dict[str, str]:
    """Return the command line's properties over the `offload.*` and `s3.*` ones of the catalog."""
    given, config = given_connection(), Config()
    name = given.catalog or config.get_default_catalog_name()
    section = config.get_catalog_config(name) or {}
    configured = {key: str(value) for key, value in section.items() if key.startswith("s3.")}
    settings = configured_settings(config, name).updated(given.properties)
    return configured | given.properties | settings.to_properties()


def is_location(name: str) -> bool:
    if "/" in name or name in (".", "..", "~"):
        return True
    # A folder may share its name with a namespace; only a Delta log or a file settles it.
    return os.path.isdir(os.path.join(name, "_delta_log")) or (
        name.endswith(".parquet") and os.path.exists(name)
    )
