"""Checks what users write against an Iceberg table's schema: rows, and files of their own."""

from collections.abc import Sequence
from dataclasses import replace
from uuid import UUID

import pyarrow as pa
from pyiceberg.exceptions import ResolveError
from pyiceberg.io.pyarrow import (
    UnsupportedPyArrowTypeException,
    parquet_file_to_data_file,
    pyarrow_to_schema,
)
from pyiceberg.manifest import DataFile
from pyiceberg.schema import Schema, promote
from pyiceberg.table import DOWNCAST_NS_TIMESTAMP_TO_US_ON_WRITE
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.transforms import VoidTransform
from pyiceberg.types import IcebergType
from pyiceberg.utils.config import Config

from lakehouse_offload.errors import InvalidInputError, UnreadableError, error_like
from lakehouse_offload.formats.iceberg.read.bounds import holds_column
from lakehouse_offload.formats.iceberg.read.source import IcebergSource
from lakehouse_offload.model.columns import (
    FIELD_ID_KEY,
    Column,
    child_fields,
    is_list,
    nested_type,
)
from lakehouse_offload.writing.inputs import plain_rows

_DROPPED = b"dropped"
"""Marks a field whose id is that of a column that the table has dropped. It is left out."""


def input_columns(source: IcebergSource) -> list[Column]:
    """Return the columns, with the write-defaults that rows get where they leave one out."""

    def for_input(column: Column) -> Column:
        assert column.field_id is not None
        value = source.schema.find_field(column.field_id).write_default
        if value is not None:
            value = pa.scalar(value.bytes if isinstance(value, UUID) else value, column.type)
        return replace(column, default=value, children=tuple(map(for_input, column.children)))

    return list(map(for_input, source.columns))


def checked_rows(data: object, source: IcebergSource) -> pa.RecordBatchReader:
    """Return Arrow data under the table's names, or raise if its schema does not fit.

    As in pyiceberg, fields match by id if all of them have one, and else by name.
    """
    if not hasattr(data, "__arrow_c_stream__"):
        raise InvalidInputError(
            f"Expected pa.Table or pa.RecordBatchReader, got: {type(data).__name__}"
        )
    rows = plain_rows(data)
    if all(map(_has_ids, rows.schema)):
        rows = _matched_by_id(rows, source.metadata)
    _check_fields(list(rows.schema), input_columns(source), source.schema, "")
    return rows


def imported_file(location: str, source: IcebergSource) -> DataFile:
    """Describe a Parquet file that someone else wrote, for `add_files`."""
    try:
        file = parquet_file_to_data_file(source.io, source.metadata, location)
    except (OSError, ValueError, TypeError, NotImplementedError) as error:
        ours = UnreadableError if isinstance(error, OSError) else InvalidInputError
        raise error_like(ours, type(error), f"cannot add {location}: {error}") from error
    file.spec_id = source.metadata.default_spec_id
    # pyiceberg takes the partition from the bounds, which leave out nulls and may be missing.
    for position, field in enumerate(source.metadata.spec().fields):
        if isinstance(field.transform, VoidTransform) or not holds_column(file, field.source_id):
            continue
        nulls = file.null_value_counts.get(field.source_id, 0)
        if nulls != (file.record_count if file.partition[position] is None else 0):
            raise InvalidInputError(
                f"cannot add {location}: its statistics do not show one value of the partition "
                f"field {field.name!r} for all rows; append its rows instead"
            )
    return file


def _has_ids(field: pa.Field) -> bool:
    return FIELD_ID_KEY in (field.metadata or {}) and all(map(_has_ids, child_fields(field.type)))


def _matched_by_id(rows: pa.RecordBatchReader, metadata: TableMetadata) -> pa.RecordBatchReader:
    schema = metadata.schema()

    def renamed(field: pa.Field) -> pa.Field:
        field_id = int(field.metadata[FIELD_ID_KEY])
        if schema.find_column_name(field_id) is None:
            dropped = any(old.find_column_name(field_id) for old in metadata.schemas)
            field = field.with_name(f"{field.name} (field id {field_id})")
            return field.with_metadata({_DROPPED: b""}) if dropped else field
        if children := child_fields(field.type):
            field = field.with_type(nested_type(field.type, list(map(renamed, children))))
        return field.with_name(schema.find_field(field_id).name)

    kind = pa.struct(map(renamed, rows.schema))
    if kind == pa.struct(rows.schema):
        return rows
    views = (batch.to_struct_array().view(kind) for batch in rows)
    batches = map(pa.RecordBatch.from_struct_array, views)
    return pa.RecordBatchReader.from_batches(pa.schema(kind), batches)


def _check_fields(
    given: Sequence[pa.Field], columns: Sequence[Column], schema: Schema, prefix: str
) -> None:
    types = {field.name: field.type for field in given if _DROPPED not in (field.metadata or {})}
    if extra := sorted(types.keys() - {column.name for column in columns}):
        raise InvalidInputError(
            f"the data contains more columns: {', '.join(prefix + name for name in extra)}. "
            "Update the schema first (hint, use union_by_name)."
        )
    for column in columns:
        name = prefix + column.name
        if column.name in types:
            _check_type(types[column.name], column, schema, name)
        elif not column.field.nullable and column.default is None:
            raise InvalidInputError(f"Mismatch in fields: the required column {name!r} is missing")


def _check_type(given: pa.DataType, column: Column, schema: Schema, name: str) -> None:
    """Whether a required column holds nulls is a matter of the rows, and is checked with them."""
    assert column.field_id is not None
    wanted = schema.find_type(column.field_id)
    if pa.types.is_null(given):
        return
    if pa.types.is_struct(given) and pa.types.is_struct(column.type):
        _check_fields(list(given), column.children, schema, f"{name}.")
    elif any(test(given) and test(column.type) for test in (is_list, pa.types.is_map)):
        for field, child in zip(child_fields(given), column.children, strict=True):
            _check_type(field.type, child, schema, f"{name}.{child.name}")
    elif not wanted.is_primitive or not _fits(given, wanted, name):
        raise InvalidInputError(
            f"Mismatch in fields: column {name!r} is {wanted} in the table, and {given} in the data"
        )


def _fits(given: pa.DataType, wanted: IcebergType, name: str) -> bool:
    """Tell whether the table's type is the given one, or a promotion of it."""
    if pa.types.is_timestamp(given) and given.unit == "ns":
        if not Config().get_bool(DOWNCAST_NS_TIMESTAMP_TO_US_ON_WRITE):
            message = (
                f"column {name!r} has nanoseconds, and Iceberg keeps microseconds; cast it, "
                f"or set {DOWNCAST_NS_TIMESTAMP_TO_US_ON_WRITE}"
            )
            raise error_like(InvalidInputError, UnsupportedPyArrowTypeException, message)
        given = pa.timestamp("us", given.tz)
    if child_fields(given):
        return False
    try:
        kind = pyarrow_to_schema(pa.schema([pa.field(name, given, metadata={FIELD_ID_KEY: "1"})]))
        return kind.find_type(1) == wanted or promote(kind.find_type(1), wanted) is not None
    except (UnsupportedPyArrowTypeException, ResolveError):
        return False
