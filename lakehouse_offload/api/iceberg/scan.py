"""pyiceberg's scans, answered by our scan. The other `to_*` calls build on the three here."""

import copy
from abc import abstractmethod
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeVar

import pyarrow as pa
import pyarrow.compute as pc
from pyiceberg.expressions import BooleanExpression
from pyiceberg.table import BaseScan, DataScan, IncrementalAppendScan

from lakehouse_offload.errors import InvalidInputError
from lakehouse_offload.formats.iceberg.filter_text import to_expression
from lakehouse_offload.formats.iceberg.filters import parse_filter
from lakehouse_offload.formats.iceberg.pickling import WithholdsCredentials
from lakehouse_offload.formats.iceberg.read.schema import with_field_ids
from lakehouse_offload.formats.iceberg.read.source import AppendedSource, IcebergSource
from lakehouse_offload.formats.iceberg.selection import select_columns
from lakehouse_offload.model.source import Source
from lakehouse_offload.scan.run.executor import Scan
from lakehouse_offload.settings import suggestion

if TYPE_CHECKING:
    from lakehouse_offload.api.iceberg.table import OffloadedTable

S = TypeVar("S", bound="_Offloaded")

_DICTIONARIES = {
    pa.string().id: pa.dictionary(pa.int32(), pa.string()),
    pa.large_string().id: pa.dictionary(pa.int32(), pa.string()),
    pa.binary().id: pa.dictionary(pa.int32(), pa.binary()),
    pa.large_binary().id: pa.dictionary(pa.int32(), pa.binary()),
}


class _Offloaded(BaseScan, WithholdsCredentials):
    table: "OffloadedTable"

    @abstractmethod
    def source(self) -> Source:
        """Return the rows that this scan filters."""

    def update(self: S, **overrides: Any) -> S:
        if "row_filter" in overrides:
            overrides["row_filter"] = to_expression(overrides["row_filter"])
        updated = super().update(**overrides)
        updated.table = self.table
        return updated

    def filter(self: S, expr: str | BooleanExpression) -> S:
        return super().filter(to_expression(expr))

    def to_arrow(self, dictionary_columns: tuple[str, ...] = ()) -> pa.Table:
        rows = self._scan(follow_file_layout=True).to_table()
        return _encoded(rows, dictionary_columns)

    def to_arrow_batch_reader(
        self, dictionary_columns: tuple[str, ...] = ()
    ) -> pa.RecordBatchReader:
        scan = self._scan(field_ids=True)
        if not dictionary_columns:
            return scan.reader()
        schema = _encoded(scan.schema.empty_table(), dictionary_columns).schema
        batches = (_encoded(batch, dictionary_columns) for batch in scan.batches())
        return pa.RecordBatchReader.from_batches(schema, batches)

    def count(self) -> int:
        return self._scan().count()

    def _scan(self, follow_file_layout: bool = False, field_ids: bool = False) -> Scan:
        if self.limit is not None and not (hasattr(self.limit, "__index__") and self.limit >= 0):
            raise InvalidInputError(f"limit is {self.limit!r}; use a whole number from 0, or None")
        source = self.source()
        output = select_columns(source, self.selected_fields, self.case_sensitive)
        return Scan(
            source,
            [with_field_ids(column) for column in output] if field_ids else output,
            parse_filter(source, self.row_filter, self.case_sensitive),
            None if self.limit is None else int(self.limit),
            follow_file_layout=follow_file_layout,
        )

    def _table_as_scanned(self) -> "OffloadedTable":
        """Return the table as it was when the scan was made, whatever was committed since."""
        table = copy.copy(self.table)
        table.metadata, table.io = self.table_metadata, self.io
        return table


class OffloadedScan(_Offloaded, DataScan):
    """A scan of the current table, or of one snapshot."""

    def source(self) -> Source:
        table = self._table_as_scanned()
        if self.snapshot_id is None:
            return table.source()
        return IcebergSource(table, table.offload_settings, self.snapshot_id)

    def use_ref(self, name: str) -> "OffloadedScan":
        if self.snapshot_id is not None:
            raise InvalidInputError(
                f"Cannot override ref, already set snapshot id={self.snapshot_id}"
            )
        if self.table_metadata.snapshot_by_name(name) is None:
            known = suggestion(str(name), self.table_metadata.refs)
            raise InvalidInputError(f"Cannot scan unknown ref={name}{known}")
        return super().use_ref(name)


class OffloadedAppendScan(_Offloaded, IncrementalAppendScan):
    """A scan of the rows appended between two snapshots."""

    def source(self) -> Source:
        table = self._table_as_scanned()
        return AppendedSource(
            table,
            table.offload_settings,
            self.from_snapshot_id,
            self.to_snapshot_id,
            self.from_snapshot_inclusive,
        )


def _encoded(rows: Any, names: Iterable[str]) -> Any:
    """Dictionary-encode the named text and binary columns of a table or a batch."""
    for name in names:
        index = rows.schema.get_field_index(name)
        if index >= 0 and (encoded := _DICTIONARIES.get(rows.schema[index].type.id)):
            values = pc.dictionary_encode(rows.column(index)).cast(encoded)
            rows = rows.set_column(index, rows.schema[index].with_type(encoded), values)
    return rows
