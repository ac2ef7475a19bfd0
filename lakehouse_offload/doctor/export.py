"""Writes out what an OSD host needs, with the steps that install it."""

import platform
import re
from pathlib import Path

from lakehouse_offload import _native
from lakehouse_offload.ceph.class_install import SETTINGS_NAME, class_files
from lakehouse_offload.writing.output_store import UnwritableError

_TEMPLATES = Path(__file__).with_name("templates")
_STEPS_NAME = "INSTALL.md"


def export_class(directory: Path) -> Path:
    """Fill `directory` and return the path of the steps. Settings that are there are kept."""
    programs = {path.name: path.read_bytes() for path in class_files()}
    facts = {
        "protocol": _native.PROTOCOL_VERSION,
        "machine": platform.machine(),
        "glibc": _oldest_glibc(b"".join(programs.values())),
    }
    directory = directory.expanduser()
    try:
        directory.mkdir(parents=True, exist_ok=True)
        for name, content in programs.items():
            _replace(directory / name, content, 0o755)
        for template in _TEMPLATES.iterdir():
            target = directory / template.name
            if not (template.name == SETTINGS_NAME and target.exists()):
                _replace(target, template.read_text().format_map(facts).encode(), 0o644)
    except OSError as error:
        raise UnwritableError(f"cannot write to {directory}: {error.strerror}") from error
    return directory / _STEPS_NAME


def _oldest_glibc(programs: bytes) -> str:
    """A program names each version of glibc that it takes a symbol from."""
    minors = re.findall(rb"\0GLIBC_2\.(\d+)", programs)
    return f"2.{max(map(int, minors))}"


def _replace(target: Path, content: bytes, mode: int) -> None:
    """By renaming: an OSD that has the old file mapped would crash on an overwrite."""
    draft = target.with_name(f".{target.name}.new")
    try:
        draft.write_bytes(content)
        draft.chmod(mode)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
