"""Ties pending rows to the table that they were written to.

A replace or a restore keeps a table's id and may keep its properties, so only its history shows
one. A small object beside the row objects names the last commit that was checked. Whoever first
sees a later commit reads the history between the two, and moves that mark or sets the rows aside.
"""

import json
import shlex
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace

from cachetools import LRUCache

from lakehouse_offload._native import RowWrite
from lakehouse_offload.errors import (
    ConflictError,
    OffloadError,
    OffloadWarning,
    UnreadableError,
    UnsupportedError,
)
from lakehouse_offload.locks import fork_safe_lock
from lakehouse_offload.rowstore.definition import Break, Committed, Position
from lakehouse_offload.rowstore.fields import KeyChangedError, key_columns, row_schema
from lakehouse_offload.rowstore.objects import RowObjects
from lakehouse_offload.rowstore.selection import Selection
from lakehouse_offload.rowstore.served import ServedRowObjects

_FORMAT_VERSION = 1
_lock = fork_safe_lock()
_verdicts: LRUCache[tuple[str, Position], Break | None] = LRUCache(4096)


class UndecidedRowsError(ConflictError):
    """Only the user can say whether pending rows belong to this table."""


@dataclass(frozen=True)
class Lineage:
    """What is stored beside one generation of row objects."""

    position: Position
    checked_ms: int
    columns: str
    """The rows' Arrow schema, in hexadecimal, so that they can be exported without their table."""
    key: str
    ended_by: Break | None = None


def read_lineage(objects: RowObjects) -> Lineage | None:
    """None for rows of the first release that no later one has looked at."""
    entries = objects.read_history()
    if "checked" not in entries:
        return None
    fields = json.loads(entries["checked"])
    if (version := fields.pop("format_version")) != _FORMAT_VERSION:
        raise UnsupportedError(
            f"the history of the rows of {objects.table_name} has format version {version}; "
            "upgrade lakehouse-offload"
        )
    ended_by = Break(entries["ended"].decode()) if "ended" in entries else None
    return Lineage(**{**fields, "position": tuple(fields["position"]), "ended_by": ended_by})


def verified(
    committed: Committed, reload: Callable[[], Committed], *, to_write: bool = False
) -> Committed:
    """Return the commit, without its row objects if they were set aside.

    A commit is checked once. `reload` gives the table's latest.
    """
    if committed.inherited:
        _check_original(committed)
    if committed.definition is None or committed.history is None:
        return committed
    key = committed.definition.generation, committed.history.position
    with _lock:
        is_known, ended_by = key in _verdicts, _verdicts.get(key)
    if not is_known:
        ended_by, is_final = _check(committed, reload, to_write)
        if is_final:
            with _lock:
                _verdicts[key] = ended_by
    return replace(committed, definition=None, ended_by=ended_by) if ended_by else committed


def accept(committed: Committed, earlier: Lineage | None = None) -> None:
    """Record that the pending rows belong to the table as this commit has it."""
    assert committed.history
    objects = objects_of(committed)
    columns = row_schema(committed.source.columns).hex()
    try:
        key = row_schema(key_columns(objects.definition, committed.source)).hex()
    except KeyChangedError:
        columns, key = (earlier.columns, earlier.key) if earlier else ("", "")
    fields = asdict(Lineage(committed.history.position, time.time_ns() // 10**6, columns, key))
    del fields["ended_by"]
    text = json.dumps({"format_version": _FORMAT_VERSION, **fields})
    objects.write_history("checked", text)


def set_aside(objects: RowObjects, cause: Break) -> None:
    """Make writes to these objects fail, and keep them out of every later commit's scans."""
    objects.write_all(RowWrite.close())
    objects.write_history("ended", cause.value)


def objects_of(committed: Committed) -> RowObjects:
    definition = committed.definition or committed.inherited
    assert definition
    source = committed.source
    if source.settings.servers and not source.settings.ceph_conf:
        return ServedRowObjects(definition, source)
    return RowObjects(definition, source.settings, source.name)


def _check(
    committed: Committed, reload: Callable[[], Committed], to_write: bool
) -> tuple[Break | None, bool]:
    """Return what ended the rows, if anything did, and whether that answer can change no more."""
    assert committed.history
    objects, position = objects_of(committed), committed.history.position
    known = read_lineage(objects)
    if known is None:
        objects.find(0)  # Rows that were disabled get no history.
    elif known.ended_by or position == known.position:
        return known.ended_by, True
    elif committed.history.break_since(known.position, known.checked_ms):
        # A handle that is behind the mark cannot judge; the latest commit can.
        latest = reload()
        if latest.definition == committed.definition:
            return _settle(latest, known, to_write)
        return None, False
    if known is None or position[0] >= known.position[0]:
        with suppress(UnreadableError):  # A user who may only read checks again next time.
            accept(committed, known)
    return None, True


def _settle(latest: Committed, known: Lineage, to_write: bool) -> tuple[Break | None, bool]:
    assert latest.history
    objects = objects_of(latest)
    if (found := latest.history.break_since(known.position, known.checked_ms)) is None:
        return None, True
    cause, restored_to_ms = found
    written = max((seconds for _, seconds in objects.usage()), default=0)
    # Even with nothing pending, a handle on a replaced table may be about to write its old rows.
    if cause == Break.REPLACED or (
        restored_to_ms // 1000 <= written and Selection(objects, latest.flushed).key_count
    ):
        # The pending rows may have been written after another process accepted this commit.
        if (now := read_lineage(objects)) and now.position != known.position:
            return _check(latest, lambda: latest, to_write)
        if cause == Break.UNKNOWN:
            raise _undecided(latest, "has lost the history that would show if it was replaced")
        with suppress(OffloadError):
            set_aside(objects, cause)
        return cause, False
    try:
        accept(latest, known)
    except UnreadableError as error:
        # Unrecorded, the break would be held against rows that are written after it.
        if to_write:
            raise UnreadableError(
                f"{objects.table_name} was restored or has lost history; run `lakehouse-offload "
                f"status` on it as a Ceph user who may enable rows ({error})"
            ) from error
        return None, False
    return None, True


def _check_original(committed: Committed) -> None:
    """A copy of a table has none of its pending rows, which must not go unnoticed."""
    assert committed.inherited
    name, origin = committed.source.name, f"was copied from {committed.inherited.places[0]}"
    objects = objects_of(committed)
    try:
        if not objects.usage() or ((known := read_lineage(objects)) and known.ended_by):
            return
        if not Selection(objects, committed.flushed).key_count:
            return
        lacks = "lacks the rows that are pending there"
        if not committed.original_remains:
            raise _undecided(committed, f"{origin}, where no table can be found now")
    except UnreadableError as error:  # A copy must stay readable far from the cluster.
        lacks = f"may lack rows that are pending there ({error})"
    remedy = f"`lakehouse-offload rows resolve {shlex.quote(name)} --set-aside` accepts that"
    warnings.warn(f"{name} {origin}, and {lacks}; {remedy}", OffloadWarning, stacklevel=2)


def _undecided(committed: Committed, why: str) -> UndecidedRowsError:
    name = committed.source.name
    return UndecidedRowsError(
        f"{name} {why}, and it has pending rows; run `lakehouse-offload rows resolve "
        f"{shlex.quote(name)}` with --keep or --set-aside, or call lo.resolve_rows(table, keep=...)"
    )
