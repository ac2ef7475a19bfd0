"""The build backend: maturin's, after building the class and its worker where Ceph's SDK is.

Run as a program, it rebuilds all native parts in place, for an editable install.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import maturin
from maturin import (  # noqa: F401 (hooks that need no change)
    build_sdist,
    get_requires_for_build_editable,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
)

WORKSPACE = Path(__file__).resolve().parent
PACKAGE = WORKSPACE.parent / "lakehouse_offload"
CLASS_FILES = PACKAGE / "ceph" / "class_files"
BUILT = WORKSPACE / os.environ.get("CARGO_TARGET_DIR", "target") / "release"
COMPILER = [os.environ.get("CXX", "c++"), "-std=c++17"]


def build_wheel(*arguments: Any, **options: Any) -> str:
    _build_class()
    return maturin.build_wheel(*arguments, **options)


def build_editable(*arguments: Any, **options: Any) -> str:
    _build_class()
    return maturin.build_editable(*arguments, **options)


def _build_class() -> None:
    if not _has_sdk():
        print("Ceph's rados/objclass.h is missing: building without the class", file=sys.stderr)
        return
    _cargo("--package", "offload-class", "--package", "offload-worker")
    library = BUILT / "libcls_lakehouse_offload.so"
    sources = [WORKSPACE / "class" / "shim.cc", BUILT / "liboffload_class.a"]
    # Only Ceph's entry points are exported, so that nothing of Rust's can clash in the OSD.
    hiding = ["-fvisibility=hidden", "-Wl,--exclude-libs,ALL", "-Wl,--gc-sections", "-s"]
    subprocess.run(
        [*COMPILER, "-O2", "-fPIC", "-shared", *hiding, *sources, "-o", library], check=True
    )
    for built in (library, BUILT / "lakehouse-offload-worker"):
        _install(built, CLASS_FILES / built.name)


def _has_sdk() -> bool:
    probe = [*COMPILER, "-E", "-x", "c++", "-include", "rados/objclass.h", os.devnull]
    return (
        bool(shutil.which(probe[0])) and subprocess.run(probe, capture_output=True).returncode == 0
    )


def _cargo(*arguments: str) -> None:
    subprocess.run(["cargo", "build", "--release", *arguments], cwd=WORKSPACE, check=True)


def _install(built: Path, destination: Path) -> None:
    """Replace by renaming: a process that has the old file mapped would crash on an overwrite."""
    destination.parent.mkdir(exist_ok=True)
    staged = destination.with_name(destination.name + ".new")
    shutil.copy2(built, staged)
    staged.replace(destination)


if __name__ == "__main__":
    _cargo("--package", "offload-python")
    _install(BUILT / "lib_native.so", PACKAGE / "_native.abi3.so")
    _build_class()
