"""deltalake's conventions for errors and for session settings."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from deltalake.exceptions import CommitFailedError, DeltaError

from lakehouse_offload.errors import (
    ConflictError,
    InvalidInputError,
    OffloadError,
    UnsupportedError,
    error_like,
)

# DataFusion's settings for how fast a query runs, and in how much memory.
_TUNING = re.compile(
    r"datafusion\.(optimizer\.|explain\.|runtime\.|execution\.(?!time_zone|enable_ansi_mode))"
)


def meaningful_setting(session_config: Any) -> str | None:
    """Return a key of a `session_config` that may change what a filter or a cast means."""
    settings = getattr(session_config, "options", session_config) or {}
    return next((str(key) for key in settings if not _TUNING.match(str(key))), None)


@contextmanager
def deltalake_errors() -> Iterator[None]:
    """Make each error of a write ours, and still one that code written for deltalake catches."""
    try:
        yield
    except DeltaError as error:
        if isinstance(error, OffloadError):
            raise
        # It calls every refused commit failed, whether or not another try could help.
        is_conflict = isinstance(error, CommitFailedError) and "append-only" not in str(error)
        ours: type = ConflictError if is_conflict else InvalidInputError
        if str(error).startswith("Unsupported"):
            ours = UnsupportedError
        raise error_like(ours, type(error), str(error)) from error
    except ConflictError as error:
        raise error_like(ConflictError, CommitFailedError, str(error)) from error
    except (InvalidInputError, UnsupportedError) as error:
        if type(error) not in (InvalidInputError, UnsupportedError):
            raise
        raise error_like(type(error), DeltaError, str(error)) from error
