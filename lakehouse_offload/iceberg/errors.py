"""Errors that are ours and pyiceberg's at once, so that existing `except` clauses keep working."""

from functools import cache
from typing import Any

from lakehouse_offload.errors import OffloadError


def error_like(ours: type, theirs: type, message: str) -> OffloadError:
    """Return an error that is an instance of both classes."""
    error: OffloadError = _both(ours, theirs)(message)
    return error


@cache
def _both(ours: type, theirs: type) -> type:
    if issubclass(ours, theirs):
        return ours

    def initialise(self: OffloadError, message: str) -> None:
        self.args = (message,)

    def reduce(self: OffloadError) -> tuple[Any, ...]:
        return error_like, (ours, theirs, str(self))

    members = {
        "__module__": ours.__module__,
        "__init__": initialise,
        "__str__": Exception.__str__,
        "__repr__": Exception.__repr__,
        "__reduce__": reduce,
    }
    return type(ours.__name__, (ours, theirs), members)
