"""Turns the delete entries of a data file into positions and a predicate for the kernel."""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.compute as pc
from pyiceberg.io import FileIO
from pyiceberg.manifest import DataFile, FileFormat, ManifestEntry
from pyiceberg.table.metadata import TableMetadata
from pyroaring import BitMap64

from lakehouse_offload.errors import UnsupportedError
from lakehouse_offload.formats.iceberg.read import delete_files
from lakehouse_offload.formats.iceberg.read.bounds import column_bounds
from lakehouse_offload.formats.iceberg.read.delete_index import is_equality
from lakehouse_offload.formats.iceberg.read.partitions import Partitioning
from lakehouse_offload.formats.iceberg.read.schema import Leaf, ReadSchema, read_schema
from lakehouse_offload.model.columns import Column, Path, find_column
from lakehouse_offload.model.predicate import (
    FALSE,
    TRUE,
    In,
    IsNull,
    KeyIn,
    Predicate,
    all_of,
    any_of,
)
from lakehouse_offload.model.source import Deletes
from lakehouse_offload.model.statistics import Bounds
from lakehouse_offload.model.values import is_bytes, to_array, to_values

T = TypeVar("T")


@dataclass(frozen=True)
class _Key:
    """A column that equality deletes compare."""

    schema: ReadSchema
    """The schema being read or, for a dropped column, the last one that had it."""
    leaf: Leaf
    chain: tuple[Column, ...]
    """From the top-level column down to the leaf."""
    path: Path
    """How the predicate names it."""
    hidden: Column | None
    """What the scan must read besides, if the column was dropped."""


class DeleteLoader:
    """Loads deletes for one scan, from any thread, and reads each delete file once."""

    def __init__(self, io: FileIO, metadata: TableMetadata, schema: ReadSchema) -> None:
        self._io = io
        self._metadata = metadata
        self._schema = schema
        self._loaded: dict[Hashable, Any] = {}
        self._locks: dict[Hashable, threading.Lock] = {}

    def load(self, file: DataFile, entries: Sequence[ManifestEntry]) -> Deletes:
        positions = BitMap64()
        by_key_ids: dict[tuple[int, ...], list[DataFile]] = defaultdict(list)
        for entry in entries:
            deletes = entry.data_file
            if is_equality(entry):
                by_key_ids[tuple(sorted(set(deletes.equality_ids or ())))].append(deletes)
            elif deletes.file_format == FileFormat.PUFFIN:
                positions |= delete_files.read_deletion_vector(self._io, deletes)
            else:
                read = partial(delete_files.read_positions, self._io, deletes)
                positions |= self._once(deletes.file_path, read).get(file.file_path, BitMap64())

        survivors, hidden = [], {}
        for key_ids, files in by_key_ids.items():
            if not key_ids:
                raise UnsupportedError(f"{files[0].file_path} names no columns to compare")
            keys = [self._once(key_id, partial(self._key, key_id)) for key_id in key_ids]
            rows = pa.concat_tables(self._rows(deletes, keys) for deletes in files)
            survivors.append(self._survivors(file, keys, rows))
            hidden.update({key.path: key.hidden for key in keys if key.hidden})
        return Deletes(positions or None, all_of(survivors), tuple(hidden.values()))

    def _once(self, name: Hashable, load: Callable[[], T]) -> T:
        with self._locks.setdefault(name, threading.Lock()):
            if name not in self._loaded:
                self._loaded[name] = load()
            loaded: T = self._loaded[name]
            return loaded

    def _rows(self, deletes: DataFile, keys: Sequence[_Key]) -> pa.Table:
        read = partial(delete_files.read_keys, self._io, deletes, [key.chain for key in keys])
        return self._once((deletes.file_path, *(key.path for key in keys)), read)

    def _key(self, field_id: int) -> _Key:
        newest_first = sorted(self._metadata.schemas, key=lambda schema: -schema.schema_id)
        for candidate in (self._schema.schema, *newest_first):
            schema = read_schema(self._metadata, candidate)
            if leaf := schema.leaves_by_id.get(field_id):
                break
        else:
            raise UnsupportedError(
                f"equality deletes compare field {field_id}, which is no primitive column in any "
                "of the table's schemas"
            )
        depths = range(1, len(leaf.path) + 1)
        chain = tuple(find_column(schema.columns, leaf.path[:depth]) for depth in depths)
        if candidate is self._schema.schema:
            return _Key(schema, leaf, chain, leaf.path, None)
        hidden = leaf.column
        for parent in reversed(chain[:-1]):
            hidden = parent.with_children([hidden])
        name = f"dropped field {field_id}"
        while any(column.name == name for column in self._schema.columns):
            name += "'"
        hidden = replace(hidden, field=hidden.field.with_name(name).with_nullable(True))
        return _Key(schema, leaf, chain, (name, *leaf.path[1:]), hidden)

    def _survivors(self, file: DataFile, keys: Sequence[_Key], rows: pa.Table) -> Predicate:
        """Keep only the rows of keys that the file may hold, so that the others need not travel."""
        spec = self._metadata.specs()[file.spec_id]
        varying = {}
        for name, key in zip(rows.column_names, keys, strict=True):
            constants = dict(Partitioning(spec, key.schema).constants(file))
            if key.leaf in constants:
                bounds = Bounds.of_constant(constants[key.leaf])
            else:
                bounds = column_bounds(file, key.leaf)
                varying[name] = key
            rows = rows.filter(_within(rows[name], bounds))
        if not rows.num_rows:
            return TRUE
        return _none_of(varying, rows) if varying else FALSE


def _within(values: pa.ChunkedArray, bounds: Bounds) -> pa.ChunkedArray:
    if is_bytes(values.type):
        values = values.cast(pa.large_binary())
    keep = pc.and_(pc.is_valid(values), bounds.may_be_ordinary)
    for compare, end in ((pc.greater_equal, bounds.lower), (pc.less_equal, bounds.upper)):
        if end is not None:
            keep = pc.and_kleene(keep, compare(values, to_array([end], values.type)[0]))
    if pa.types.is_floating(values.type):
        keep = pc.if_else(pc.is_nan(values), bounds.may_be_nan, keep)
    return pc.if_else(pc.is_null(values), bounds.may_be_null, keep)


def _none_of(keys: Mapping[str, _Key], rows: pa.Table) -> Predicate:
    """Return the test that a row equals none of `rows`, where null equals null."""
    (name, key), *others = keys.items()
    if others or pa.types.is_floating(key.leaf.column.type):  # NaN equals NaN here
        columns = {name: rows[name].cast(key.leaf.column.type) for name, key in keys.items()}
        paths = tuple(key.path for key in keys.values())
        return KeyIn(paths, pa.table(columns).combine_chunks(), negated=True)
    distinct = pc.unique(rows[name])
    values: Any = to_values(distinct.drop_null().sort())
    differs = In(key.path, tuple(values), negated=True)
    return differs if distinct.null_count else any_of([IsNull(key.path), differs])
