"""Position delete files, which spare an upsert the rewrite of files that it hardly changes."""

import sys

import pyarrow as pa
from pyiceberg.table.metadata import TableMetadata
from pyroaring import BitMap64

from lakehouse_offload.formats.iceberg.read.tasks import IcebergFileTask
from lakehouse_offload.model.columns import Column, schema_of
from lakehouse_offload.model.source import FileTask
from lakehouse_offload.writing.files import FileLayout, FileWriter, WrittenFile
from lakehouse_offload.writing.outputs import OutputStore
from lakehouse_offload.writing.rereading import deletes_of

_COLUMNS = (
    Column(pa.field("file_path", pa.string(), nullable=False), 2147483546),
    Column(pa.field("pos", pa.int64(), nullable=False), 2147483545),
)
_BATCH_ROWS = 64 << 10
# Every later scan pays for deletes, so a file is rewritten while that is cheap, and when they have
# piled up. The share is the one at which Iceberg's own compaction rewrites a file.
_MIN_FILE_BYTES = 4 << 20
_MAX_DELETED_SHARE = 0.3
_MAX_DELETE_FILES = 8


def prefers_delete_file(metadata: TableMetadata, task: IcebergFileTask, count: int) -> bool:
    mode = metadata.properties.get("write.merge.mode", "").strip().lower()
    if metadata.format_version != 2 or mode == "copy-on-write":
        return False
    known = deletes_of(task).positions
    return (
        (task.size_bytes >= _MIN_FILE_BYTES or mode == "merge-on-read")
        and count + len(known or ()) <= _MAX_DELETED_SHARE * task.entry.data_file.record_count
        and task.delete_file_count < _MAX_DELETE_FILES
    )


def write_position_deletes(
    task: FileTask, positions: BitMap64, like: FileLayout, store: OutputStore, location: str
) -> WrittenFile:
    """Write one file, in the codec of the table's data files."""
    layout = FileLayout(_COLUMNS, like.codec, file_bytes=sys.maxsize, level=like.level)
    numbers = pa.Array.from_buffers(
        pa.int64(), len(positions), [None, pa.py_buffer(positions.to_array())]
    )
    paths = pa.repeat(task.location, min(len(numbers), _BATCH_ROWS))
    parts = (numbers[start : start + _BATCH_ROWS] for start in range(0, len(numbers), _BATCH_ROWS))
    batches = (pa.record_batch([paths[: len(p)], p], schema=schema_of(_COLUMNS)) for p in parts)
    (written,) = FileWriter(layout, store).write(batches, iter([location]))
    return written
