"""Reads position delete files, deletion vectors and equality delete files."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyiceberg.io import FileIO
from pyiceberg.manifest import DataFile, FileFormat
from pyroaring import BitMap64

from lakehouse_offload.errors import UnreadableError, UnsupportedError
from lakehouse_offload.formats.iceberg.read.files import open_location, read_location
from lakehouse_offload.formats.iceberg.read.manifests import content_range, referenced_data_file
from lakehouse_offload.model.columns import FIELD_ID_KEY, Column
from lakehouse_offload.model.values import bitmap_of, storage_type

_VECTOR_MAGIC = b"\xd1\xd3\x39\x64"


def require_plain_parquet(file: DataFile) -> None:
    """Refuse a data or delete file that cannot be decoded."""
    if file.file_format != FileFormat.PARQUET:
        raise UnsupportedError(
            f"{file.file_path} is an {file.file_format.name} file, and only Parquet is supported; "
            "rewrite the table's files as Parquet"
        )
    if file.key_metadata:
        raise UnsupportedError(f"{file.file_path} is encrypted, which is not supported")


def _read_deletion_vector(io: FileIO, file: DataFile) -> BitMap64:
    offset, length = content_range(file)
    if offset is None or length is None or not referenced_data_file(file):
        raise UnreadableError(f"the manifest does not describe a vector in {file.file_path} fully")
    blob = open_location(io, file.file_path).read(offset, length)
    with _decoding(file):
        checked, checksum = blob[4:-4], int.from_bytes(blob[-4:], "big")
        if not checked.startswith(_VECTOR_MAGIC) or zlib.crc32(checked) != checksum:
            raise ValueError(f"the deletion vector at byte {offset} fails its checksum")
        return BitMap64.deserialize(checked[len(_VECTOR_MAGIC) :])


def read_positions(io: FileIO, file: DataFile) -> dict[str, BitMap64]:
    """Return the deleted positions by the location of their data file."""
    if file.file_format == FileFormat.PUFFIN:
        return {str(referenced_data_file(file)): _read_deletion_vector(io, file)}
    content = _parquet_content(io, file)
    with _decoding(file):
        parquet = pq.ParquetFile(content, read_dictionary=["file_path"])
        rows = parquet.read(["file_path", "pos"], use_threads=False).unify_dictionaries()
        if rows["file_path"].null_count or rows["pos"].null_count:
            raise ValueError("it holds nulls")
        groups = rows.group_by("file_path", use_threads=False).aggregate([("pos", "list")])
        return {
            location.as_py(): bitmap_of(positions.values)
            for location, positions in zip(groups["file_path"], groups["pos_list"], strict=True)
        }


def read_keys(io: FileIO, file: DataFile, keys: Sequence[Sequence[Column]]) -> pa.Table:
    """Return a column for each key, given as the chain from a top-level column to a primitive.

    The columns have the storage types of the keys, and their positions as names.
    """
    content = _parquet_content(io, file)
    with _decoding(file):
        parquet = pq.ParquetFile(content, coerce_int96_timestamp_unit="us")
        fields = list(parquet.schema_arrow)
        names = {fields[_position(fields, chain[0])].name for chain in keys}
        rows = parquet.read(sorted(names), use_threads=False)
        return pa.table({str(index): _values(rows, chain) for index, chain in enumerate(keys)})


def _parquet_content(io: FileIO, file: DataFile) -> pa.BufferReader:
    require_plain_parquet(file)
    return pa.BufferReader(read_location(io, file.file_path))


def _values(rows: pa.Table, chain: Sequence[Column]) -> pa.ChunkedArray:
    values = rows.column(_position(list(rows.schema), chain[0]))
    for column in chain[1:]:
        values = pc.struct_field(values, [_position(list(values.type), column)])
    return values.cast(storage_type(values.type)).cast(storage_type(chain[-1].type))


def _position(fields: Sequence[pa.Field], column: Column) -> int:
    for position, field in enumerate(fields):
        field_id = (field.metadata or {}).get(FIELD_ID_KEY)
        if int(field_id) == column.field_id if field_id else field.name in column.stored_names:
            return position
    raise ValueError(f"it lacks its key column {column.name!r}")


@contextmanager
def _decoding(file: DataFile) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, ValueError, KeyError) as error:
        raise UnreadableError(f"the delete file {file.file_path} is damaged: {error}") from error
