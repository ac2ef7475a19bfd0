"""The client's connections to scan servers: which one to ask, and what to do when it fails."""

import hashlib
import json
import os
import queue
import threading
import time
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from lakehouse_offload.errors import NotOffloadableError, OutOfRangeError
from lakehouse_offload.scan.run.server_protocol import HEALTH_ACTION, Fields, decode_message
from lakehouse_offload.settings import Settings

_RETRY_AFTER_SECONDS = 5
# A server that kept a scan waiting in vain is left alone for this many times as long.
_SILENCE_FACTOR = 6
# This only frees a thread that a frozen server holds. A longer scan goes on in a new call.
_CALL_SECONDS = 3600
_CHANNEL_OPTIONS = [
    # As with pyarrow's S3 client, proxies in the environment are not followed.
    ("grpc.enable_http_proxy", 0),
    # Else a new client would inherit the pause that gRPC makes after a failure.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.min_reconnect_backoff_ms", 2000),
]
_DOCTOR = "run `lakehouse-offload doctor`"

_clients: dict[tuple[str, str | None], Any] = {}
_avoided_until: dict[str, float] = {}
_grpc_owner: dict[str, int] = {}

Reply = tuple[Fields, memoryview, int]
"""Its fields, its body and its size."""


class UnavailableError(NotOffloadableError):
    """This server cannot do the work now. Another may."""


def servers_for(name: str, settings: Settings) -> list[str]:
    """Return the servers in the order to try them for a file. Every client finds the same one
    first, so its cache is warm, and a server that leaves moves only its own files."""

    def rank(address: str) -> tuple[bool, bytes]:
        return has_failed(address), hashlib.sha256(f"{address} {name}".encode()).digest()

    return sorted(settings.server_addresses, key=rank)


def has_failed(address: str) -> bool:
    return time.monotonic() < _avoided_until.get(address, float("-inf"))


def unreachable() -> UnavailableError:
    return UnavailableError("a server did not answer", _DOCTOR)


def server_health(address: str, settings: Settings) -> Fields:
    """Return a server's release, state and load, or raise `NotOffloadableError` with the cause."""
    from pyarrow import flight

    options = flight.FlightCallOptions(timeout=settings.timeout_seconds)
    try:
        (result,) = _client(address, settings).do_action(HEALTH_ACTION, options)
        return dict(json.loads(result.body.to_pybytes()))
    except (pa.ArrowException, OSError, ValueError) as error:
        _clients.pop((address, settings.server_ca), None)
        raise UnavailableError(
            f"{address} did not answer ({str(error).partition('. gRPC')[0]:.300})",
            "check that it runs, and that offload.servers and offload.server-ca match its TLS",
        ) from error


def call(address: str, ticket: bytes, settings: Settings) -> Generator[Reply, None, None]:
    """Yield a server's replies, for as long as they are wanted, or raise `UnavailableError`.

    Flight has no timeout for silence, and does not wake for Ctrl-C, so a thread does its reading.
    """
    from pyarrow import flight

    client = _client(address, settings)
    messages: queue.Queue[bytes | None] = queue.Queue(1)
    streams: list[Any] = []
    abandoned = threading.Event()

    def receive() -> None:
        with suppress(pa.ArrowException, OSError, StopIteration):
            options = flight.FlightCallOptions(timeout=_CALL_SECONDS)
            streams.append(client.do_get(flight.Ticket(ticket), options))
            while not abandoned.is_set():
                messages.put(
                    (streams[0].read_chunk().app_metadata or pa.py_buffer(b"")).to_pybytes()
                )
            streams[0].cancel()
        if not abandoned.is_set():
            messages.put(None)

    thread = threading.Thread(target=receive, name="lakehouse-offload-server", daemon=True)
    thread.start()
    pause = _RETRY_AFTER_SECONDS
    try:
        while message := messages.get(timeout=settings.timeout_seconds):
            fields, body = decode_message(message)
            if fields["status"] == "unavailable":
                raise UnavailableError(fields["reason"], fields.get("remedy", ""))
            if fields["status"] == "refused":
                raise NotOffloadableError(fields["reason"], fields.get("remedy", ""))
            if fields["status"] == "overflow":
                raise OutOfRangeError(fields["reason"])
            yield fields, body, len(message)
    except queue.Empty:
        pause = _SILENCE_FACTOR * settings.timeout_seconds
    except (ValueError, KeyError):
        pass
    finally:
        abandoned.set()
        if _owns_grpc():
            for stream in streams:
                stream.cancel()
            with suppress(queue.Empty):
                messages.get_nowait()
            if streams and thread is not threading.current_thread():
                # A thread that leaves native code while the interpreter exits would abort it.
                thread.join(1)
    _avoided_until[address] = time.monotonic() + pause
    _clients.pop((address, settings.server_ca), None)
    raise unreachable()


def _owns_grpc() -> bool:
    """gRPC's threads are in the process that first used it, and not in that process's forks."""
    return _grpc_owner.setdefault("pid", os.getpid()) == os.getpid()


def _client(address: str, settings: Settings) -> Any:
    from pyarrow import flight

    if not _owns_grpc():
        raise NotOffloadableError(
            "gRPC does not work in a fork of a process that has used it",
            "start processes with the method `spawn` or `forkserver`",
        )
    key = address, settings.server_ca
    if (client := _clients.get(key)) is None:
        try:
            roots = Path(key[1]).expanduser().read_bytes() if key[1] else None
        except OSError as error:
            raise NotOffloadableError(f"cannot read {key[1]}", "check offload.server-ca") from error
        client = flight.FlightClient(
            address, tls_root_certs=roots, generic_options=_CHANNEL_OPTIONS
        )
        client = _clients.setdefault(key, client)
    return client
