"""A throwaway real Ceph cluster in one folder, for demos, tests and benchmarks."""

import json
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from lakehouse_offload.ceph.class_install import class_files
from lakehouse_offload.devcluster.config import GATEWAY
from lakehouse_offload.devcluster.daemons import (
    FUSE,
    SERVER,
    ClusterError,
    Daemons,
    can_mount,
)
from lakehouse_offload.devcluster.folder import claim, locked, recorded_home
from lakehouse_offload.devcluster.server import ServerProcess, client_properties
from lakehouse_offload.devcluster.setup import (
    CODED_BUCKET,
    POOL,
    Setup,
    create_bucket,
    listens,
    write_private,
)

__all__ = ["MAX_OSDS", "Cluster", "ClusterError", "missing_programs"]

MAX_OSDS = 16


def missing_programs(s3: bool = False) -> list[str]:
    """Return the programs of Ceph that a cluster needs and this machine lacks."""
    needed = ["ceph", "rados", "ceph-authtool", "ceph-conf", "monmaptool", "ceph-mon", "ceph-osd"]
    if s3 or not can_mount():
        needed += ["radosgw", "radosgw-admin"]
    return [program for program in needed if not shutil.which(program)]


class Cluster:
    """The cluster in a folder. Its daemons run until `stop`, or the end of a `with` block."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        """Attach to the cluster that `start` made in `directory`."""
        self.directory = Path(directory).expanduser().resolve()
        home = recorded_home(self.directory)
        if home is None:
            raise ClusterError(f"{self.directory} holds no cluster that `cluster up` started")
        self._daemons = Daemons(self.directory, home)
        self.conf = home / "ceph.conf"

    @classmethod
    def start(
        cls,
        directory: str | os.PathLike[str],
        osds: int = 3,
        s3: bool = False,
        cephfs: bool = True,
        with_class: bool = True,
        address: str = "127.0.0.1",
        config: Mapping[str, str] | None = None,
        server: bool = False,
    ) -> "Cluster":
        """Start a new, empty cluster and return when it is ready.

        Where CephFS is wanted but cannot be mounted, the S3 gateway is started in its place.
        `address` is the IPv4 address that daemons bind; `config` adds options to ceph.conf.
        `server` implies `s3`, and adds what `start_server` does.
        """
        if not 1 <= osds <= MAX_OSDS:
            raise ClusterError(f"a throwaway cluster has 1 to {MAX_OSDS} OSDs, not {osds}")
        if server and osds < 3:
            raise ClusterError(f"the erasure-coded pool for a server needs 3 OSDs, not {osds}")
        if missing := missing_programs(s3 := s3 or server):
            raise ClusterError(
                f"Ceph is not installed (no {', '.join(missing)}); run `make setup`, or install "
                "ceph-mon, ceph-osd, ceph-mds, ceph-common, ceph-fuse and radosgw"
            )
        if with_class:
            class_files()
        folder = Path(directory).expanduser().resolve()
        with locked(folder):
            if recorded_home(folder):
                if (previous := cls(folder)).processes():
                    raise ClusterError(
                        f"{folder} is in use by a running cluster; stop it with "
                        "`lakehouse-offload cluster down`, or name another folder"
                    )
                previous._stop()
            claim(folder)
            cluster = cls(folder)
            try:
                cluster._build(osds, s3, cephfs, with_class, address, config or {})
                if server:
                    cluster.start_server()
            except BaseException:
                cluster._stop()
                raise
        return cluster

    def stop(self) -> None:
        """End the daemons and discard what they stored. The logs stay."""
        with locked(self.directory):
            self._stop()

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    @property
    def properties(self) -> dict[str, str]:
        """The `offload.*` properties that reach this cluster, and `s3.*` if it has a gateway."""
        return dict(json.loads((self.directory / "properties.json").read_text()))

    @property
    def client_properties(self) -> dict[str, str]:
        """The properties of a client that has only S3 keys and this cluster's scan server."""
        return dict(json.loads((self.directory / "client.json").read_text()))

    @property
    def storage_options(self) -> dict[str, str]:
        """The options with which deltalake reaches the gateway; empty without one."""
        properties = self.properties
        if "s3.endpoint" not in properties:
            return {}
        return {
            "AWS_ENDPOINT_URL": properties["s3.endpoint"],
            "AWS_REGION": properties["s3.region"],
            "AWS_ACCESS_KEY_ID": properties["s3.access-key-id"],
            "AWS_SECRET_ACCESS_KEY": properties["s3.secret-access-key"],
            "AWS_ALLOW_HTTP": "true",
        }

    @property
    def cephfs(self) -> Path | None:
        """Where CephFS is mounted, if it is."""
        return self.directory / "cephfs" if self._daemons.is_mounted() else None

    def run(self, program: str, *arguments: str) -> str:
        """Run one of Ceph's tools, such as `rados`, as this cluster's administrator."""
        return self._daemons.run(program, *arguments)

    def ceph(self, *arguments: str) -> str:
        return self.run("ceph", *arguments)

    def create_pool(self, name: str, erasure_coded: bool = False) -> None:
        """Create a pool. An erasure-coded one has 2 + 1 chunks, so it takes three OSDs."""
        if erasure_coded:
            profile = ("two-plus-one", "k=2", "m=1", "crush-failure-domain=osd")
            self.ceph("osd", "erasure-code-profile", "set", *profile)
            self.ceph("osd", "pool", "create", name, "4", "4", "erasure", profile[0])
            self.ceph("osd", "pool", "set", name, "allow_ec_overwrites", "true")
        else:
            self.ceph("osd", "pool", "create", name)

    def start_server(self, *options: str) -> None:
        """Start the scan server with these options of `serve`, in place of one that runs.

        The first call also makes a bucket on an erasure-coded pool, and writes client.json.
        """
        properties, record, port = self.properties, self.directory / "client.json", None
        if record.exists():
            self._daemons.kill(SERVER)
            port = urlsplit(self.client_properties["offload.servers"]).port
        else:
            self._create_coded_bucket()
        host = urlsplit(properties["s3.endpoint"]).hostname
        # The gateway has no TLS either.
        options = ("--listen", f"{host}:{port or 0}", "--allow-plaintext", *options)
        home, output = self.directory / "run", self.directory / "log" / f"{SERVER}.out"
        server = ServerProcess(properties, home, output, *options, detached=True)
        self._daemons.adopt(SERVER, server.process)
        client = client_properties(properties, server.address)
        write_private(record, json.dumps(client, indent=2) + "\n")

    def processes(self) -> dict[str, psutil.Process]:
        """Return the live daemons: `mon.a`, `osd.N`, `mds.a`, `client.rgw`, `fuse` and `server`."""
        return self._daemons.running()

    def pid(self, name: str) -> int:
        if process := self._daemons.process(name):
            return process.pid
        raise ClusterError(f"{name} is not running in {self.directory}")

    def kill(self, name: str) -> None:
        """End a daemon as a crash would."""
        self.pid(name)
        self._daemons.kill(name)

    def restart(self, name: str) -> None:
        """Start a daemon again, killing it first if it runs; wait for an OSD or the gateway."""
        if not (self.directory / "run" / f"{name}.pid").exists():
            raise ClusterError(f"{self.directory} has no daemon named {name!r}")
        if name == FUSE:
            return self.remount()
        if name == SERVER:
            return self.start_server()
        self._daemons.kill(name)
        if name.startswith("osd."):
            booted_at = self._up_since(name)
            self._daemons.start(name)
            self._daemons.wait_until(lambda: self._up_since(name) > booted_at, name, name)
            return
        self._daemons.start(name)
        if name == GATEWAY:
            url = urlsplit(self.properties["s3.endpoint"])
            self._daemons.wait_until(lambda: listens(url.hostname or "", url.port or 0), name, name)

    def remount(self) -> None:
        """Mount CephFS afresh, which empties its caches. No file on it may be open."""
        self._daemons.unmount(discard=False)
        self._daemons.mount()

    def _create_coded_bucket(self) -> None:
        pool, target = "coded.rgw.buckets.data", ("--placement-id", CODED_BUCKET)
        self.create_pool(pool, erasure_coded=True)
        pools = ["--data-pool", pool, "--index-pool", "default.rgw.buckets.index"]
        # Uploads in progress are kept in omaps, which an erasure-coded pool lacks.
        pools += ["--data-extra-pool", "default.rgw.buckets.non-ec"]
        self.run("radosgw-admin", "zonegroup", "placement", "add", *target)
        self.run("radosgw-admin", "zone", "placement", "add", *target, *pools)
        self.restart(GATEWAY)
        create_bucket(self.properties, CODED_BUCKET, placement=CODED_BUCKET)

    def _up_since(self, name: str) -> int:
        return int(json.loads(self.ceph("osd", "info", name, "-f", "json"))["up_from"])

    def _build(
        self,
        osds: int,
        s3: bool,
        cephfs: bool,
        with_class: bool,
        address: str,
        config: Mapping[str, str],
    ) -> None:
        setup = Setup(self._daemons, address, osds)
        setup.start_monitor(config)
        setup.install_classes(with_class)
        setup.start_osds()
        properties = {
            "offload.ceph.conf": str(self.conf),
            "offload.ceph.user": "admin",
            "offload.ceph.keyring": str(self.conf.with_name("keyring")),
            "offload.pool": POOL,
        }
        if cephfs and can_mount():
            setup.start_cephfs()
            try:
                self._daemons.mount()
            except ClusterError:  # a container may show /dev/fuse and still forbid mounts
                if missing_programs(s3=True):
                    raise
                self._daemons.kill(FUSE, "mds.a")
        if s3 or (cephfs and not self.cephfs):
            properties |= setup.start_gateway()
        write_private(self.directory / "properties.json", json.dumps(properties, indent=2) + "\n")

    def _stop(self) -> None:
        try:
            self._daemons.unmount(discard=True)
        finally:
            self._daemons.kill(*self._daemons.running())
        shutil.rmtree(self.directory / "daemons", ignore_errors=True)
        with suppress(OSError):
            self._daemons.mount_point.rmdir()
        if (self.directory / "cephfs").is_symlink():
            (self.directory / "cephfs").unlink()
        if self._daemons.owns_link():
            self._daemons.home.unlink()
            self._daemons.home.parent.rmdir()
