"""Row objects for a reader who has no Ceph key: a scan server makes the calls that only read."""

import errno
import json
import re
import threading
from contextlib import closing, suppress
from dataclasses import asdict
from typing import Any, cast

from lakehouse_offload.ceph.connection import CephError, Connection, connect, is_configured
from lakehouse_offload.ceph.objects import ObjectName
from lakehouse_offload.errors import NotOffloadableError
from lakehouse_offload.model.source import Source, StoredFile
from lakehouse_offload.rowstore.definition import Definition
from lakehouse_offload.rowstore.objects import RowObjects
from lakehouse_offload.rowstore.tokens import token_folder
from lakehouse_offload.scan.run import servers
from lakehouse_offload.scan.run.osds import pauses
from lakehouse_offload.scan.run.server_protocol import VERSION, Fields, encode_message
from lakehouse_offload.storage.signing import signed_get

READ_METHODS = ("find_row", "scan")


class ServedRowObjects(RowObjects):
    def __init__(self, definition: Definition, source: Source) -> None:
        super().__init__(definition, source.settings, source.name)
        self._relay = _Relay(definition, source)

    def read_history(self) -> dict[str, str]:
        with self._reaching():
            entries = self._relay.served("history")
        if entries is None:
            return super().read_history()
        return dict(json.loads(entries))

    def _connect(self) -> Connection:
        return cast(Connection, self._relay)


class _Relay:
    """Stands for a connection. What the servers cannot do is tried in Ceph, if one is at hand."""

    def __init__(self, definition: Definition, source: Source) -> None:
        self.fsid = definition.fsid  # The server checks it.
        self._definition, self._source, self._settings = definition, source, source.settings
        self._token: StoredFile | None = None
        self._lock = threading.Lock()

    def execute(self, target: ObjectName, method: str, request: bytes, room: int) -> bytes:
        reply = self.served(method, target, request) if method in READ_METHODS else None
        return self._direct().execute(target, method, request, room) if reply is None else reply

    def read(self, target: ObjectName, offset: int, length: int) -> bytes:
        if (whole := self.served("read", target)) is None:
            return self._direct().read(target, offset, length)
        return whole[offset : offset + length]

    def ioctx(self, *place: str) -> Any:
        return self._direct().ioctx(*place)

    def served(
        self,
        method: str,
        target: ObjectName | None = None,
        request: bytes = b"",
    ) -> bytes | None:
        """Return None if no server will answer, but Ceph itself can be asked."""
        number = int(target.name.rpartition(".")[2]) if target else 0
        try:
            return self._ask_with_token({"method": method, "number": number}, request)
        except CephError:
            raise
        except NotOffloadableError:
            with suppress(CephError):
                self._direct()
                return None
            raise

    def _direct(self) -> Connection:
        if not is_configured(self._settings):
            raise CephError("a server only reads them", "set offload.ceph.conf", errno.EROFS)
        if (connection := connect(self._settings)).fsid != self.fsid:
            raise CephError("they are in another cluster", "set offload.ceph.conf", errno.ENXIO)
        return connection

    def _ask_with_token(self, fields: Fields, request: bytes) -> bytes:
        token = self._opened_token()
        try:
            return self._ask(fields, request, token)
        except (CephError, servers.UnavailableError):
            raise
        except NotOffloadableError:
            # The token may have been renewed since it was opened.
            return self._ask(fields, request, self._opened_token(refused=token))

    def _opened_token(self, refused: StoredFile | None = None) -> StoredFile:
        with self._lock:
            if self._token is None or self._token is refused:
                location = self._ask({"method": "token"}).decode()
                # A server must not get the caller's signature for any object that it cares to name.
                if not re.search(f"{token_folder(self._definition.generation)}\\w+$", location):
                    raise NotOffloadableError("a server named another object than their token")
                self._token = self._source.open(location)
            return self._token

    def _ask(self, fields: Fields, body: bytes = b"", token: StoredFile | None = None) -> bytes:
        fields = {"version": VERSION, "operation": "rows", **fields}
        fields["definition"] = self._definition.to_text()
        ticket = encode_message(fields | (asdict(signed_get(token)) if token else {}), body)
        addresses = servers.servers_for(self._definition.generation, self._settings)
        waits = pauses(self._settings.timeout_seconds, threading.Event())
        while True:
            failures = []
            for address in addresses:
                try:
                    with closing(servers.call(address, ticket, self._settings)) as replies:
                        reply, answer, _ = next(replies)
                except servers.UnavailableError as error:
                    failures.append(error)
                    continue
                if "errno" in reply:
                    raise CephError(reply["reason"], reply["remedy"], reply["errno"])
                return bytes(answer)
            if all(failure.remedy for failure in failures) or not next(waits, False):
                raise failures[0]
