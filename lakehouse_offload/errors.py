"""The errors and the warning that this package raises."""

import re
from functools import cache
from typing import Any

_COLOUR_CODES = re.compile(r"\x1b\[[0-9;]*m")


class OffloadError(Exception):
    """Base of every error that this package raises."""

    def __str__(self) -> str:
        # Many of our messages quote deltalake's, which are coloured.
        return _COLOUR_CODES.sub("", Exception.__str__(self))


class InvalidInputError(OffloadError, ValueError):
    """The caller named something that does not exist, or wrote something malformed."""


class UnsupportedError(OffloadError):
    """The table or the request needs a feature that is not implemented, or is past a limit."""


class UnreadableError(OffloadError):
    """A file that the table needs is missing, forbidden or damaged."""


class OutOfRangeError(OffloadError, OverflowError):
    """A computed value does not fit its type."""


class ConflictError(OffloadError):
    """Another writer changed the table first. Nothing was committed; try again."""


class UnknownOutcomeError(OffloadError):
    """A change was sent, and may or may not take effect. Look before repeating it."""


class NotOffloadableError(OffloadError):
    """Storage cannot do this work. A scan falls back to the client unless its mode is `always`."""

    def __init__(self, reason: str, remedy: str = "") -> None:
        """Keep `reason` free of file names: profiles count row groups by it."""
        super().__init__(reason, remedy)
        self.reason = reason
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.reason}; {self.remedy}" if self.remedy else self.reason


class NotOnCephError(NotOffloadableError):
    """The data lies outside Ceph, so reading it in the client is expected and not warned about."""


class OffloadWarning(UserWarning):
    """A scan on Ceph gave the right rows, but without the help of the OSDs."""


def error_like(ours: type, theirs: type, message: str) -> OffloadError:
    """Return an error that is an instance of both classes, so that an `except` clause written
    for the host library catches it."""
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
        "__str__": OffloadError.__str__,
        "__repr__": Exception.__repr__,
        "__reduce__": reduce,
    }
    return type(ours.__name__, (ours, theirs), members)
