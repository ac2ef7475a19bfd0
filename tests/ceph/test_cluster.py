"""Throwaway clusters start, survive faults, and stop without touching what is not theirs."""

import os
import subprocess

import psutil
import pytest
from click.testing import CliRunner

from lakehouse_offload.ceph import class_install
from lakehouse_offload.cli.cluster import cluster as cluster_command
from lakehouse_offload.devcluster import cluster as cluster_module
from lakehouse_offload.devcluster.cluster import Cluster, ClusterError
from lakehouse_offload.devcluster.daemons import can_mount
from lakehouse_offload.errors import OffloadError


def processes_in(folder):
    found = psutil.process_iter(["cwd"])
    return [process for process in found if (process.info["cwd"] or "").startswith(str(folder))]


def test_the_folder_holds_what_the_manual_promises(cluster):
    assert (cluster.directory / "ceph.conf").is_file()
    for number in range(3):
        pid = int((cluster.directory / "run" / f"osd.{number}.pid").read_text())
        assert psutil.Process(pid).name() == "ceph-osd"
    assert cluster.ceph("osd", "pool", "get", cluster.properties["offload.pool"], "size") == (
        "size: 2\n"
    )
    for secret in ("properties.json", "keyring"):
        assert (cluster.directory / secret).stat().st_mode & 0o077 == 0


def test_daemons_listen_on_loopback_only(cluster):
    addresses = {
        connection.laddr.ip
        for process in cluster.processes().values()
        for connection in process.net_connections()
    }
    assert addresses == {"127.0.0.1"}


def test_a_running_cluster_is_not_replaced(cluster):
    with pytest.raises(ClusterError, match="in use by a running cluster"):
        Cluster.start(cluster.directory, with_class=False)
    assert cluster.pid("osd.0")


def test_life_in_a_long_and_odd_folder(ceph_installed, tmp_path):
    if not can_mount():
        pytest.skip("FUSE is not available")
    folder = tmp_path / ("my cluster; #1, $name é " + "x" * 100)
    folder.mkdir()
    (folder / "notes.txt").write_text("mine")
    runner = CliRunner()
    try:
        result = runner.invoke(cluster_command, ["up", str(folder), "--osds", "1"])
        assert result.exit_code == 0, result.exception
        started = Cluster(folder)
        (folder / "cephfs" / "file").write_text("kept")
        started.remount()
        first_pid = started.pid("osd.0")
        started.kill("osd.0")
        assert "osd.0" not in started.processes()
        started.restart("osd.0")
        assert started.pid("osd.0") != first_pid
        assert (folder / "cephfs" / "file").read_text() == "kept"
        started.kill("mon.a")
        started.kill("osd.0")
    finally:
        result = runner.invoke(cluster_command, ["down", str(folder)])
    assert result.output == "The cluster is stopped.\n"
    assert started.cephfs is None
    assert not started.conf.parent.parent.exists()
    assert processes_in(folder) == []
    assert (folder / "notes.txt").read_text() == "mine"
    assert "not running" in runner.invoke(cluster_command, ["down", str(folder)]).output


def test_a_failed_start_leaves_nothing_running_and_the_folder_reusable(
    ceph_installed, tmp_path, monkeypatch
):
    no_disk = {"bluestore_block_path": str(tmp_path / "no" / "disk")}
    with pytest.raises(ClusterError, match="ceph-osd failed"):
        Cluster.start(tmp_path, osds=1, with_class=False, config=no_disk).stop()
    assert processes_in(tmp_path) == []

    monkeypatch.setattr(cluster_module, "can_mount", lambda: False)
    with Cluster.start(tmp_path, osds=1, with_class=False) as started:
        assert started.cephfs is None
        assert "s3.endpoint" in started.properties
        assert not list((tmp_path / "classes").glob("*lakehouse*"))


def test_down_spares_a_process_that_took_over_a_pid(cluster, tmp_path):
    (tmp_path / "cluster.json").write_text((cluster.directory / "cluster.json").read_text())
    (tmp_path / "run").mkdir()
    with subprocess.Popen(["sleep", "60"], cwd=tmp_path / "run") as stranger:
        (tmp_path / "run" / "osd.0.pid").write_text(str(stranger.pid))
        (tmp_path / "run" / "osd.1.pid").write_text(str(cluster.pid("osd.1")))
        (tmp_path / "run" / "osd.2.pid").write_text("")
        assert Cluster(tmp_path).processes() == {}
        Cluster(tmp_path).stop()
        assert stranger.poll() is None
        stranger.kill()


@pytest.mark.parametrize("name", ["ceph.conf", "log", "cluster.json"])
def test_files_of_others_are_not_overwritten(ceph_installed, tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(ClusterError, match=f"already holds {name}"):
        Cluster.start(tmp_path, with_class=False)
    assert os.listdir(tmp_path) == [name]
    assert (tmp_path / name).read_text() == "mine"


def test_a_folder_without_a_cluster_is_named(tmp_path):
    with pytest.raises(ClusterError, match="holds no cluster"):
        Cluster(tmp_path / "absent")
    assert os.listdir(tmp_path) == []


def test_missing_ceph_names_the_packages(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ClusterError, match=r"Ceph is not installed.*ceph-osd"):
        Cluster.start(tmp_path / "cluster")


def test_a_missing_class_names_the_fix(ceph_installed, tmp_path, monkeypatch):
    monkeypatch.setattr(class_install, "CLASS_FOLDER", tmp_path)
    with pytest.raises(OffloadError, match="rados-objclass-dev"):
        Cluster.start(tmp_path / "cluster")
    assert os.listdir(tmp_path) == []
