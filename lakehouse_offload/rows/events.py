"""The events of a change feed: rows with a column that says what happened to each."""

import operator
from dataclasses import astuple, dataclass

import pyarrow as pa

from lakehouse_offload.errors import InvalidInputError
from lakehouse_offload.rows.inputs import GivenRows
from lakehouse_offload.rows.version import TableVersion
from lakehouse_offload.rowstore.records import RowChange

_IS_DELETE = dict.fromkeys(["c", "r", "u", "insert", "update"], False) | {"d": True, "delete": True}


@dataclass(frozen=True)
class ApplyReport:
    """What became of some events."""

    rows_written: int = 0
    rows_deleted: int = 0
    """Whether or not the table had their rows."""
    events_skipped: int = 0
    """Those whose key has had the same event or a later one, in this call or before it."""

    @property
    def events(self) -> int:
        return self.rows_written + self.rows_deleted + self.events_skipped

    def __add__(self, other: "ApplyReport") -> "ApplyReport":
        return ApplyReport(*map(operator.add, astuple(self), astuple(other)))


class BadEventError(InvalidInputError):
    """No event of the call was applied. `position`, from 0, is that of the first bad one."""

    def __init__(self, position: int, cause: str) -> None:
        super().__init__(position, cause)
        self.position, self.cause = position, cause

    def __str__(self) -> str:
        return f"event {self.position + 1}: {self.cause}; no event was applied"


def changes_of(version: TableVersion, events: GivenRows, op: str) -> list[RowChange]:
    """Return a change for each event, in their order."""
    if not isinstance(op, str) or any(column.name == op for column in version.source.columns):
        raise InvalidInputError(f"op is {op!r}; name a column of the events that the table lacks")
    try:
        return _changes(version, events, op)
    except InvalidInputError as error:
        failure = error
    # Columns are checked whole, so the first bad event is found by halving.
    start, end = 0, len(events)
    while end - start > 1:
        middle = (start + end) // 2
        try:
            _changes(version, events[start:middle], op)
            start = middle
        except InvalidInputError:
            end = middle
    try:
        _changes(version, events[start:end], op)
    except InvalidInputError as error:
        failure = error
    raise BadEventError(start, str(failure))


def _changes(version: TableVersion, events: GivenRows, op: str) -> list[RowChange]:
    if not len(events):
        return []
    if isinstance(events, pa.Table):
        kinds = events[op].to_pylist() if op in events.column_names else [None]
    else:
        kinds = [event.get(op) for event in events]
    deleting = [_is_delete(kind, op) for kind in kinds]

    def part(is_delete: bool) -> GivenRows:
        chosen = [flag == is_delete for flag in deleting]
        if isinstance(events, pa.Table):
            return events.drop_columns(op).filter(chosen)
        kept = (event for event, is_chosen in zip(events, chosen, strict=True) if is_chosen)
        return [{name: value for name, value in event.items() if name != op} for event in kept]

    puts = iter(() if all(deleting) else version.puts(part(False)))
    deletes = iter(version.tombstones(part(True)) if any(deleting) else ())
    return [next(deletes if is_delete else puts) for is_delete in deleting]


def _is_delete(kind: object, op: str) -> bool:
    if (found := _IS_DELETE.get(kind.strip().lower()) if isinstance(kind, str) else None) is None:
        given = "missing or null" if kind is None else f"{kind!r:.40}"
        raise InvalidInputError(
            f"the column {op!r} is {given}; it must be c, r, u or d, or insert, update or delete"
        )
    return found
