"""Optional libraries, and the error that says how to install one."""

from importlib.util import find_spec

from lakehouse_offload.errors import UnsupportedError


class MissingExtraError(UnsupportedError, ImportError):
    pass


def require(module: str, extra: str) -> None:
    """Refuse to go on without a top-level module, which the named extra brings."""
    if find_spec(module) is None:
        raise MissingExtraError(
            f"{module} is not installed; run: pip install 'lakehouse-offload[{extra}]'"
        )
