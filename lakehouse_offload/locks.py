"""Locks for what a whole process shares."""

import os
import threading
from contextlib import AbstractContextManager


def fork_safe_lock() -> AbstractContextManager[bool]:
    """Return a lock that no other thread holds at a fork, so that a child can take it. It is
    re-entrant, because the collector may finish an abandoned scan on a thread that holds it."""
    lock = threading.RLock()
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )
    return lock
