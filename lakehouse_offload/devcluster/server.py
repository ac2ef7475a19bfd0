"""Runs `lakehouse-offload serve` as a child process, for throwaway clusters and tests."""

import re
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path

from lakehouse_offload.devcluster.daemons import (
    PATIENCE_SECONDS,
    SERVE_ARGUMENTS,
    ClusterError,
    environment_without_ceph,
    last_lines,
)

_READY = re.compile(r"Metrics on port (\d+)\nServing on (\S+)\n")


def client_properties(cluster: Mapping[str, str], address: str) -> dict[str, str]:
    """Return a cluster's properties as a client has them who holds only S3 keys."""
    keys = {key: value for key, value in cluster.items() if key.startswith("s3.")}
    return keys | {"offload.servers": address}


class ServerProcess:
    """A scan server that is ready. It runs in the folder `home`, and prints to `output`."""

    def __init__(
        self,
        properties: Mapping[str, str],
        home: Path,
        output: Path,
        *options: str,
        detached: bool = False,
    ) -> None:
        """Of a cluster's `properties` it gets all but the S3 keys. It listens on a free port of
        loopback, unless `options` say otherwise. If `detached`, the caller's Ctrl-C spares it."""
        command = [sys.executable, *SERVE_ARGUMENTS, "--listen", "127.0.0.1:0"]
        command += ["--metrics", "127.0.0.1:0", *options]
        command += [
            f"-P{key}={value}"
            for key, value in properties.items()
            if key == "s3.endpoint" or key.startswith("offload.")
        ]
        self._output = output
        with output.open("wb") as file:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                cwd=home,
                env=environment_without_ceph(),
                start_new_session=detached,
            )
        try:
            ready = self._wait_until_ready()
        except BaseException:
            self.kill()
            raise
        self.http, self.address = f"http://127.0.0.1:{ready[1]}", ready[2]

    def log(self) -> str:
        return self._output.read_text(errors="replace")

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def _wait_until_ready(self) -> re.Match[str]:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (ready := _READY.search(self.log())):
            if self.process.poll() is not None or time.monotonic() > deadline:
                said = last_lines(self.log())
                raise ClusterError(f"the scan server did not start: {said} (see {self._output})")
            time.sleep(0.05)
        return ready
