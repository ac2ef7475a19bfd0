"""pyiceberg's transaction, writing aligned files. Its snapshot producers commit and retry."""

import uuid
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import pyarrow as pa
from pyiceberg.expressions import (
    AlwaysFalse,
    And,
    BooleanExpression,
    EqualTo,
    IsNaN,
    IsNull,
    Or,
    Reference,
)
from pyiceberg.expressions.literals import literal
from pyiceberg.io.pyarrow import (
    _check_pyarrow_schema_compatible,
    _dataframe_to_data_files,
)
from pyiceberg.manifest import (
    DataFile,
)
from pyiceberg.schema import Schema
from pyiceberg.table import (
    ALWAYS_TRUE,
    DOWNCAST_NS_TIMESTAMP_TO_US_ON_WRITE,
    Table,
    Transaction,
    UpsertResult,
)
from pyiceberg.table.refs import MAIN_BRANCH
from pyiceberg.table.snapshots import Operation
from pyiceberg.table.update.snapshot import UpdateSnapshot
from pyiceberg.transforms import IdentityTransform
from pyiceberg.typedef import EMPTY_DICT, Record
from pyiceberg.utils.config import Config

from lakehouse_offload.api.iceberg.mixins import mix_into
from lakehouse_offload.errors import InvalidInputError, UnsupportedError
from lakehouse_offload.formats.iceberg.filter_text import to_expression
from lakehouse_offload.formats.iceberg.filters import parse_filter
from lakehouse_offload.formats.iceberg.pending import flush_first
from lakehouse_offload.formats.iceberg.read.source import IcebergSource
from lakehouse_offload.formats.iceberg.read.tasks import IcebergFileTask
from lakehouse_offload.formats.iceberg.write.commit import table_at
from lakehouse_offload.formats.iceberg.write.metrics import data_file_of
from lakehouse_offload.formats.iceberg.write.producers import SwapFiles, TypedManifests
from lakehouse_offload.formats.iceberg.write.writer import IcebergWriter
from lakehouse_offload.model.columns import FIELD_ID_KEY, child_fields, nested_type
from lakehouse_offload.model.predicate import not_true
from lakehouse_offload.scan.run.executor import Scan
from lakehouse_offload.settings import Settings
from lakehouse_offload.writing.conform import conformed
from lakehouse_offload.writing.rereading import SomeFiles

Rows: TypeAlias = pa.Table | pa.RecordBatchReader


class AlignedTransaction(Transaction):
    """`upsert` is pyiceberg's own, which is built on `overwrite` and `append`."""

    _has_flushed = False

    def __init__(self, table: Table, settings: Settings) -> None:
        super().__init__(table)
        self.offload_settings = settings

    def upsert(self, *args: Any, **kwargs: Any) -> UpsertResult:
        self._flush_once()
        return super().upsert(*args, **kwargs)

    def update_snapshot(self, *args: Any, **kwargs: Any) -> UpdateSnapshot:
        self._flush_once()
        return super().update_snapshot(*args, **kwargs)

    def append(
        self,
        df: Rows,
        snapshot_properties: dict[str, str] = EMPTY_DICT,
        branch: str | None = MAIN_BRANCH,
    ) -> None:
        self._check(df, branch)
        self._append_files(self._written(df), snapshot_properties, branch)

    def overwrite(
        self,
        df: Rows,
        overwrite_filter: BooleanExpression | str = ALWAYS_TRUE,
        snapshot_properties: dict[str, str] = EMPTY_DICT,
        case_sensitive: bool = True,
        branch: str | None = MAIN_BRANCH,
    ) -> None:
        self._check(df, branch)
        parse_filter(self._writer().source, overwrite_filter, case_sensitive)
        # Rows are written first, so that bad ones cannot leave a lone delete staged.
        files = self._written(df)
        if overwrite_filter != AlwaysFalse():
            self.delete(
                overwrite_filter, snapshot_properties, case_sensitive, branch, Operation.OVERWRITE
            )
        self._append_files(files, snapshot_properties, branch)

    def dynamic_partition_overwrite(
        self,
        df: pa.Table,
        snapshot_properties: dict[str, str] = EMPTY_DICT,
        branch: str | None = MAIN_BRANCH,
    ) -> None:
        metadata = self.table_metadata
        fields = metadata.spec().fields
        if not fields or any(field.transform != IdentityTransform() for field in fields):
            raise InvalidInputError(
                "a dynamic overwrite needs a table that is partitioned by identity transforms "
                "only; use overwrite() with a filter"
            )
        self._check(df, branch)
        if files := self._written(df):
            names = [str(metadata.schema().find_column_name(field.source_id)) for field in fields]
            partitions = _in_partitions(names, {file.partition for file in files})
            self.delete(partitions, snapshot_properties, True, branch, Operation.OVERWRITE)
            self._append_files(files, snapshot_properties, branch)

    def delete(
        self,
        delete_filter: str | BooleanExpression,
        snapshot_properties: dict[str, str] = EMPTY_DICT,
        case_sensitive: bool = True,
        branch: str | None = MAIN_BRANCH,
        _isolation_operation: Operation | None = None,
    ) -> None:
        """Remove just the rows that a scan with this filter returns, by rewriting their files."""
        self._check_writable(branch)
        removed, added = self._without_matches(delete_filter, case_sensitive, branch)
        with SwapFiles(
            operation=Operation.OVERWRITE if added else Operation.DELETE,
            transaction=self,
            io=self._table.io,
            snapshot_properties=snapshot_properties,
            branch=branch,
        ) as swap:
            swap.isolate_as(_isolation_operation or Operation.DELETE)
            swap.delete_by_predicate(to_expression(delete_filter), case_sensitive)
            for data_file in removed:
                swap.delete_data_file(data_file)
            for data_file in added:
                swap.append_data_file(data_file)
        if not removed:
            warnings.warn("Delete operation did not match any records", stacklevel=2)

    def _without_matches(
        self, row_filter: str | BooleanExpression, case_sensitive: bool, branch: str | None
    ) -> tuple[list[DataFile], list[DataFile]]:
        """Return the files that hold matching rows, and new ones with their other rows."""
        writer = self._writer()
        current = writer.source
        predicate = parse_filter(current, row_filter, case_sensitive)
        head = current.metadata.snapshot_by_name(branch) if branch else None
        if head is None:
            return [], []
        source = IcebergSource(current.table, current.settings, head.snapshot_id, current.schema)
        removed, added = [], []
        for task in source.plan(predicate):
            if not isinstance(task, IcebergFileTask):
                continue
            file = SomeFiles(source, [task])
            if Scan(file, [], predicate).count():
                removed.append(task.entry.data_file)
                kept = Scan(file, source.columns, not_true(predicate), follow_file_layout=True)
                added += self._files(writer, kept.batches())
        return removed, added

    def _writer(self) -> IcebergWriter:
        return IcebergWriter(table_at(self._table, self.table_metadata), self.offload_settings)

    def _flush_once(self) -> None:
        """Pending rows would hide this transaction's, so they are committed before it reads."""
        if not self._has_flushed:
            flush_first(self._table, self.offload_settings)
            self._has_flushed = True

    def _check_writable(self, branch: str | None) -> None:
        self._flush_once()
        metadata = self.table_metadata
        if metadata.format_version >= 3:
            raise UnsupportedError("cannot write Iceberg format version 3; write with Spark")
        ref = metadata.refs.get(branch or "")
        if ref and ref.snapshot_ref_type != "branch":
            raise InvalidInputError(f"{branch} is a tag, not a branch; write to a branch")

    def _check(self, df: Rows, branch: str | None) -> None:
        self._check_writable(branch)
        if not isinstance(df, pa.Table | pa.RecordBatchReader):
            raise InvalidInputError(
                f"Expected pa.Table or pa.RecordBatchReader, got: {type(df).__name__}"
            )
        metadata = self.table_metadata
        downcast = Config().get_bool(DOWNCAST_NS_TIMESTAMP_TO_US_ON_WRITE) or False
        try:
            _check_pyarrow_schema_compatible(
                metadata.schema(), df.schema, downcast, metadata.format_version
            )
        except ValueError as error:
            raise InvalidInputError(str(error)) from error

    def _written(self, df: Rows) -> list[DataFile]:
        batches = df.to_batches() if isinstance(df, pa.Table) else df
        schema = self.table_metadata.schema()
        if all(map(_has_ids, df.schema)):  # Then pyiceberg matches fields by id, not by name.
            kind = pa.struct([_renamed(field, schema) for field in df.schema])
            if kind != pa.struct(df.schema):
                views = (batch.to_struct_array().view(kind) for batch in batches)
                batches = map(pa.RecordBatch.from_struct_array, views)
        return self._files(self._writer(), batches)

    def _files(self, writer: IcebergWriter, batches: Iterable[pa.RecordBatch]) -> list[DataFile]:
        metadata = writer.source.metadata
        try:
            _ = writer.store
        except UnsupportedError:  # Not a store that Ceph could be behind: nothing to align to.
            rows = list(conformed(batches, writer.source.columns))
            table = pa.Table.from_batches(rows) if rows else None
            return list(_dataframe_to_data_files(metadata, table, self._table.io)) if table else []
        return [data_file_of(new, metadata) for new in writer.write(batches, str(uuid.uuid4()))]

    def _append_files(
        self, files: list[DataFile], snapshot_properties: dict[str, str], branch: str | None
    ) -> None:
        plain = self._append_snapshot_producer(snapshot_properties, branch)
        with mix_into(plain, TypedManifests) as producer:  # type: ignore[type-abstract]
            for data_file in files:
                producer.append_data_file(data_file)


def _in_partitions(names: Sequence[str], partitions: Iterable[Record]) -> BooleanExpression:
    def holds(name: str, value: Any) -> BooleanExpression:
        if value is None:
            return IsNull(term=Reference(name))
        if value != value:
            return IsNaN(term=Reference(name))
        return EqualTo(term=Reference(name), value=literal(value))

    tests = (
        And(ALWAYS_TRUE, *(holds(name, record[position]) for position, name in enumerate(names)))
        for record in partitions
    )
    return Or(AlwaysFalse(), *tests)


def _has_ids(field: pa.Field) -> bool:
    return FIELD_ID_KEY in (field.metadata or {}) and all(map(_has_ids, child_fields(field.type)))


def _renamed(field: pa.Field, schema: Schema) -> pa.Field:
    field_id = int(field.metadata[FIELD_ID_KEY])
    if schema.find_column_name(field_id) is None:
        return field.with_name(f"{field.name} ({field_id})")
    if children := child_fields(field.type):
        field = field.with_type(nested_type(field.type, [_renamed(c, schema) for c in children]))
    return field.with_name(schema.find_field(field_id).name)
