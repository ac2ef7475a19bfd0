"""Questions to OSDs that change nothing, and object names that reach a chosen OSD.

An OSD first loads a call's class and finds its method, then checks caps, then looks for the object.
So the code for an object that does not exist tells how far a call came.
"""

import errno
import itertools
import uuid
from collections.abc import Callable, Collection, Iterator
from typing import Any

from lakehouse_offload.ceph.connection import CephError, Connection
from lakehouse_offload.ceph.objects import ObjectName

DENIED = (errno.EPERM, errno.EACCES)

_REPLY_BYTES = 4096
# Enough to land in a given placement group all but certainly.
_NAMES_FOR_EACH_GROUP = 40
# A listing goes group by group, so a long one is sampled.
_LISTED_IN_FULL = 500
_LISTED_AT_MOST = 100_000
_SAMPLE_STEP = 50


def method_code(
    connection: Connection, target: ObjectName, method: str, request: bytes = b""
) -> int:
    """Return the error number of a call of our class, or zero."""
    try:
        connection.execute(target, method, request, _REPLY_BYTES)
    except CephError as error:
        return error.errno
    return 0


def operation_code(connection: Connection, target: ObjectName, run: Callable[[Any], object]) -> int:
    """Return the error number of what `run` does with the target's I/O context, or zero."""
    try:
        with connection.ioctx(target.pool, target.namespace) as objects:
            run(objects)
    except CephError as error:
        return error.errno
    return 0


def unused_name(pool: str, namespace: str) -> ObjectName:
    return ObjectName(pool, namespace, f"lakehouse-offload-doctor.{uuid.uuid4().hex}")


def unused_names(
    connection: Connection, pool: dict[str, Any], namespace: str, osds: Collection[int]
) -> dict[int, ObjectName]:
    """Return a name for each of `osds` that is a primary in the pool, an entry of the OSD map."""
    missing, primaries = set(osds), set[int]()
    for group in range(pool["pg_num"]):
        if missing <= primaries:
            break
        primaries.update(
            connection.command("pg map", pgid=f"{pool['pool']}.{group:x}")["acting"][:1]
        )
    tries = range(_NAMES_FOR_EACH_GROUP * pool["pg_num"])
    names = (unused_name(pool["pool_name"], namespace) for _ in tries)
    return _one_for_each(connection, names, missing & primaries)


def existing_objects(
    connection: Connection, pool: str, namespace: str, osds: Collection[int]
) -> dict[int, ObjectName]:
    """Return an object for each of `osds` that a bounded listing shows to be primary for one."""
    with connection.ioctx(pool, namespace) as objects:
        listed = enumerate(itertools.islice(objects.list_objects(), _LISTED_AT_MOST))
        names = (
            ObjectName(pool, namespace, entry.key)
            for position, entry in listed
            if position < _LISTED_IN_FULL or position % _SAMPLE_STEP == 0
            # The binding hides an object's locator, without which a call would not find it.
            if "locator=None" in str(entry)
        )
        return _one_for_each(connection, names, set(osds))


def _one_for_each(
    connection: Connection, names: Iterator[ObjectName], osds: set[int]
) -> dict[int, ObjectName]:
    found: dict[int, ObjectName] = {}
    while len(found) < len(osds) and (name := next(names, None)):
        mapped = connection.command(
            "osd map", pool=name.pool, object=name.name, nspace=name.namespace
        )
        if mapped["acting_primary"] in osds:
            found.setdefault(mapped["acting_primary"], name)
    return found
