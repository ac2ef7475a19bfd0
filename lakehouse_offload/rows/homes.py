"""Where to look for a table, to tell whether it was dropped: its catalog, or its parent folder."""

import hashlib
import os
import posixpath
import socket
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress

import deltalake
from deltalake.exceptions import TableNotFoundError
from pyiceberg.catalog import Catalog
from pyiceberg.exceptions import NoSuchNamespaceError, NoSuchTableError

from lakehouse_offload.formats.delta import pending as delta
from lakehouse_offload.formats.iceberg import pending as iceberg

_TENANT_KEYS = ("warehouse", "prefix", "glue.id", "glue.region", "glue.endpoint")


class Home(ABC):
    id: str
    """Equal only for callers who see the same tables."""

    def may_have(self, name: str, generation: str) -> bool:
        """False only if no table here has these row objects. `name` is its last known one."""
        try:
            return self._has(name, generation)
        except Exception:  # Each catalog and store fails with its own library's errors.
            return True

    @abstractmethod
    def _has(self, name: str, generation: str) -> bool: ...


class CatalogHome(Home):
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        uri = catalog.properties.get("uri", "")
        is_service = not uri or uri.startswith("http")
        tenant = [catalog.properties.get(key, "") for key in _TENANT_KEYS if is_service]
        host = socket.gethostname() if uri.startswith("sqlite") else ""
        self.id = _digest(catalog.name, uri, host, *tenant)

    def _has(self, name: str, generation: str) -> bool:
        # It may have been renamed.
        return self._is_owner(name, generation) or any(
            self._is_owner(identifier, generation) for identifier in self._identifiers()
        )

    def _is_owner(self, identifier: str | tuple[str, ...], generation: str) -> bool:
        try:
            definition = iceberg.definition_of(self._catalog.load_table(identifier))
        except (NoSuchTableError, NoSuchNamespaceError):
            return False
        return bool(definition and definition.generation == generation)

    def _identifiers(self) -> Iterator[tuple[str, ...]]:
        namespaces = list(self._catalog.list_namespaces())
        for namespace in namespaces:
            yield from self._catalog.list_tables(namespace)
            inner = self._catalog.list_namespaces(namespace)
            namespaces += [found for found in inner if found not in namespaces]


class FolderHome(Home):
    def __init__(self, table_root: str, storage_options: dict[str, str] | None) -> None:
        self._folder = posixpath.dirname(table_root)
        self._options = storage_options or {}
        options = {key.lower().removeprefix("aws_"): v for key, v in self._options.items()}
        store = options.get("endpoint_url") or options.get("endpoint") or ""
        if self._folder.startswith("/"):
            store = socket.gethostname()
            with suppress(OSError):
                store = os.getxattr(self._folder, "ceph.cluster_fsid").decode()
        self.id = _digest(self._folder, store)

    def _has(self, name: str, generation: str) -> bool:
        if not self._folder.startswith("/"):
            return self._is_owner(name, generation)
        # It may have been renamed.
        folders = (entry.path for entry in os.scandir(self._folder))
        tables = (path for path in folders if os.path.isdir(f"{path}/_delta_log"))
        return any(self._is_owner(path, generation) for path in sorted(tables, key=name.__ne__))

    def _is_owner(self, root: str, generation: str) -> bool:
        try:
            table = deltalake.DeltaTable(root, storage_options=self._options)
        except TableNotFoundError:
            return False
        definition = delta.definition_of(table)
        return bool(definition and definition.generation == generation)


def _digest(*parts: str) -> str:
    """A catalog's address may hold a password."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
