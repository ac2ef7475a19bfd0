"""Pickles what holds a FileIO or a catalog without their properties, which have credentials."""

from functools import partial
from typing import Any, TypeVar

from pyiceberg.catalog import Catalog, load_catalog
from pyiceberg.catalog.noop import NoopCatalog
from pyiceberg.io import PY_IO_IMPL, FileIO, load_file_io
from pyiceberg.table import Table

from lakehouse_offload.storage.address import StoreAddress
from lakehouse_offload.storage.s3_access import is_s3
from lakehouse_offload.storage.withheld import Withheld

S = TypeVar("S", bound="WithholdsCredentials")


class WithholdsCredentials:
    """For a table, or an object that has one as `table`."""

    def __getstate__(self) -> dict[str, Any]:
        table: Table = vars(self).get("table", self)
        state = {name: _withheld(value, table) for name, value in vars(self).items()}
        # A REST catalog vends keys in a table's `config`; its FileIO has them too.
        return state | {"config": {}} if "config" in state else state

    def __copy__(self: S) -> S:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin


def _withheld(value: object, table: Table) -> object:
    if isinstance(value, Catalog):
        return Withheld(value, partial(_configured_catalog, value.name))
    if isinstance(value, FileIO):
        kind = f"{type(value).__module__}.{type(value).__qualname__}"
        address = StoreAddress.of_iceberg(value.properties, table.catalog.name)
        return Withheld(value, partial(_own_file_io, kind, address, is_s3(table.location())))
    if isinstance(value, Table) and not isinstance(value, WithholdsCredentials):
        return _PlainTable(value)
    return value


class _PlainTable:
    """Unpickles as the table of pyiceberg's own class that it was given."""

    def __init__(self, table: Table) -> None:
        self._table = table

    def __reduce__(self) -> tuple[Any, ...]:
        state = WithholdsCredentials.__getstate__(self._table)  # type: ignore[arg-type]
        return object.__new__, (type(self._table),), state


def _configured_catalog(name: str) -> Catalog:
    """Reading a snapshot needs no catalog, so one that this process does not know is no error."""
    return load_catalog(name) if StoreAddress(name).section() else NoopCatalog(name)


def _own_file_io(kind: str, address: StoreAddress, on_s3: bool) -> FileIO:
    properties = address.properties() if on_s3 else address.section()
    return load_file_io({**properties, PY_IO_IMPL: kind})
