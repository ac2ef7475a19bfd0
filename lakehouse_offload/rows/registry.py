"""Lists, in one object of a pool, the tables that have row objects there.

Its omap has a JSON entry for each generation, by which `gc` finds those of dropped tables. A lock
on it orders changes to tables' definitions, which catalogs cannot make conditionally.
"""

import errno
import json
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from lakehouse_offload.ceph.connection import CephError, connect
from lakehouse_offload.ceph.objects import ObjectName
from lakehouse_offload.ceph.omap import change_omap, read_omap
from lakehouse_offload.errors import ConflictError, NotOffloadableError, UnreadableError
from lakehouse_offload.rowstore.definition import FORMAT_VERSION, READ_VERSIONS, Definition
from lakehouse_offload.rowstore.objects import NAMESPACE
from lakehouse_offload.settings import Settings

_LOCK = "definitions"
_LOCK_SECONDS = 60
_LOCK_PAUSE_SECONDS = 0.05


@dataclass(frozen=True)
class Registration:
    definition: Definition
    name: str
    catalog_id: str


class Registry:
    def __init__(self, settings: Settings, pool: str) -> None:
        self.connection = connect(settings)
        self._object = ObjectName(pool, NAMESPACE, "tables")

    def entries(self, generation: str = "") -> list[Registration]:
        """Return one generation's entry, or all. Those of later releases are left out."""
        stored = map(json.loads, read_omap(self.connection, self._object, generation).values())
        return [
            Registration(Definition.from_text(e["definition"], e["name"]), e["name"], e["home"])
            for e in stored
            if e["format_version"] in READ_VERSIONS
        ]

    def add(self, entry: Registration) -> None:
        fields = {
            "format_version": FORMAT_VERSION,
            "definition": entry.definition.to_text(),
            "name": entry.name,
            "home": entry.catalog_id,
        }
        change_omap(self.connection, self._object, entry.definition.generation, json.dumps(fields))

    def remove(self, definition: Definition) -> None:
        change_omap(self.connection, self._object, definition.generation, None)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The lock of a process that was killed lapses by itself."""
        cookie, name = uuid.uuid4().hex, self._object.name
        give_up_at = time.monotonic() + _LOCK_SECONDS + 1
        while not self._took_lock(cookie):
            if time.monotonic() > give_up_at:
                raise ConflictError("others keep enabling or disabling rows in this pool")
            time.sleep(_LOCK_PAUSE_SECONDS)
        try:
            yield
        finally:
            with suppress(CephError), self.connection.ioctx(self._object.pool, NAMESPACE) as io:
                io.unlock(name, _LOCK, cookie)

    def _took_lock(self, cookie: str) -> bool:
        try:
            with self.connection.ioctx(self._object.pool, NAMESPACE) as io:
                io.lock_exclusive(self._object.name, _LOCK, cookie, duration=_LOCK_SECONDS)
        except CephError as error:
            if error.errno != errno.EBUSY:
                raise
            return False
        return True


@contextmanager
def needing_ceph() -> Iterator[None]:
    try:
        yield
    except NotOffloadableError as error:
        raise UnreadableError(f"row objects need Ceph, but {error}") from error
