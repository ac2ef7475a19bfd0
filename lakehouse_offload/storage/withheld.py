"""Keeps credentials out of pickles, which end up in task graphs, on disks and in logs."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cachetools import LRUCache

from lakehouse_offload.locks import fork_safe_lock

_originals: LRUCache[int, tuple[str, object]] = LRUCache(256)
_lock = fork_safe_lock()


@dataclass(frozen=True, repr=False)
class Withheld:
    """Stands for `value` in a pickle, without its content. This process and its forks get the
    value back; any other calls `elsewhere`, which must use that process's own credentials."""

    value: object
    elsewhere: Callable[[], object]

    def __reduce__(self) -> tuple[Any, ...]:
        with _lock:
            token, _ = _originals.setdefault(id(self.value), (uuid.uuid4().hex, self.value))
        return _restored, (id(self.value), token, self.elsewhere)


def _restored(address: int, token: str, elsewhere: Callable[[], object]) -> object:
    with _lock:
        known, value = _originals.get(address, (None, None))
    return value if known == token else elsewhere()
