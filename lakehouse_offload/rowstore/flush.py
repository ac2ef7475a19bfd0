"""Folds pending rows into their table with one ordinary commit, then drops their records."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc

from lakehouse_offload._native import RowWrite
from lakehouse_offload.errors import ConflictError, UnsupportedError
from lakehouse_offload.model.columns import Column
from lakehouse_offload.model.source import FileTask
from lakehouse_offload.rowstore.definition import Committed, Definition
from lakehouse_offload.rowstore.fields import key_columns
from lakehouse_offload.rowstore.lineage import verified
from lakehouse_offload.rowstore.objects import RowObjects
from lakehouse_offload.rowstore.selection import Selection, plain_values
from lakehouse_offload.rowstore.source import require_flushed
from lakehouse_offload.writing.change import Operation, commit_attempts
from lakehouse_offload.writing.edits import edit_rows
from lakehouse_offload.writing.runs import Run
from lakehouse_offload.writing.table import TableWriter


@dataclass(frozen=True)
class FlushReport:
    """What a flush committed. All zeros means that nothing was pending, and there was no commit."""

    rows_written: int = 0
    rows_deleted: int = 0
    """Pending deletes, whether or not the table had their rows."""
    files_rewritten: int = 0
    files_written: int = 0

    def __add__(self, other: "FlushReport") -> "FlushReport":
        return FlushReport(*map(operator.add, astuple(self), astuple(other)))


class SetAsideError(ConflictError):
    """The row objects are no longer the table's."""


def flush(
    objects: RowObjects, latest_writer: Callable[[], TableWriter], reload: Callable[[], Committed]
) -> FlushReport:
    """Any number of flushes may run at once, and one may be killed at any point."""
    trimmed = 0
    for _ in commit_attempts(objects.table_name):
        writer = latest_writer()
        if writer.table_id != objects.definition.table_id:
            raise replaced_error(objects.table_name)
        flushed = writer.marker(objects.definition.marker) or 0
        require_flushed(flushed, trimmed, objects.table_name)
        headers = objects.each(objects.find)
        if not any(header.records for header in headers):
            return FlushReport()
        # Loaded after the writer, this shows any replace or restore that its commit would not.
        owner = verified(reload(), reload, to_write=True).definition
        if not owner or owner.generation != objects.definition.generation:
            raise SetAsideError(
                f"the pending rows of {objects.table_name} were set aside, because it was replaced "
                "or restored; `lakehouse-offload rows export` gives them"
            )
        epoch = max(header.open for header in headers)
        # From here on no record of this epoch can change without leaving it.
        objects.write_all(RowWrite.advance(epoch + 1))
        # Newer records too: one may have replaced a record of this epoch.
        selection = Selection(objects, flushed, writer.source.columns)
        if (trimmed := selection.trimmed) > flushed:
            continue
        if not selection.key_count:
            objects.write_all(RowWrite.trim(flushed))
            return FlushReport()
        try:
            report = _commit(writer, objects.definition, selection, epoch)
        except ConflictError:
            continue
        objects.write_all(RowWrite.trim(epoch))
        return report
    raise AssertionError("commit_attempts ends by raising")


def replaced_error(table_name: str) -> ConflictError:
    return ConflictError(f"{table_name} was replaced by another table; load it again")


def require_flushable(writer: TableWriter, doing: str, tasks: Sequence[FileTask] = ()) -> None:
    """`tasks` are files that a flush may have to rewrite."""
    if reason := writer.row_change_refusal() or next(
        filter(None, map(writer.file_refusal, tasks)), None
    ):
        raise UnsupportedError(f"cannot {doing} {writer.source.name}: {reason}")


def _commit(
    writer: TableWriter, definition: Definition, selection: Selection, epoch: int
) -> FlushReport:
    require_flushable(writer, "flush the pending rows of")
    key = key_columns(definition, writer.source)
    is_pending = selection.has_pending_key(key)
    # A key's Bloom filter keeps the next `get` of a committed row cheap.
    blooms = writer.layout.bloom_paths | {(column.name,) for column in key}
    layout = replace(writer.layout, bloom_paths=blooms)
    rows = selection.rows()
    batches = [] if rows is None else _in_key_order(rows, key)
    with Run(writer) as run:
        edit = edit_rows(writer, run.new_stem, is_pending, rows=batches, layout=layout)
        change = edit.change(run.new_stem(), Operation.FLUSH, is_pending)
        try:
            run.commit(writer, replace(change, marker=(definition.marker, epoch)))
        except ConflictError:
            writer.discard(edit.added)
            raise
    written = edit.rows_written
    return FlushReport(written, selection.key_count - written, len(edit.removed), len(edit.added))


def _in_key_order(rows: pa.Table, key: Sequence[Column]) -> list[pa.RecordBatch]:
    keys = pa.table({str(at): plain_values(rows[column.name]) for at, column in enumerate(key)})
    order = pc.sort_indices(keys, [(name, "ascending") for name in keys.column_names])
    return list(rows.take(order).to_batches())
