"""Where a CephFS file's bytes lie, from its inode and layout."""

import os
import time
from dataclasses import dataclass

from lakehouse_offload.ceph.connection import connect
from lakehouse_offload.ceph.objects import ObjectName
from lakehouse_offload.errors import NotOffloadableError, NotOnCephError
from lakehouse_offload.placement.extent import Extent, erasure_coded, spans_objects
from lakehouse_offload.settings import Settings
from lakehouse_offload.storage.files import LocalFile

# A mount holds written data back for some seconds; a file this young may not be in RADOS yet.
_UNFLUSHED_SECONDS = 60


@dataclass(frozen=True)
class CephFsPlacement:
    """CephFS deals stripe units in turn to `stripe_count` objects, until those are full."""

    inode: int
    pool: str
    namespace: str
    stripe_unit: int
    stripe_count: int
    object_size: int

    def locate(self, start: int, end: int) -> Extent:
        unit = self.object_size if self.stripe_count == 1 else self.stripe_unit
        block = start // unit
        if end > (block + 1) * unit:
            raise spans_objects()
        stripe, position = divmod(block, self.stripe_count)
        object_set, depth = divmod(stripe, self.object_size // unit)
        name = f"{self.inode:x}.{object_set * self.stripe_count + position:08x}"
        return Extent(block * unit, unit, ObjectName(self.pool, self.namespace, name), depth * unit)


def cephfs_placement(file: LocalFile, settings: Settings) -> CephFsPlacement:
    try:
        layout = dict(item.split("=", 1) for item in _attribute(file, "ceph.file.layout").split())
    except OSError:
        raise NotOnCephError("the file is not on Ceph") from None
    connection = connect(settings)
    try:
        fsid = _attribute(file, "ceph.cluster_fsid")
    except OSError:
        # Older mounts do not say. Checksums still keep another cluster's bytes out of a result.
        fsid = connection.fsid
    if fsid != connection.fsid:
        raise NotOffloadableError(
            "the file is on another Ceph cluster", "point offload.ceph.conf at that one"
        )
    if connection.is_erasure_coded(layout["pool"]):
        raise erasure_coded()
    if time.time() - file.stat.st_ctime < _UNFLUSHED_SECONDS:
        os.fsync(file.descriptor)
    sizes = (int(layout[key]) for key in ("stripe_unit", "stripe_count", "object_size"))
    return CephFsPlacement(
        file.stat.st_ino, layout["pool"], layout.get("pool_namespace", ""), *sizes
    )


def _attribute(file: LocalFile, name: str) -> str:
    return os.getxattr(file.descriptor, name).decode().rstrip("\0")
