"""Checks each link from this Python to the workers, and stops at one that the rest depend on."""

import errno
from collections.abc import Iterator, Sequence

from lakehouse_offload.ceph.binding import import_rados
from lakehouse_offload.ceph.connection import CephError, connect
from lakehouse_offload.doctor.findings import Finding
from lakehouse_offload.doctor.osds import OsdSurvey
from lakehouse_offload.doctor.pools import pool_findings, scopes_of
from lakehouse_offload.errors import NotOffloadableError
from lakehouse_offload.settings import Settings

_CONNECTING_SUBJECTS = {
    errno.ETIMEDOUT: "monitors",
    errno.EACCES: "credentials",
    errno.EIO: "credentials",
}


def examine(settings: Settings, data_pools: Sequence[str] = ()) -> Iterator[Finding]:
    """Yield findings as they come. Each of `data_pools` is `POOL` or `POOL/NAMESPACE`."""
    try:
        yield Finding("ok", "binding", import_rados().__file__)
    except NotOffloadableError as error:
        yield Finding("failed", "binding", error.reason, error.remedy)
        return
    try:
        connection = connect(settings)
    except CephError as error:
        subject = _CONNECTING_SUBJECTS.get(error.errno, "configuration")
        yield Finding("failed", subject, error.reason, error.remedy)
        return
    user = connection.user
    yield Finding("ok", "configuration", f"{settings.ceph_conf or 'Ceph defaults'}, as {user}")
    if settings.mode == "never":
        yield Finding("warning", "configuration", "offload.mode is never", "set it to auto")
    if user == "client.admin":
        fix = "create a user with the caps in docs/deployment.md"
        yield Finding("warning", "credentials", "client.admin may do anything to the cluster", fix)
    try:
        osd_map = connection.command("osd dump")
        yield Finding("ok", "monitors", f"cluster {connection.fsid}")
        scopes = scopes_of(osd_map, settings.pool, data_pools)
        survey = OsdSurvey(connection, osd_map, scopes)
        yield from survey.findings()
        yield from pool_findings(connection, osd_map, scopes, survey.loaded_at)
    except CephError as error:
        is_denied = error.errno in (errno.EACCES, errno.EPERM)
        fix = f"give {user} the cap `mon 'allow r'`" if is_denied else "see `ceph -s`"
        yield Finding("failed", "monitors", error.reason, fix)
    if settings.pool is None:
        fix = "for copies and row objects, set it to a replicated pool"
        yield Finding("warning", "configuration", "offload.pool is not set", fix)
