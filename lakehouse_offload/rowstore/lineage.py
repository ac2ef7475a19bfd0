"""Ties pending rows to the table that they were written to.

A replace or a restore keeps a table's id and may keep its properties, so only its history shows
one. A small object beside the row objects names the last commit that was checked. Whoever first
sees a later commit reads the history between the two, and moves that mark or sets rows aside.

A replace sets all of them aside where they are. A restore moves only the records that it undid, to
objects of their own.
"""

import json
import shlex
import time
import uuid
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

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
from lakehouse_offload.rowstore.definition import Break, Committed, Position, Restore
from lakehouse_offload.rowstore.fields import KeyChangedError, key_columns, row_schema
from lakehouse_offload.rowstore.objects import RowObjects
from lakehouse_offload.rowstore.records import RowChange
from lakehouse_offload.rowstore.selection import Selection
from lakehouse_offload.rowstore.served import ServedRowObjects
from lakehouse_offload.storage.s3_access import is_s3

_FORMAT_VERSION = 1
_UNDONE_PREFIX = "undone."
_lock = fork_safe_lock()
_verdicts: LRUCache[tuple[str, Position], Break | None] = LRUCache(4096)

_Finding = tuple[Break | list[Restore] | None, bool]
"""What ended the rows, or the restores that are still to be applied; and whether that is final."""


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
    if (fields := history_entry(objects, entries, "checked")) is None:
        return None
    ended_by = Break(entries["ended"]) if "ended" in entries else None
    return Lineage(**{**fields, "position": tuple(fields["position"]), "ended_by": ended_by})


def history_entry(
    objects: RowObjects, entries: Mapping[str, str], name: str
) -> dict[str, Any] | None:
    if name not in entries:
        return None
    fields: dict[str, Any] = json.loads(entries[name])
    if (version := fields.pop("format_version")) != _FORMAT_VERSION:
        raise UnsupportedError(
            f"the history of the rows of {objects.table_name} has format version {version}; "
            "upgrade lakehouse-offload"
        )
    return fields


def write_entry(objects: RowObjects, name: str, fields: Mapping[str, Any]) -> None:
    objects.write_history(name, json.dumps({"format_version": _FORMAT_VERSION, **fields}))


def verified(committed: Committed, reload: Callable[[], Committed]) -> Committed:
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
        found, is_final = _check(committed, reload)
        if isinstance(found, list):
            return replace(committed, restores=tuple(found))
        ended_by = found
        if is_final:
            with _lock:
                _verdicts[key] = ended_by
    return replace(committed, definition=None, ended_by=ended_by) if ended_by else committed


def doubt(objects: RowObjects) -> None:
    """Have `verified` look again. A user can set rows aside without any commit to their table."""
    with _lock:
        for key in [key for key in _verdicts if key[0] == objects.definition.generation]:
            del _verdicts[key]


def accept(committed: Committed, earlier: Lineage | None = None) -> None:
    """Record that the pending rows belong to the table as this commit has it."""
    _mark(objects_of(committed), committed, earlier)


def set_aside(objects: RowObjects, cause: Break) -> None:
    """Make writes to these objects fail, and keep them out of every later commit's scans."""
    objects.write_all(RowWrite.close())
    objects.write_history("ended", cause.value)
    doubt(objects)


def undo(committed: Committed) -> None:
    """Move out the records that the commit's `restores` undid. This comes before any write.

    Any number of processes may do so at once, and one may be killed at any point.
    """
    for restore in committed.restores:
        objects = objects_of(committed)
        epoch = max(header.open for header in objects.each(objects.header))
        # A record that changes from here on leaves this epoch, and so is not dropped uncopied.
        objects.write_all(RowWrite.advance(epoch + 1))
        keys = Selection(objects, committed.flushed, itemised=True).undone_keys([restore])
        copies = [
            RowChange(key, record.values)
            for key, record in objects.records(list(keys)).items()
            if record.epoch <= epoch
        ]
        if copies:
            generation = uuid.uuid5(uuid.UUID(objects.definition.generation), str(restore.at_ms))
            aside = _with_generation(objects, generation.hex)
            objects.write_history(f"{_UNDONE_PREFIX}{generation.hex}", "")
            aside.write_all(RowWrite.create())
            _mark(aside, committed, read_lineage(objects))
            aside.write_history("ended", Break.RESTORED.value)
            if refused := aside.put(copies):
                raise OffloadError(f"cannot set rows aside: {set(refused.values())}")
        objects.write_all(RowWrite.undo(*restore.undone_span, epoch))


def undone_rows(objects: RowObjects) -> Iterator[RowObjects]:
    """Yield the objects to which `undo` has moved records of these, unless they were discarded."""
    for name in objects.read_history():
        if name.startswith(_UNDONE_PREFIX):
            aside = _with_generation(objects, name.removeprefix(_UNDONE_PREFIX))
            if aside.usage():
                yield aside


def objects_of(committed: Committed) -> RowObjects:
    definition = committed.definition or committed.inherited
    assert definition
    source = committed.source
    if source.settings.servers and not source.settings.ceph_conf and is_s3(source.root):
        return ServedRowObjects(definition, source)
    return RowObjects(definition, source.settings, source.name)


def _with_generation(objects: RowObjects, generation: str) -> RowObjects:
    definition = replace(objects.definition, generation=generation)
    return RowObjects(definition, objects.settings, objects.table_name)


def _mark(objects: RowObjects, committed: Committed, earlier: Lineage | None) -> None:
    assert committed.history
    columns = row_schema(committed.source.columns).hex()
    try:
        key = row_schema(key_columns(objects.definition, committed.source)).hex()
    except KeyChangedError:
        columns, key = (earlier.columns, earlier.key) if earlier else ("", "")
    fields = asdict(Lineage(committed.history.position, time.time_ns() // 10**6, columns, key))
    del fields["ended_by"]
    write_entry(objects, "checked", fields)


def _check(committed: Committed, reload: Callable[[], Committed]) -> _Finding:
    assert committed.history
    objects, position = objects_of(committed), committed.history.position
    known = read_lineage(objects)
    if known and (known.ended_by or position == known.position):
        return known.ended_by, True
    if known and committed.history.break_since(known.position, known.checked_ms):
        # A handle that is behind the mark cannot judge; the latest commit can.
        latest = reload()
        if latest.definition == committed.definition:
            return _settle(latest, known)
        return None, False
    if known is None or position[0] >= known.position[0]:
        with suppress(OffloadError):  # A user who may only read leaves this to the next.
            if known is None:  # This write migrates objects of version 1, and changes no other.
                objects.write_all(RowWrite.advance(0))
            accept(committed, known)
    return None, True


def _settle(latest: Committed, known: Lineage) -> _Finding:
    assert latest.history
    objects = objects_of(latest)
    if not (found := latest.history.break_since(known.position, known.checked_ms)):
        return None, True
    if isinstance(found, list):
        try:
            undo(replace(latest, restores=tuple(found)))
            accept(latest, known)
        except UnreadableError:  # A user who may only read passes over those records.
            return found, False
        return None, True
    # Even with nothing pending, a handle on a replaced table may be about to write its old rows.
    if found == Break.REPLACED or Selection(objects, latest.flushed).key_count:
        # The pending rows may have been written after another process accepted this commit.
        if (now := read_lineage(objects)) and now.position != known.position:
            return _check(latest, lambda: latest)
        if found == Break.UNKNOWN:
            raise undecided(latest, "has lost the history that would show if it was replaced")
        with suppress(OffloadError):
            set_aside(objects, found)
        return found, False
    with suppress(UnreadableError):
        accept(latest, known)
        return None, True
    return None, False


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
            raise undecided(committed, f"{origin}, where no table can be found now")
    except UnreadableError as error:  # A copy must stay readable far from the cluster.
        lacks = f"may lack rows that are pending there ({error})"
    remedy = f"`lakehouse-offload rows resolve {shlex.quote(name)} --set-aside` accepts that"
    warnings.warn(f"{name} {origin}, and {lacks}; {remedy}", OffloadWarning, stacklevel=2)


def undecided(committed: Committed, why: str) -> UndecidedRowsError:
    name = committed.source.name
    doubt(objects_of(committed))
    return UndecidedRowsError(
        f"{name} {why}, and it has pending rows; run `lakehouse-offload rows resolve "
        f"{shlex.quote(name)}` with --keep or --set-aside, or call lo.resolve_rows(table, keep=...)"
    )
