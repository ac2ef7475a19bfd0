"""The folder of a throwaway cluster: marking it as ours, and keeping others out."""

import fcntl
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lakehouse_offload.devcluster.daemons import LINK_PREFIX, ClusterError

_FORMAT_VERSION = 1
_MARKER = "cluster.json"
_FOLDERS = ("daemons", "classes", "run", "log")
_FILES = ("ceph.conf", "keyring", "properties.json", "client.json")
# Ceph splits some paths at spaces and punctuation, and a socket's path must be short.
_PLAIN_PATH = re.compile(r"[A-Za-z0-9_./-]{1,80}")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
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


def claim(folder: Path) -> None:
    """Clear away what a stopped cluster left in `folder`, and mark it as the home of a new one."""
    if recorded_home(folder):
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


def recorded_home(folder: Path) -> Path | None:
    with suppress(OSError, ValueError, LookupError, TypeError):
        marker = json.loads((folder / _MARKER).read_text())
        if marker["lakehouse-offload-cluster"] == _FORMAT_VERSION:
            return Path(marker["home"])
    return None
