"""What the tests of operations and faults share: a table, the command, and a view of workers."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import lakehouse_offload as lo
from lakehouse_offload.ceph.class_install import WORKER_NAME
from tests.lakes import incompressible

COMMAND = [sys.executable, "-m", "lakehouse_offload"]
FEW = pc.field("x") < 0.01
PATIENCE_SECONDS = 90


class CopiedTable:
    """A local Parquet file with copies in a cluster. Reading it in the client needs no daemon."""

    def __init__(self, folder, properties, row_groups=64):
        self.rows = incompressible(1000 * row_groups)
        self.row_groups = row_groups
        self.path = folder / "rows.parquet"
        self.properties = properties
        pq.write_table(self.rows, self.path, row_group_size=1000)
        lo.copy_to_pool(self.open())

    def open(self, mode="auto", **settings):
        chosen = {f"offload.{name}": str(value) for name, value in settings.items()}
        return lo.open_parquet(self.path, {**self.properties, "offload.mode": mode, **chosen})

    def scan(self, mode="auto", **settings):
        """Check the rows of a selective scan, and return its profile."""
        with lo.profile() as profile:
            assert self.open(mode, **settings).to_table(filter=FEW) == self.rows.filter(FEW)
        return profile


def same_rows(actual, expected):
    return pa.table(actual).cast(expected.schema).sort_by("id") == expected.sort_by("id")


def options(properties):
    return [f"-P{key}={value}" for key, value in properties.items()]


def run_command(*arguments, properties=None, **details):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments), *options(properties or {})],
        capture_output=True,
        text=True,
        timeout=2 * PATIENCE_SECONDS,
        **details,
    )
    assert "Traceback" not in done.stderr
    assert "--debug shows where" not in done.stderr
    return done


def run_shell(script, cluster, folder, **variables):
    """Run documented commands as the cluster's administrator."""
    environment = {**os.environ, "CEPH_CONF": str(cluster.conf), **variables}
    subprocess.run(["sh", "-ec", script], cwd=folder, env=environment, check=True, timeout=120)


def shell_block(document, containing):
    blocks = re.findall(r"```sh\n(.*?)```", Path(document).read_text(), re.DOTALL)
    (block,) = (block for block in blocks if containing in block)
    return block


def osd_map(cluster):
    return json.loads(cluster.ceph("osd", "dump", "-f", "json"))


def osds_of(cluster):
    return {name: p for name, p in cluster.processes().items() if name.startswith("osd.")}


def workers_of(*osds):
    return [child for osd in osds for child in osd.children() if is_worker(child)]


def is_worker(process):
    """False once it has ended."""
    with suppress(psutil.Error):
        return process.is_running() and "".join(process.cmdline()[:1]).endswith(WORKER_NAME)
    return False


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.1)
    return value
