"""Real scan servers on loopback, and the properties of a client that has only S3 keys."""

import re
import signal
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

from lakehouse_offload.scan.run.servers import server_health
from lakehouse_offload.settings import Settings


def only_s3(properties):
    return {key: value for key, value in properties.items() if key.startswith("s3.")}


class Server:
    """`lakehouse-offload serve` for a cluster's gateway. It has no S3 keys."""

    def __init__(self, cluster, *options, ceph_key=False, endpoint=None):
        given = {k: v for k, v in cluster.properties.items() if ceph_key and "offload." in k}
        given["s3.endpoint"] = endpoint or cluster.properties["s3.endpoint"]
        self._log = tempfile.NamedTemporaryFile("r")  # noqa: SIM115
        command = [sys.executable, "-m", "lakehouse_offload", "serve", "--workers", "2"]
        command += ["--listen", "127.0.0.1:0", "--metrics", "127.0.0.1:0", *map(str, options)]
        command += [f"-P{key}={value}" for key, value in given.items()]
        self.process = subprocess.Popen(
            ["env", "-u", "CEPH_CONF", *command],
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
        )
        lines = self.process.stdout.readline() + self.process.stdout.readline()
        started = re.fullmatch(r"Metrics on port (\d+)\nServing on (\S+)\n", lines)
        assert started, self.log()
        self.http, self.address = f"http://127.0.0.1:{started[1]}", started[2]
        self.properties = {**only_s3(cluster.properties), "offload.servers": self.address}
        """For a client."""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()
        self._log.close()

    def log(self):
        return Path(self._log.name).read_text()

    def health(self):
        return server_health(self.address, Settings())

    def metric(self, name, **labels):
        with urllib.request.urlopen(f"{self.http}/metrics") as page:
            families = text_string_to_metric_families(page.read().decode())
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"lakehouse_offload_server_{name}"
            and labels.items() <= sample.labels.items()
        )

    def workers(self):
        return psutil.Process(self.process.pid).children()

    def terminate(self):
        self.process.send_signal(signal.SIGTERM)
        assert self.process.stdout.readline() == "Draining\n"
