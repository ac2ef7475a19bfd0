"""Ctrl-C ends a command within two seconds, even while the cluster answers nothing."""

import signal
import subprocess
import time
from contextlib import ExitStack

import psutil
import pytest

import lakehouse_offload as lo
from lakehouse_offload.devcluster.cluster import Cluster
from tests.lakes import DeltaLake, IcebergLake, numbered
from tests.operating import COMMAND, options, wait_for


def start(running, *arguments):
    line = [*COMMAND, *map(str, arguments)]
    process = psutil.Popen(
        line,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        # As from a terminal: a job in the background would inherit an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        start_new_session=True,
    )
    running.enter_context(process)
    running.callback(lambda: process.poll() is None and process.kill())
    return process


def is_waiting(process):
    assert process.poll() is None, process.stderr.read()
    return process.net_connections() and process.status() == psutil.STATUS_SLEEPING


def test_commands_that_wait_for_the_cluster(victim, tmp_path):
    lake = IcebergLake(tmp_path, f"{tmp_path}/t", victim)
    lake.create(numbered(0, 100))
    lo.enable_rows(lake.offloaded(), ["id"], objects=2).delete({"id": 0})
    delta = DeltaLake(tmp_path, "s3://lake/interrupted", victim)
    delta.create(numbered(0, 100))
    lines = [
        ["scan", "db.t"],
        ["explain", "--analyze", "db.t"],
        ["sql", "select max(text) from db.t"],
        ["status", "db.t"],
        ["copy", "db.t"],
        ["gc", "db.t"],
        ["rows", "flush", "db.t"],
        ["doctor"],
        ["restripe", delta.location],
    ]
    given = ["--catalog", "test", *options({**lake.properties, "offload.timeout": "600"})]
    with ExitStack() as running:
        victim.ceph("osd", "set", "pause")
        running.callback(victim.ceph, "osd", "unset", "pause")
        commands = {line[0]: start(running, *line, *given) for line in lines}
        wait_for(lambda: all(map(is_waiting, commands.values())))
        interrupted = time.monotonic()
        for process in commands.values():
            process.send_signal(signal.SIGINT)
        _, alive = psutil.wait_procs(commands.values(), interrupted + 2 - time.monotonic())
        assert [name for name, process in commands.items() if process in alive] == []
        for process in commands.values():
            assert (process.returncode, process.stderr.read()) == (130, "Interrupted\n")
    assert lake.offloaded_rows().num_rows == 99
    assert delta.ids() == list(range(100))


@pytest.mark.usefixtures("ceph_installed")
def test_a_cluster_that_is_starting_leaves_no_daemon(tmp_path):
    with ExitStack() as running:
        process = start(running, "cluster", "up", tmp_path)
        wait_for((tmp_path / "daemons" / "osd.0").exists)
        running.enter_context(cluster := Cluster(tmp_path))
        process.send_signal(signal.SIGINT)
        interrupted = time.monotonic()
        assert process.wait(60) == 130
        print(time.monotonic() - interrupted)
        assert cluster.processes() == {}
