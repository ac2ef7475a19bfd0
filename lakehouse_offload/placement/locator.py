"""Chooses the placement that fits where a file is stored."""

from lakehouse_offload.ceph.connection import is_configured
from lakehouse_offload.ceph.objects import ObjectReader
from lakehouse_offload.errors import NotOnCephError
from lakehouse_offload.placement.cephfs import cephfs_placement
from lakehouse_offload.placement.extent import SERVER_REMEDY, Placement
from lakehouse_offload.placement.rgw import rgw_placement
from lakehouse_offload.settings import Settings
from lakehouse_offload.storage.files import LocalFile, StoredFile
from lakehouse_offload.storage.s3_access import is_s3


def placement_of(
    file: StoredFile, settings: Settings, reader: ObjectReader | None = None
) -> Placement:
    """Return where the file's own bytes lie, or raise `NotOffloadableError`."""
    if isinstance(file, LocalFile):
        return cephfs_placement(file, settings)
    if not is_s3(file.location):
        raise NotOnCephError("the file is not on Ceph")
    if not is_configured(settings):
        raise NotOnCephError(
            "no Ceph cluster is configured", f"set offload.ceph.conf, or {SERVER_REMEDY}"
        )
    return rgw_placement(file, settings, reader)
