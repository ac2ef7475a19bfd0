"""Optional libraries, and the error that says how to install one."""

from functools import cache
from importlib.metadata import version
from importlib.util import find_spec

from lakehouse_offload.errors import UnsupportedError

# Their plans and expressions are read in these releases' forms. Neither is built for Python 3.10.
_OLDEST = {"duckdb": (2, 0), "polars": (2, 2)}


class MissingExtraError(UnsupportedError, ImportError):
    pass


def require(module: str, extra: str) -> None:
    """Refuse to go on without a top-level module, which the named extra brings."""
    fix = f"run: pip install 'lakehouse-offload[{extra}]'"
    if oldest := _OLDEST.get(module):
        fix = f"with Python 3.11 or later, {fix}"
    if find_spec(module) is None:
        raise MissingExtraError(f"{module} is not installed; {fix}")
    if oldest and release_of(module) < oldest:
        raise MissingExtraError(f"{module} {version(module)} is too old; {fix}")


@cache
def release_of(library: str) -> tuple[int, ...]:
    return tuple(map(int, version(library).split(".")[:2]))
