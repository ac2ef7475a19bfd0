"""A stable sort of any number of rows in bounded memory, by merging runs from temporary files."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc

from lakehouse_offload.errors import OffloadError
from lakehouse_offload.model.columns import Path

RUN_BYTES = 96 << 20
_FAN_IN = 32
_STRIDE = 256


@dataclass(frozen=True)
class SortKey:
    """In either direction NaN follows the numbers, and null follows NaN."""

    path: Path
    descending: bool = False


def sorted_batches(
    batches: Iterable[pa.RecordBatch], keys: Sequence[SortKey], run_bytes: int = RUN_BYTES
) -> Iterator[pa.RecordBatch]:
    """Yield the rows in order, holding about twice `run_bytes`. All batches have one schema."""
    with ExitStack() as files:
        sorter = _Sorter(keys, run_bytes // _FAN_IN, files)
        held: list[pa.RecordBatch] = []
        held_bytes = 0
        for batch in batches:
            if held_bytes >= run_bytes:
                sorter.spill(sorter.drain(held))
                held_bytes = 0
            if batch.num_rows:
                held.append(batch)
                held_bytes += batch.nbytes
        if sorter.runs:
            if held:
                sorter.spill(sorter.drain(held))
            yield from sorter.merged([file for _, file in sorter.runs])
        elif held:
            yield from sorter.drain(held)


def values_at(batch: pa.RecordBatch, path: Path) -> pa.Array:
    """Return a column or struct field, in a type that pyarrow can sort and hash."""
    array = batch.column(path[0])
    for name in path[1:]:
        array = pc.struct_field(array, [name])
    return array.storage if isinstance(array, pa.ExtensionArray) else array


class _Sorter:
    def __init__(self, keys: Sequence[SortKey], batch_bytes: int, files: ExitStack) -> None:
        self.runs: list[tuple[int, IO[bytes]]] = []
        """Oldest first, each with the number of merges that it has been through."""
        self._keys = keys
        self._batch_bytes = batch_bytes
        self._files = files

    def drain(self, held: list[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Empty `held` and yield its rows in order."""
        rows = pa.concat_batches(held)
        held.clear()
        return self._taken(rows, self._order(rows))

    def spill(self, batches: Iterator[pa.RecordBatch], level: int = 0) -> None:
        first = next(batches)
        options = pa.ipc.IpcWriteOptions(compression="lz4")
        try:
            # The file has no name, so even a killed process leaves nothing behind.
            file = self._files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            with pa.ipc.new_stream(file, first.schema, options=options) as stream:
                stream.write_batch(first)
                for batch in batches:
                    stream.write_batch(batch)
            file.seek(0)
        except OSError as error:
            raise OffloadError(
                f"cannot sort in {tempfile.gettempdir()}: {error}; "
                "set TMPDIR to a folder with room for one partition"
            ) from error
        self.runs.append((level, file))
        peers = [peer for peer_level, peer in self.runs if peer_level == level]
        if len(peers) == _FAN_IN:
            del self.runs[-_FAN_IN:]
            self.spill(self.merged(peers), level + 1)

    def merged(self, files: Sequence[IO[bytes]]) -> Iterator[pa.RecordBatch]:
        readers = [iter(pa.ipc.open_stream(file)) for file in files]
        heads = {run: next(reader) for run, reader in enumerate(readers)}
        while heads:
            # No unread row precedes the head that ends first, so all rows up to its end are ready.
            ends = pa.concat_batches([head.slice(head.num_rows - 1) for head in heads.values()])
            leader = list(heads)[self._order(ends)[0].as_py()]
            limit = heads[leader].slice(heads[leader].num_rows - 1)
            ready = []
            for run, head in list(heads.items()):
                count = self._rows_before(head, limit, ties=run <= leader)
                ready.append(head.slice(0, count))
                rest = head.slice(count) if count < head.num_rows else next(readers[run], None)
                if rest is None:
                    del heads[run]
                else:
                    heads[run] = rest
            yield from self.drain(ready)
        for file in files:
            file.close()

    def _rows_before(self, rows: pa.RecordBatch, limit: pa.RecordBatch, ties: bool) -> int:
        """Count the sorted `rows` that precede the one row of `limit`, and with `ties` equal it."""
        keys, limit_keys = self._key_batch(rows), self._key_batch(limit)

        def precede(picked: pa.RecordBatch) -> int:
            both = pa.concat_batches([picked, limit_keys] if ties else [limit_keys, picked])
            return int(pc.index(self._order_of_keys(both), picked.num_rows if ties else 0).as_py())

        # Search a sparse sample first, so that the cost hardly depends on the number of rows.
        sampled = precede(keys.take(list(range(0, keys.num_rows, _STRIDE))))
        start = max(0, sampled - 1) * _STRIDE
        return start + precede(keys.slice(start, _STRIDE)) if sampled else 0

    def _taken(self, rows: pa.RecordBatch, order: pa.Array) -> Iterator[pa.RecordBatch]:
        step = max(1, rows.num_rows * self._batch_bytes // max(1, rows.nbytes))
        for start in range(0, len(order), step):
            yield rows.take(order.slice(start, step))

    def _order(self, rows: pa.RecordBatch) -> pa.Array:
        return self._order_of_keys(self._key_batch(rows))

    def _key_batch(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        arrays = {str(number): values_at(rows, key.path) for number, key in enumerate(self._keys)}
        return pa.record_batch(arrays)

    def _order_of_keys(self, keys: pa.RecordBatch) -> pa.Array:
        directions = ["descending" if key.descending else "ascending" for key in self._keys]
        return pc.sort_indices(keys, list(zip(keys.column_names, directions, strict=True)))
