"""What a server tells Prometheus. No label names a caller or a file."""

import json
import socket
import threading
from collections.abc import Callable, Iterable
from socketserver import ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer, make_server

from prometheus_client import Counter, Gauge, Histogram, make_wsgi_app

from lakehouse_offload.scan.run.server_protocol import Fields

_NAME = "lakehouse_offload_server_"

REQUESTS = Counter(f"{_NAME}requests", "Requests, by how they ended", ["status"])
REQUEST_SECONDS = Histogram(f"{_NAME}request_seconds", "Time from a request to its last reply")
ROW_GROUPS = Counter(f"{_NAME}row_groups", "Row groups, by where they were read", ["place"])
SENT_BYTES = Counter(f"{_NAME}sent_bytes", "Bytes of replies")
GATEWAY_BYTES = Counter(f"{_NAME}gateway_bytes", "Bytes read from the gateway")
CACHE_LOOKUPS = Counter(f"{_NAME}cache_lookups", "Look-ups of chunks and footers", ["result"])
WORKERS_LOST = Counter(f"{_NAME}workers_lost", "Workers that died or were ended")
LOAD = Gauge(f"{_NAME}load", "What is in use now, and its limit", ["of"])

_LOADS = ("requests", "max_requests", "busy_workers", "workers", "cache_bytes", "max_cache_bytes")


def serve_metrics(host: str, port: int, health: Callable[[], Fields]) -> int:
    """Answer `/health` and `/metrics` over HTTP, on a thread. Return the port."""
    exporter = make_wsgi_app()

    def application(environment: dict[str, Any], start: Any) -> Iterable[bytes]:
        state = health()
        if environment["PATH_INFO"] == "/health":
            status = "200 OK" if state["state"] == "serving" else "503 Service Unavailable"
            start(status, [("Content-Type", "application/json")])
            return [json.dumps(state).encode()]
        for name in _LOADS:
            LOAD.labels(name).set(state[name])
        return list(exporter(environment, start))

    class Server(ThreadingMixIn, WSGIServer):
        daemon_threads = True
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    server = make_server(host, port, application, Server, _QuietHandler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server.server_port


class _QuietHandler(WSGIRequestHandler):
    timeout = 10

    def log_message(self, format: str, *arguments: Any) -> None:
        pass
