"""The object class and its worker as this package ships them, and their place on an OSD."""

from pathlib import Path

from lakehouse_offload.errors import UnsupportedError

CLASS_NAME = "lakehouse_offload"
CLASS_FOLDER = Path(__file__).with_name("class_files")
LIBRARY_NAME = f"libcls_{CLASS_NAME}.so"
WORKER_NAME = "lakehouse-offload-worker"
"""The class starts the program of this name in its own folder."""
SETTINGS_NAME = "lakehouse-offload.conf"


def class_files() -> tuple[Path, Path]:
    """Return the paths of the class library and of its worker."""
    library, worker = CLASS_FOLDER / LIBRARY_NAME, CLASS_FOLDER / WORKER_NAME
    if not (library.is_file() and worker.is_file()):
        raise UnsupportedError(
            "this installation has no object class, because Ceph's SDK headers were missing when "
            "it was built; install rados-objclass-dev and libradospp-dev, then install "
            "lakehouse-offload again (`make setup` does both)"
        )
    return library, worker
