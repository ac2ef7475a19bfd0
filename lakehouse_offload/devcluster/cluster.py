"""A throwaway real Ceph cluster in one folder, for demos, tests and benchmarks."""

import fcntl
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from lakehouse_offload.ceph.class_install import class_files
from lakehouse_offload.devcluster.config import GATEWAY
from lakehouse_offload.devcluster.daemons import (
    FUSE,
    LINK_PREFIX,
    ClusterError,
    Daemons,
    can_mount,
)
from lakehouse_offload.devcluster.setup import POOL, Setup, listens, write_private

__all__ = ["MAX_OSDS", "Cluster", "ClusterError", "missing_programs"]

MAX_OSDS = 16

_FORMAT_VERSION = 1
_MARKER = "cluster.json"
_FOLDERS = ("daemons", "classes", "run", "log")
_FILES = ("ceph.conf", "keyring", "properties.json")
# Ceph splits some paths at spaces and punctuation, and a socket's path must be short.
_PLAIN_PATH = re.compile(r"[A-Za-z0-9_./-]{1,80}")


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
        home = _recorded_home(self.directory)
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
    ) -> "Cluster":
        """Start a new, empty cluster and return when it is ready.

        Where CephFS is wanted but cannot be mounted, the S3 gateway is started in its place.
        `address` is the IPv4 address that daemons bind; `config` adds options to ceph.conf.
        """
        if not 1 <= osds <= MAX_OSDS:
            raise ClusterError(f"a throwaway cluster has 1 to {MAX_OSDS} OSDs, not {osds}")
        if missing := missing_programs(s3):
            raise ClusterError(
                f"Ceph is not installed (no {', '.join(missing)}); run `make setup`, or install "
                "ceph-mon, ceph-osd, ceph-mds, ceph-common, ceph-fuse and radosgw"
            )
        if with_class:
            class_files()
        folder = Path(directory).expanduser().resolve()
        with _locked(folder):
            _claim(folder)
            cluster = cls(folder)
            try:
                cluster._build(osds, s3, cephfs, with_class, address, config or {})
            except BaseException:
                cluster._stop()
                raise
        return cluster

    def stop(self) -> None:
        """End the daemons and discard what they stored. The logs stay."""
        with _locked(self.directory):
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

    def processes(self) -> dict[str, psutil.Process]:
        """Return the live daemons by name: `mon.a`, `osd.N`, `mds.a`, `client.rgw` and `fuse`."""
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


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Keep others from starting or stopping a cluster in `folder`, and explain its failures."""
    descriptor = None
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    except BlockingIOError:
        raise ClusterError(f"{folder} is in use: a cluster is starting or stopping there") from None
    except OSError as error:
        raise ClusterError(f"cannot keep a cluster in {folder}: {error}") from error
    finally:
        if descriptor is not None:
            os.close(descriptor)


def _claim(folder: Path) -> None:
    """Clear away what a stopped cluster left in `folder`, and mark it as the home of a new one."""
    if _recorded_home(folder):
        previous = Cluster(folder)
        if previous.processes():
            raise ClusterError(
                f"{folder} is in use by a running cluster; stop it with "
                "`lakehouse-offload cluster down`, or name another folder"
            )
        previous._stop()
        for name in _FOLDERS:
            shutil.rmtree(folder / name, ignore_errors=True)
        for name in (*_FILES, _MARKER):
            (folder / name).unlink(missing_ok=True)
    if taken := sorted({*_FOLDERS, *_FILES, _MARKER, "cephfs"} & set(os.listdir(folder))):
        raise ClusterError(
            f"{folder} already holds {', '.join(taken)}, which a cluster would overwrite; "
            "name a new or empty folder"
        )
    home = folder
    if not _PLAIN_PATH.fullmatch(str(folder)):
        home = Path(tempfile.mkdtemp(prefix=LINK_PREFIX, dir="/tmp")) / "cluster"
        home.symlink_to(folder)
    marker = {"lakehouse-offload-cluster": _FORMAT_VERSION, "home": str(home)}
    (folder / _MARKER).write_text(json.dumps(marker) + "\n")


def _recorded_home(folder: Path) -> Path | None:
    with suppress(OSError, ValueError, LookupError, TypeError):
        marker = json.loads((folder / _MARKER).read_text())
        if marker["lakehouse-offload-cluster"] == _FORMAT_VERSION:
            return Path(marker["home"])
    return None
