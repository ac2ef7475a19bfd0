"""Streams batches through the native writer into files whose row groups keep the object grid."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from lakehouse_offload import _native
from lakehouse_offload.errors import InvalidInputError, UnsupportedError
from lakehouse_offload.model.columns import FIELD_ID_KEY, Column, Path, child_fields, nested_type
from lakehouse_offload.writing.outputs import OutputStore
from lakehouse_offload.writing.statistics import LeafStatistics, file_statistics, leaves_of

_CODECS = ("uncompressed", "snappy", "gzip", "brotli", "zstd", "lz4")
_CODEC_ALIASES = {"none": "uncompressed", "lz4_raw": "lz4", "lz4raw": "lz4"}
# Spark 3 refuses old dates in a file that names no Spark version, since it cannot tell their
# calendar. From this version on, a file without a legacy marker is Gregorian throughout.
_GREGORIAN_CALENDAR = {"org.apache.spark.version": "3.1.0"}


@dataclass(frozen=True)
class FileLayout:
    """How a table wants its files."""

    columns: Sequence[Column]
    """What files hold, each under `stored_names[0]` and its `field_id`."""
    codec: str
    file_bytes: int
    """A file ends with the row group that takes it to this size."""
    level: int | None = None
    max_rows: int | None = None
    """The most rows in a row group."""
    bloom_paths: frozenset[Path] = frozenset()


@dataclass(frozen=True)
class WrittenFile:
    location: str
    size_bytes: int
    row_count: int
    row_group_offsets: list[int]
    leaves: list[LeafStatistics]


def codec_named(name: str) -> str:
    """Return the native writer's name for a codec, as tables and libraries spell it."""
    codec = name.strip().lower()
    codec = _CODEC_ALIASES.get(codec, codec)
    if codec not in _CODECS:
        raise UnsupportedError(
            f"cannot write the compression codec {name!r}; set one of {', '.join(_CODECS)}"
        )
    return codec


def number_setting(properties: Mapping[str, str], name: str, lowest: int = 1) -> int | None:
    """Return the value of a table property that holds a whole number."""
    text = properties.get(name)
    if text is None:
        return None
    if not text.strip().removeprefix("-").isdecimal() or int(text) < lowest:
        raise InvalidInputError(
            f"table property {name} is {text!r}; set a whole number of at least {lowest}"
        )
    return int(text)


def size_setting(properties: Mapping[str, str], name: str) -> int | None:
    """Return the bytes of a table property such as "1048576" or "128mb"."""
    if match := re.fullmatch(r"\s*(\d+)\s*([kmgt])i?b?\s*", properties.get(name, "").lower()):
        return max(1, int(match[1]) << 10 * ("kmgt".index(match[2]) + 1))
    return number_setting(properties, name)


def write_files(
    batches: Iterator[pa.RecordBatch],
    layout: FileLayout,
    store: OutputStore,
    locations: Iterator[str],
) -> list[WrittenFile]:
    """Write conformed batches to as many of `locations` as they need; none if there are no rows."""
    first = next(batches, None)
    if first is None:
        return []
    names = [column.name for column in layout.columns]
    location = next(locations)
    written = []
    try:
        writer = _new_writer(layout, first.select(names).schema, store.object_bytes(location))
        rows = RowGroupFeed(
            writer, (batch.select(names) for batch in itertools.chain([first], batches))
        )
        while rows.remain():
            with store.create(location) as output:
                while output.size < layout.file_bytes and (row_group := rows.next_row_group()):
                    output.write(row_group)
                tail = writer.finish_file()
                output.write(tail)
                written.append(_described(location, output.size, tail, layout.columns))
            rows.written = sum(file.row_count for file in written)
            location = next(locations)
    except _native.NativeError as error:
        raise UnsupportedError(f"cannot write {location}: {error}") from error
    return written


class RowGroupFeed:
    """Feeds the writer no more batches than its next row group needs."""

    def __init__(self, writer: _native.AlignedWriter, batches: Iterator[pa.RecordBatch]) -> None:
        self.written = 0
        self._pushed = 0
        self._writer = writer
        self._batches = batches

    def remain(self) -> bool:
        return self._pushed > self.written or self._push()

    def next_row_group(self) -> bytes | None:
        while not (row_group := self._writer.next_row_group(False)):
            if not self._push():
                return self._writer.next_row_group(True)
        return row_group

    def _push(self) -> bool:
        batch = next(self._batches, None)
        if batch is not None:
            self._writer.push(batch)
            self._pushed += batch.num_rows
        return batch is not None


def _new_writer(layout: FileLayout, schema: pa.Schema, object_bytes: int) -> _native.AlignedWriter:
    stored = pa.schema(map(_stored_field, layout.columns, schema))
    template = pa.BufferOutputStream()
    with pq.ParquetWriter(template, stored, store_decimal_as_integer=True) as empty:
        empty.add_key_value_metadata(_GREGORIAN_CALENDAR)
    paths = (tuple(column.name for column in lineage) for lineage in leaves_of(layout.columns))
    return _native.AlignedWriter(
        template.getvalue().to_pybytes(),
        object_size=object_bytes,
        codec=layout.codec,
        level=layout.level,
        bloom_leaves=[leaf for leaf, path in enumerate(paths) if path in layout.bloom_paths],
        max_rows=layout.max_rows,
    )


def _stored_field(column: Column, field: pa.Field) -> pa.Field:
    kind = column.type if isinstance(column.type, pa.BaseExtensionType) else field.type
    if column.children:
        kind = nested_type(kind, list(map(_stored_field, column.children, child_fields(kind))))
    metadata = None if column.field_id is None else {FIELD_ID_KEY: str(column.field_id)}
    return pa.field((*column.stored_names, column.name)[0], kind, field.nullable, metadata)


def _described(location: str, size: int, tail: bytes, columns: Sequence[Column]) -> WrittenFile:
    footer_bytes = int.from_bytes(tail[-8:-4], "little")
    footer = _native.Footer(tail[-8 - footer_bytes : -8])
    row_groups = footer.row_groups()
    return WrittenFile(
        location,
        size,
        row_count=sum(row_count for row_count, _, _ in row_groups),
        row_group_offsets=[start for _, start, _ in row_groups],
        leaves=file_statistics(footer, columns),
    )
