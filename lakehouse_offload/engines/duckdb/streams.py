"""Hands a read to DuckDB as an Arrow stream. DuckDB pushes nothing into one of those."""

from collections.abc import Generator

import pyarrow as pa

from lakehouse_offload.engines.duckdb.reads import TableRead


class Stream:
    """It has all the table's columns, null where they are not needed, then any partial aggregates.
    DuckDB may read it more than once."""

    def __init__(self, read: TableRead) -> None:
        self._read = read
        self.failure: BaseException | None = None
        """What stopped the read, of which DuckDB passes on only the text."""
        partials = read.grouping.partials if read.grouping else []
        self._schema = pa.schema([*read.table.schema, *(partial.field for partial in partials)])
        positions = {name: position for position, name in enumerate(read.names)}
        self._positions = [
            *map(positions.get, read.table.schema.names),
            *(len(positions) + partial.measure for partial in partials),
        ]
        self._runs: list[Generator[pa.RecordBatch, None, None]] = []

    def __arrow_c_schema__(self) -> object:
        return self._schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        self._runs.append(run := self._batches())
        return pa.RecordBatchReader.from_batches(self._schema, run).__arrow_c_stream__()

    def close(self) -> None:
        for run in self._runs:
            if not run.gi_running:  # type: ignore[attr-defined]
                run.close()
        self._read.held = None

    def _batches(self) -> Generator[pa.RecordBatch, None, None]:
        layout = list(zip(self._positions, self._schema.types, strict=True))
        unread = {kind for position, kind in layout if position is None}
        try:
            for batch in self._read.batches():
                nulls = {kind: pa.nulls(len(batch), kind) for kind in unread}
                arrays = [
                    nulls[kind] if position is None else _seen_as(batch[position], kind)
                    for position, kind in layout
                ]
                yield pa.RecordBatch.from_arrays(arrays, schema=self._schema)
        except GeneratorExit:
            raise
        except BaseException as failure:
            self.failure = failure
            raise


def _seen_as(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """A sum arrives unscaled."""
    return array.view(kind) if pa.types.is_decimal(kind) else array
