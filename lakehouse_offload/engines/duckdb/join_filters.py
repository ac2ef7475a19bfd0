"""Reads the small side of a join first, so that storage can drop the other side's strays."""

from collections.abc import Iterable, Mapping

import pyarrow as pa
import pyarrow.compute as pc

from lakehouse_offload import _native
from lakehouse_offload.engines.duckdb.expressions import Field
from lakehouse_offload.engines.duckdb.plan import Key
from lakehouse_offload.engines.duckdb.reads import KeyFilter, TableRead
from lakehouse_offload.model.columns import Path
from lakehouse_offload.model.predicate import TRUE, MayBeIn, Predicate, all_of
from lakehouse_offload.model.statistics import estimate_selectivity
from lakehouse_offload.model.values import compare, is_bytes, is_in, to_values
from lakehouse_offload.scan.plan.planning import file_bounds, live_files
from lakehouse_offload.scan.profiling import Recorder

MAX_EXACT_KEYS = 1024
# A Bloom filter takes two bytes a key, and travels with the request for every row group.
MAX_BLOOM_KEYS = 250_000
_MAX_HELD_ROWS = 1_000_000
_MAX_HELD_BYTES = 256 << 20
# The keys of a whole table usually match every row, so they must be few to be worth trying.
_UNFILTERED_RATIO = 10
_BYTES_PER_ROW = 30


class JoinFilters:
    def __init__(self, reads: Mapping[int, TableRead], joins: Iterable[tuple[Key, Key]]) -> None:
        self._reads = reads
        self._joins = [(o, t) for o, t in joins if o.mark != t.mark and reads[t.mark].takes_keys]
        self._stored: dict[int, float] = {}
        self.likely_rows: dict[int, float] = {}
        for mark in sorted({key.mark for join in self._joins for key in join}):
            self._stored[mark], self.likely_rows[mark] = _estimate(reads[mark])

    def apply(self, only_predict: bool) -> None:
        """Go from the smallest read up. Each may have been narrowed by those before it."""
        waiting = set(self.likely_rows)
        while waiting:
            mark = min(sorted(waiting), key=self.likely_rows.__getitem__)
            waiting.remove(mark)
            origin = self._reads[mark]
            joins = [
                (key, target)
                for key, target in self._joins
                if key.mark == mark and target.mark in waiting and self._may_pay(mark, target.mark)
            ]
            if joins and (only_predict or self._hold(mark)):
                for key, target in joins:
                    self._narrow(origin, key, target)

    def _may_pay(self, origin: int, target: int) -> bool:
        read, rows = self._reads[origin], self.likely_rows[origin]
        is_filtered = read.predicate != TRUE or read.key_filters or read.limit is not None
        ratio = 1 if is_filtered else _UNFILTERED_RATIO
        return rows <= _MAX_HELD_ROWS and rows * ratio <= self.likely_rows[target]

    def _hold(self, mark: int) -> bool:
        """Give up if the estimate was far off. DuckDB then reads the table as a stream."""
        held, rows, size = [], 0, 0
        for batch in self._reads[mark].batches():
            held.append(batch)
            rows, size = rows + batch.num_rows, size + batch.nbytes
            if rows > 2 * _MAX_HELD_ROWS or size > _MAX_HELD_BYTES:
                return False
        self._reads[mark].held, self.likely_rows[mark] = held, rows
        return True

    def _narrow(self, origin: TableRead, key: Key, target: Key) -> None:
        found = KeyFilter(".".join((origin.reference.alias, *key.column.path)))
        if origin.held is not None:
            keys = _distinct_keys(origin, key.column.path)
            found = KeyFilter(found.origin, _key_test(target.column, keys), len(keys))
        filters = self._reads[target.mark].key_filters
        earlier = filters.setdefault(target.column.path, found)
        if earlier is found:
            share = self.likely_rows[key.mark] / max(self._stored[key.mark], 1)
            self.likely_rows[target.mark] *= min(share, 1)
        elif (found.key_count or 0) < (earlier.key_count or 0):
            filters[target.column.path] = found


def _estimate(read: TableRead) -> tuple[float, float]:
    """Return the rows in the files that may match, and how many of them are likely to."""
    if read.source is None:
        rows = read.table.dataset.count_rows()
        return rows, rows
    stored = likely = 0.0
    for file in live_files(read.source, read.predicate, Recorder([])):
        rows = file.task.row_count or file.task.size_bytes / _BYTES_PER_ROW
        stored += rows
        likely += rows * estimate_selectivity(file.predicate, file_bounds(file.task))
    return stored, likely if read.limit is None else min(likely, read.limit)


def _distinct_keys(read: TableRead, path: Path) -> pa.Array:
    arrays = []
    for batch in read.held or ():
        array = batch[read.names.index(path[0])]
        for name in path[1:]:
            array = pc.struct_field(array, [array.type.get_field_index(name)])
        if isinstance(array, pa.DictionaryArray):
            array = array.dictionary_decode()
        if isinstance(array, pa.ExtensionArray):
            array = array.storage
        arrays.append(array.cast(pa.large_binary()) if is_bytes(array.type) else array)
    return pa.chunked_array(arrays).unique().drop_null() if arrays else pa.array([], pa.int64())


def _key_test(column: Field, keys: pa.Array) -> Predicate:
    path, kind = column.path, column.arrow_type
    if len(keys) <= MAX_EXACT_KEYS:
        return is_in(path, kind, (value for value in to_values(keys) if value is not None))
    ends = pc.min_max(keys)
    lowest, highest = (to_values(pa.repeat(ends[end], 1))[0] for end in ("min", "max"))
    assert lowest is not None
    assert highest is not None
    # The range is what prunes files and row groups.
    tests = [compare(path, kind, ">=", lowest), compare(path, kind, "<=", highest)]
    has_gaps = not isinstance(lowest, int) or highest != lowest + len(keys) - 1
    if has_gaps and len(keys) <= MAX_BLOOM_KEYS:
        bits = _native.bloom_filter(pa.record_batch([keys], names=[""]))
        tests.append(MayBeIn(path, bits, len(keys)))
    return all_of(tests)
