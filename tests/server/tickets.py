"""Single requests to a server, as the client's own code would send them."""

from contextlib import closing
from dataclasses import asdict

import lakehouse_offload as lo
from lakehouse_offload.scan.plan.serialising import encode_file_scans
from lakehouse_offload.scan.run import servers
from lakehouse_offload.scan.run.executor import Scan
from lakehouse_offload.scan.run.server_protocol import VERSION, encode_message, unpack
from lakehouse_offload.settings import Settings
from lakehouse_offload.storage.signing import signed_get


def replies(server, fields, body=b""):
    ticket = encode_message({"version": VERSION, **fields}, body)
    return servers.call(server.address, ticket, Settings(timeout_seconds=60))


def ask(server, fields, body=b""):
    """Return the bodies of all replies."""
    bodies = []
    with closing(replies(server, fields, body)) as stream:
        for reply, part, _ in stream:
            bodies.append(part)
            if reply["status"] == "done":
                return b"".join(bodies)


def scan_request(location, properties):
    """Return the fields and the body that ask for all rows of a file."""
    source = lo.open_parquet(location, properties).source
    file, scans = source.open(location), list(Scan(source, source.columns).file_scans())
    fields = {"operation": "scan", "insists": True, "etag": file.version}
    return fields | asdict(signed_get(file)), encode_file_scans(scans)


def row_count(body):
    return sum(map(len, unpack(body)))
