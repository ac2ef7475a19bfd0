"""One version of a table, ready for calls by key: it encodes them, and finds committed rows."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import pyarrow as pa

from lakehouse_offload._native import MAX_ROW_BYTES
from lakehouse_offload.errors import InvalidInputError
from lakehouse_offload.formats.operations import LiveTableOperations
from lakehouse_offload.model.columns import find_column
from lakehouse_offload.model.predicate import Compare, all_of
from lakehouse_offload.model.values import to_values
from lakehouse_offload.rows.inputs import GivenRows, as_rows, key_batch, values_batch, whole_rows
from lakehouse_offload.rowstore.definition import Committed
from lakehouse_offload.rowstore.fields import key_columns, row_layout, sequence_column
from lakehouse_offload.rowstore.lineage import objects_of
from lakehouse_offload.rowstore.lookup import keyed_batches, keys_of, rows_by_key
from lakehouse_offload.rowstore.overruling import Verdicts, overruled
from lakehouse_offload.rowstore.records import Order, Record, RowChange
from lakehouse_offload.rowstore.selection import decoded_keys, decoded_rows


class TableVersion:
    def __init__(self, committed: Committed, operations: LiveTableOperations) -> None:
        self.committed = committed
        self.source, self.flushed = committed.source, committed.flushed
        if (definition := committed.definition) is None:
            why = f", because {committed.ended_by.value}" if committed.ended_by else ""
            raise InvalidInputError(
                f"{self.source.name} has no row objects{why}; call enable_rows, or run "
                "`lakehouse-offload rows enable`; `status` lists any rows that were set aside"
            )
        self.objects = objects_of(committed)
        self.key = key_columns(definition, self.source)
        self.sequence = sequence_column(definition, self.source)
        self._input_columns = operations.input_columns(self.source)
        self._key_layout = row_layout(self.key)
        self._row_layout = row_layout(self.source.columns)

    @cached_property
    def verdicts(self) -> Verdicts:
        return overruled(self.committed)

    def encoded_keys(self, keys: GivenRows) -> list[bytes]:
        return self._key_layout.encode_keys(key_batch(keys, self.key))

    def shown(self, key: bytes) -> dict[str, Any]:
        return {
            c.name: v[0].as_py()
            for c, v in zip(self.key, decoded_keys(self.key, [key]).columns, strict=True)
        }

    def decoded(self, rows: Sequence[bytes]) -> pa.RecordBatch:
        return decoded_rows(self._row_layout, rows)

    def puts(self, rows: GivenRows) -> list[RowChange]:
        """Return a change for each whole row."""
        changes: list[RowChange] = []
        for batch in whole_rows(rows, self._input_columns, self.key):
            keys, values = self._key_layout.encode_keys(batch), self._row_layout.encode_rows(batch)
            changes += map(RowChange, keys, values, self._sequences(batch))
        return _sized(changes)

    def tombstones(self, rows: GivenRows) -> list[RowChange]:
        """Return a delete for each row, of which only the key and the sequence count."""
        columns = [*self.key, *filter(None, [self.sequence])]
        names = {column.name for column in columns}
        if isinstance(rows, pa.Table):
            rows = rows.select([name for name in rows.column_names if name in names])
        else:
            rows = [{name: row[name] for name in names & row.keys()} for row in rows]
        changes = []
        for batch in whole_rows(rows, columns, self.key):
            pairs = zip(self._key_layout.encode_keys(batch), self._sequences(batch), strict=True)
            changes += [RowChange(key, None, sequence) for key, sequence in pairs]
        return _sized(changes)

    def patches(self, keys: GivenRows, changes: Any) -> list[list[RowChange]]:
        """Return turns to store in order, each with at most one change for a key.

        With no `changes`, the keys bring theirs.
        """
        names = [column.name for column in self.key]
        if changes is None and isinstance(keys, pa.Table):
            keys, changes = keys.select([n for n in keys.column_names if n in names]), keys
        elif changes is None:
            keys, changes = [{n: row[n] for n in names if n in row} for row in keys], keys
        encoded = self.encoded_keys(keys)
        if not isinstance(changes, Mapping | list | tuple) and not hasattr(
            changes, "__arrow_c_stream__"
        ):
            raise InvalidInputError(
                f"give values as a dict by column, not a {type(changes).__name__}"
            )
        rows = [changes] * len(encoded) if isinstance(changes, Mapping) else as_rows(changes)
        if len(rows) != len(encoded):
            raise InvalidInputError(f"there are {len(encoded)} keys, and changes for {len(rows)}")
        return [self._patches(*turn) for turn in self._turns(encoded, rows)]

    def current_rows(
        self, keys: Sequence[bytes], records: Mapping[bytes, Record]
    ) -> dict[bytes, bytes]:
        """Return the rows that distinct keys have, given their records. Those must have been read
        before this version was loaded, so that it holds whatever the objects had dropped."""
        rows: dict[bytes, bytes] = {}
        pending = self.pending(records)
        absent = [key for key in keys if key not in pending]
        verdicts = self.verdicts if pending else {}
        for key, record in pending.items():
            if key in verdicts and (lost := verdicts[key]).written_ms == record.written_ms:
                rows.update((key, row) for row in lost.rows[:1])
            elif record.values is not None:
                rows[key] = record.values
        if absent:
            predicate, limit = (
                keys_of(self.key, absent).predicate(),
                1 if len(absent) == 1 else None,
            )
            found = rows_by_key(self.source, self.key, predicate, limit)
            rows.update((key, several[0]) for key, several in found.items())
        return rows

    def pending(self, records: Mapping[bytes, Record]) -> dict[bytes, Record]:
        found = {key: record for key, record in records.items() if record.epoch > self.flushed}
        for restore in self.committed.restores:
            found = {k: r for k, r in found.items() if not restore.undoes(r.written_ms, r.header)}
        return found

    def beating_committed(self, changes: list[RowChange], order: Order) -> list[RowChange]:
        """Leave out the changes that lose to their key's committed row, by its sequence.

        A delete that has no sequence takes that row's, so that the row's own event cannot undo it.
        """
        if self.sequence is None:
            return changes
        if not (asked := [c for c in changes if c.sequence is not None or c.values is None]):
            return changes
        tests = [keys_of(self.key, (change.key for change in asked)).predicate()]
        if order != "Always":
            # Statistics then rule out every file, as long as events come in their order.
            lowest = min(change.sequence or 0 for change in asked)
            tests.append(Compare((self.sequence.name,), ">=", lowest))
        highest: dict[bytes, int] = {}
        columns = [*self.key, self.sequence]
        for keys, batch in keyed_batches(self.source, self.key, columns, all_of(tests)):
            for key, sequence in zip(keys, to_values(batch.column(len(self.key))), strict=True):
                if isinstance(sequence, int):
                    highest[key] = max(sequence, highest.get(key, sequence))
        if order == "Always":
            return [change._replace(sequence=highest.get(change.key)) for change in changes]

        def wins(change: RowChange) -> bool:
            if change.sequence is None or (last := highest.get(change.key)) is None:
                return True
            wins_ties = order == "NotOlder" or change.values is None
            return change.sequence > last or (change.sequence == last and wins_ties)

        return list(filter(wins, changes))

    def _sequences(self, batch: pa.RecordBatch) -> Sequence[Any]:
        if self.sequence is None:
            return [None] * batch.num_rows
        if (values := batch[self.sequence.name]).null_count:
            raise InvalidInputError(
                f"the sequence column {self.sequence.name!r} is missing or holds nulls"
            )
        return to_values(values)

    def _turns(self, keys: list[bytes], rows: GivenRows) -> list[tuple[list[bytes], GivenRows]]:
        """Keep a key's dicts apart where each may win or lose by its own sequence."""
        column = self.sequence
        if not column or isinstance(rows, pa.Table) or all(column.name not in row for row in rows):
            return [(keys, rows)]
        turns: dict[int, dict[bytes, Mapping[str, Any]]] = defaultdict(dict)
        seen: Counter[bytes] = Counter()
        for key, row in zip(keys, rows, strict=True):
            turns[seen[key]][key] = row
            seen[key] += 1
        return [(list(turn), list(turn.values())) for turn in turns.values()]

    def _patches(self, keys: Sequence[bytes], rows: GivenRows) -> list[RowChange]:
        patches: list[RowChange] = []
        for own, batch in self._changed_values(keys, rows):
            self._require_same_keys(own, batch)
            has_sequence = self.sequence and self.sequence.name in batch.schema.names
            sequences = self._sequences(batch) if has_sequence else [None] * len(own)
            values = self._row_layout.encode_rows(batch)
            patches += map(RowChange, own, values, sequences, [True] * len(own))
        return winners(_sized(patches))

    def _changed_values(
        self, keys: Sequence[bytes], rows: GivenRows
    ) -> Iterable[tuple[Sequence[bytes], pa.RecordBatch]]:
        """Yield the rows that change the same columns together, with their keys."""
        columns = self.source.columns
        if isinstance(rows, pa.Table):
            named, start = [find_column(columns, (name,)) for name in rows.column_names], 0
            for batch in whole_rows(rows, named, ()):
                yield keys[start : (start := start + batch.num_rows)], batch
            return
        merged = dict(zip(keys, rows, strict=True))
        if len(merged) < len(keys):
            merged = {key: {} for key in keys}
            for key, row in zip(keys, rows, strict=True):
                merged[key] = {**merged[key], **row}
        alike = defaultdict(list)
        for key, row in merged.items():
            alike[tuple(row)].append(key)
        for names, own in alike.items():
            yield own, values_batch([merged[key] for key in own], columns, names)

    def _require_same_keys(self, keys: Sequence[bytes], changes: pa.RecordBatch) -> None:
        if not (names := changes.schema.names):
            raise InvalidInputError("there is nothing to change; give a dict of new values")
        for column in (column for column in self.key if column.name in names):
            if to_values(changes[column.name]) != to_values(
                decoded_keys(self.key, keys)[column.name]
            ):
                raise InvalidInputError(
                    f"the key column {column.name!r} cannot change; upsert the new row and delete "
                    "the old"
                )


def winners(changes: Sequence[RowChange]) -> list[RowChange]:
    """Keep one change for each key: that of the highest sequence, and of equals the last.

    At equal sequences a delete wins, since a feed may give it the sequence of the row it deletes.
    """
    kept: dict[bytes, RowChange] = {}
    for change in changes:
        last = kept.get(change.key)
        if (
            last is None
            or last.sequence is None
            or change.sequence is None
            or (change.sequence, change.values is None) >= (last.sequence, last.values is None)
        ):
            kept[change.key] = change
    return list(kept.values())


def _sized(changes: list[RowChange]) -> list[RowChange]:
    for position, change in enumerate(changes):
        if (size := change.size_bytes) > MAX_ROW_BYTES:
            row = f"row {position + 1}" if len(changes) > 1 else "the row"
            raise InvalidInputError(f"{row} takes {size:,} bytes; the limit is {MAX_ROW_BYTES:,}")
    return changes
