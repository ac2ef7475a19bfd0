"""Reads a table's row objects for a caller whom the gateway lets read the table's token."""

import json
from collections.abc import Callable

from lakehouse_offload import _native
from lakehouse_offload.ceph.connection import CephError, connect
from lakehouse_offload.errors import NotOffloadableError, UnreadableError
from lakehouse_offload.rowstore.definition import Definition
from lakehouse_offload.rowstore.objects import RowObjects
from lakehouse_offload.rowstore.served import READ_METHODS
from lakehouse_offload.rowstore.tokens import fingerprint, recorded_token
from lakehouse_offload.scan.run.server_protocol import Fields
from lakehouse_offload.scan.run.servers import UnavailableError
from lakehouse_offload.server.gateway import GatewayObject
from lakehouse_offload.server.supply import Osds
from lakehouse_offload.storage.s3_access import split_s3

_RENEW = "have a Ceph user run `lakehouse-offload rows enable` on the table again, or `maintain`"


def read_rows(
    fields: Fields, request: bytes, osds: Osds, authorised: Callable[[], GatewayObject]
) -> tuple[Fields, bytes]:
    """The caller's request and the reply pass through unparsed, as they do through the class."""
    if not osds.has_key:
        raise UnavailableError(
            "the server has no Ceph key", "give it one, or set offload.ceph.conf"
        )
    definition = Definition.from_text(fields["definition"], "the table")
    objects = RowObjects(definition, osds.settings, "the table")
    method = fields["method"]
    token = None if method == "token" else authorised()
    try:
        connection = connect(osds.settings)
    except CephError as error:
        raise UnavailableError("the server cannot reach Ceph", "run `doctor` beside it") from error
    if connection.fsid != definition.fsid or osds.settings.pool not in (None, definition.pool):
        raise UnavailableError("the server has another cluster or pool", "see its offload.pool")
    try:
        history = objects.read_history()
        if (recorded := recorded_token(history)) is None:
            # If rows were disabled, this fails, and the caller loads the table again.
            connection.read(objects.name_of(0), 0, 1)
            raise NotOffloadableError("the table has no token for servers", _RENEW)
        if token is None:
            # Only those who can read the table's metadata know its generation.
            return {"status": "done"}, recorded[0].encode()
        found = split_s3(token.location), fingerprint(token.tail, token.modified_seconds)
        if found != (split_s3(recorded[0]), recorded[1]):
            raise NotOffloadableError("the table's token is not the recorded one", _RENEW)
        target = objects.name_of(range(definition.objects)[fields["number"]])
        if method == "history":
            answer = json.dumps(history).encode()
        elif method in READ_METHODS:
            answer = connection.execute(target, method, request, _native.MAX_REPLY_BYTES)
        elif method == "read":
            answer = connection.read(target, 0, _native.MAX_ROW_OBJECT_BYTES)
        else:
            raise NotOffloadableError("a server only reads row objects")
    except CephError as error:
        failure = {"errno": error.errno, "reason": error.reason, "remedy": error.remedy}
        return {"status": "done", **failure}, b""
    except UnreadableError as error:
        raise UnavailableError("the server cannot read them", "run `doctor` beside it") from error
    return {"status": "done"}, answer
