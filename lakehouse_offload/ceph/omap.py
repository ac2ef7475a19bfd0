"""The key-value map of a RADOS object."""

import errno

from lakehouse_offload.ceph.connection import CephError, Connection
from lakehouse_offload.ceph.objects import ObjectName

_PAGE = 512


def read_omap(connection: Connection, target: ObjectName, prefix: str = "") -> dict[str, bytes]:
    """Return the entries whose keys start with `prefix`. A missing object has none."""
    entries: dict[str, bytes] = {}
    try:
        with connection.ioctx(target.pool, target.namespace) as objects:
            while True:
                operation = objects.create_read_op()
                try:
                    last = next(reversed(entries), "")
                    page, _ = objects.get_omap_vals(operation, last, prefix, _PAGE)
                    objects.operate_read_op(operation, target.name)
                    if not (found := dict(page)):
                        break
                    entries.update(found)
                finally:
                    operation.release()
    except CephError as error:
        if error.errno != errno.ENOENT:
            raise
    return entries


def change_omap(connection: Connection, target: ObjectName, key: str, value: str | None) -> None:
    """Set an entry or, with None, remove it."""
    with connection.ioctx(target.pool, target.namespace) as objects:
        operation = objects.create_write_op()
        try:
            if value is None:
                objects.remove_omap_keys(operation, (key,))
            else:
                objects.set_omap(operation, (key,), (value.encode(),))
            objects.operate_write_op(operation, target.name)
        finally:
            operation.release()
