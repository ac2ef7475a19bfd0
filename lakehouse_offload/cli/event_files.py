"""Reads a change feed's events from Parquet or JSON Lines, plain or in Debezium's envelope."""

import io
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from lakehouse_offload.cli.debezium import Envelopes, is_envelope
from lakehouse_offload.cli.row_text import from_json
from lakehouse_offload.errors import InvalidInputError
from lakehouse_offload.rows.inputs import GivenRows

_BATCH_EVENTS = 10_000
_BATCH_BYTES = 32 << 20


class BadLineError(InvalidInputError):
    def __init__(self, unit: str, number: int, cause: str) -> None:
        super().__init__(f"{unit} {number:,}: {cause}")


@dataclass(frozen=True)
class Events:
    rows: GivenRows
    numbers: Sequence[int]
    """For each event, its line or row in the file, from 1."""
    unit: str


@dataclass(frozen=True)
class EventReader:
    op: str
    envelopes: Envelopes

    def read(self, name: str) -> Iterator[Events]:
        """Read a file, or for `-` the standard input. What comes before a bad line is yielded."""
        try:
            is_file = name != "-"
            with open(os.path.expanduser(name) if is_file else 0, "rb", closefd=is_file) as file:
                if (start := file.peek(4)[:4]) == b"PAR1":
                    yield from self._parquet(file if file.seekable() else io.BytesIO(file.read()))
                    return
                with io.TextIOWrapper(file, json.detect_encoding(start), "surrogateescape") as text:
                    yield from self._batched(_json_lines(text), "line")
        except (OSError, UnicodeError, pa.ArrowException) as error:
            cause = getattr(error, "strerror", None) or error
            raise InvalidInputError(f"cannot read {name}: {cause}") from error

    def _parquet(self, file: BinaryIO) -> Iterator[Events]:
        first = 1
        for batch in pq.ParquetFile(file).iter_batches(_BATCH_EVENTS):
            numbers = range(first, first := first + batch.num_rows)
            if self._is_envelope(batch.schema.names):
                items = zip(numbers, batch.to_pylist(), [0] * len(numbers), strict=True)
                yield from self._batched(items, "row")
            else:
                yield Events(pa.table(batch), numbers, "row")

    def _batched(self, items: Iterable[tuple[int, Any, int]], unit: str) -> Iterator[Events]:
        """`items` are each one's number, content and size."""
        rows: list[dict[str, Any]] = []
        numbers, held = [], 0
        try:
            for number, item, size in items:
                try:
                    events = self._events_in(item)
                except InvalidInputError as error:
                    raise BadLineError(unit, number, str(error)) from error
                rows += events
                numbers += [number] * len(events)
                if len(rows) >= _BATCH_EVENTS or (held := held + size) >= _BATCH_BYTES:
                    yield Events(rows, numbers, unit)
                    rows, numbers, held = [], [], 0
        except BadLineError:
            yield Events(rows, numbers, unit)
            raise
        yield Events(rows, numbers, unit)

    def _events_in(self, item: Any) -> list[dict[str, Any]]:
        if item is None:  # Kafka's tombstone, which follows a delete.
            return []
        if not isinstance(item, dict):
            raise InvalidInputError("an event is a JSON object, and each has a line of its own")
        if self._is_envelope(item):
            return [{**row, self.op: op} for op, row in self.envelopes.events_in(item)]
        columns = self.envelopes.columns
        return [{n: from_json(v, columns[n]) if n in columns else v for n, v in item.items()}]

    def _is_envelope(self, names: Iterable[str]) -> bool:
        return is_envelope(set(names) - self.envelopes.columns.keys(), set(names))


def _json_lines(text: Iterable[str]) -> Iterator[tuple[int, Any, int]]:
    decode = json.JSONDecoder(parse_float=Decimal).decode
    for number, line in enumerate(text, 1):
        if line := line.rstrip().lstrip("\ufeff"):  # Files that were joined have several marks.
            try:
                item = decode(line)
            except (ValueError, RecursionError) as error:
                where = str(error)
                if isinstance(error, json.JSONDecodeError):
                    where = f"column {error.colno}: {error.msg}"
                cause = f"{where}; each line must be one whole JSON object"
                raise BadLineError("line", number, cause) from error
            yield number, item, len(line)
