"""The one place where maintenance tells Iceberg from Delta."""

from typing import Any

import deltalake
from pyiceberg.table import StaticTable, Table

from lakehouse_offload.api.delta.table import DeltaTable
from lakehouse_offload.api.iceberg.table import settings_of
from lakehouse_offload.engines.arrow.dataset import SourceDataset
from lakehouse_offload.errors import InvalidInputError
from lakehouse_offload.filters import sql
from lakehouse_offload.formats.delta import writer as delta
from lakehouse_offload.formats.delta.source import reading_log
from lakehouse_offload.formats.iceberg import filters
from lakehouse_offload.formats.iceberg.write import commit as iceberg
from lakehouse_offload.formats.iceberg.write.writer import IcebergWriter
from lakehouse_offload.model.predicate import FALSE, TRUE, Predicate
from lakehouse_offload.model.source import FileTask
from lakehouse_offload.model.statistics import simplify
from lakehouse_offload.scan.plan.planning import file_bounds
from lakehouse_offload.settings import Settings
from lakehouse_offload.writing.table import TableWriter


def latest_writer(table: Any) -> TableWriter:
    """Return a writer at the table's latest commit. The handle stays where it is."""
    if isinstance(table, Table):
        latest = table if isinstance(table, StaticTable) else iceberg.reloaded(table)
        return IcebergWriter(latest, settings_of(table))
    if isinstance(table, deltalake.DeltaTable):
        settings = table.settings if isinstance(table, DeltaTable) else Settings()
        return delta.DeltaWriter(delta.reloaded(table), settings)
    if isinstance(table, SourceDataset):
        raise InvalidInputError(
            f"{table.source.name} was not opened as an Iceberg or Delta table; plain Parquet files "
            "are made offloadable by `lakehouse-offload copy`"
        )
    raise InvalidInputError(
        f"expected a pyiceberg Table or a deltalake.DeltaTable, not {type(table).__name__}"
    )


def refresh(table: Any) -> None:
    """Move the handle to the table's latest commit."""
    if isinstance(table, Table):
        latest = iceberg.reloaded(table)
        table.metadata, table.metadata_location = latest.metadata, latest.metadata_location
    else:
        with reading_log(table.table_uri):
            table.update_incremental()


def selected_tasks(writer: TableWriter, where: Any = None) -> list[FileTask]:
    """Return the files whose statistics do not rule out the filter."""
    predicate = _predicate(writer, where)
    tasks = (task for task in writer.source.plan(predicate) if isinstance(task, FileTask))
    return [task for task in tasks if simplify(predicate, file_bounds(task)) != FALSE]


def _predicate(writer: TableWriter, where: Any) -> Predicate:
    if where is None:
        return TRUE
    if isinstance(writer, IcebergWriter):
        return filters.parse_filter(writer.source, where)
    if not isinstance(where, str):
        raise InvalidInputError("give the filter of a Delta table as SQL text")
    row_filter = sql.parse_filter(writer.source, where)
    if row_filter.residual:
        raise InvalidInputError(
            f"statistics cannot select files by {row_filter.residual.description}; "
            "compare plain columns with values"
        )
    return row_filter.predicate
