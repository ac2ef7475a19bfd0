"""Takes rows in any of Arrow's spellings, and gives them in the plain ones that table formats know.

Views, dictionaries, runs, fixed sizes and extension types only say how values lie in memory.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from lakehouse_offload.errors import InvalidInputError
from lakehouse_offload.model.columns import (
    MAX_SCHEMA_DEPTH,
    child_fields,
    columns_by_name,
    nested_type,
)
from lakehouse_offload.writing.conform import is_any_list, members

# Decoding a dictionary or a run can multiply a batch's size.
_BATCH_ROWS = 128 << 10
_MAX_DECIMAL_DIGITS = 38
_PLAIN = {
    pa.string_view(): pa.string(),
    pa.binary_view(): pa.binary(),
    pa.float16(): pa.float32(),
    pa.date64(): pa.date32(),
    pa.time32("s"): pa.time64("us"),
    pa.time32("ms"): pa.time64("us"),
}
_REFUSED = (pa.ArrowException, ValueError, TypeError)


def plain_rows(data: Any, keep_uuid: bool = True) -> pa.RecordBatchReader:
    """Return a table, a batch, a list of batches or any Arrow stream in its `plain_schema`.

    The schema is checked at once, and the rows as they are read.
    """
    given, batches = _batches_of(data)
    schema = plain_schema(given, keep_uuid)
    return pa.RecordBatchReader.from_batches(schema, _plain_batches(batches, schema))


def plain_schema(schema: pa.Schema, keep_uuid: bool = True) -> pa.Schema:
    """Return the schema in plain types. Without `keep_uuid`, a UUID is binary."""
    if not len(schema):
        raise InvalidInputError("the data has no columns")
    return pa.schema(_plain_fields(list(schema), (), keep_uuid), schema.metadata)


def _batches_of(data: Any) -> tuple[pa.Schema, Iterable[pa.RecordBatch]]:
    try:
        if isinstance(data, pa.Table):
            return data.schema, data.to_batches()
        if isinstance(data, list | tuple) and data:
            parts = [_batches_of(part) for part in data]
            return parts[0][0], (batch for _, batches in parts for batch in batches)
        if hasattr(data, "__arrow_c_array__"):
            batch = data if isinstance(data, pa.RecordBatch) else pa.record_batch(data)
            return batch.schema, [batch]
        if not isinstance(data, pa.RecordBatchReader):
            data = pa.RecordBatchReader.from_stream(data)
    except InvalidInputError:
        raise
    except _REFUSED as error:
        raise InvalidInputError(
            f"cannot write a {type(data).__name__}: give an Arrow table, batch or stream ({error})"
        ) from error
    return data.schema, data


def _plain_batches(
    batches: Iterable[pa.RecordBatch], schema: pa.Schema
) -> Iterator[pa.RecordBatch]:
    columns, names = columns_by_name(schema), sorted(schema.names)
    for batch in batches:
        if sorted(batch.schema.names) != names:
            raise InvalidInputError(
                f"one batch has the columns {batch.schema.names}, and the first {schema.names}"
            )
        for start in range(0, batch.num_rows, _BATCH_ROWS):
            arrays = members(batch.slice(start, _BATCH_ROWS).to_struct_array(), columns)
            for array, column in zip(arrays, columns, strict=True):
                _check_values(array, column.name)
            yield pa.RecordBatch.from_arrays(arrays, schema=schema)


def _check_values(array: pa.Array, name: str) -> None:
    """Arrow can hold text that is not UTF-8 and decimals with too many digits. Readers cannot."""
    try:
        array.validate(full=True)
    except pa.ArrowException as error:
        raise InvalidInputError(f"column {name!r} holds an invalid value: {error}") from error


def _plain_fields(
    fields: Sequence[pa.Field], parents: tuple[str, ...], keep_uuid: bool
) -> list[pa.Field]:
    for name, count in Counter(field.name for field in fields).items():
        if count > 1:
            raise InvalidInputError(f"the data has the column {'.'.join((*parents, name))!r} twice")
    return [_plain_field(field, (*parents, field.name), keep_uuid) for field in fields]


def _plain_field(field: pa.Field, path: tuple[str, ...], keep_uuid: bool) -> pa.Field:
    # An extension type that this process does not know shows only in the field's metadata.
    metadata = {k: v for k, v in (field.metadata or {}).items() if b"ARROW:extension:" not in k}
    kind = _plain_type(field.type, path, keep_uuid)
    return pa.field(field.name, kind, field.nullable, metadata or None)


def _plain_type(kind: pa.DataType, path: tuple[str, ...], keep_uuid: bool) -> pa.DataType:
    types, name = pa.types, ".".join(path)
    if len(path) > MAX_SCHEMA_DEPTH:
        raise InvalidInputError(f"column {path[0]!r} nests more than {MAX_SCHEMA_DEPTH} deep")
    if isinstance(kind, pa.UuidType):
        return kind if keep_uuid else pa.binary()
    if isinstance(kind, pa.Bool8Type):
        return pa.bool_()
    if isinstance(kind, pa.BaseExtensionType):
        return _plain_type(kind.storage_type, path, keep_uuid)
    if isinstance(kind, pa.DictionaryType | pa.RunEndEncodedType):
        return _plain_type(kind.value_type, path, keep_uuid)
    if is_any_list(kind):
        is_large = types.is_large_list(kind) or types.is_large_list_view(kind)
        kind = (pa.large_list if is_large else pa.list_)(kind.value_field)
    if children := child_fields(kind):
        return nested_type(kind, _plain_fields(children, path, keep_uuid))
    if types.is_struct(kind):
        raise InvalidInputError(f"column {name!r} is a struct with no fields; give it one")
    if types.is_union(kind) or types.is_interval(kind) or types.is_duration(kind):
        raise InvalidInputError(f"column {name!r} is {kind}, which a table cannot hold; cast it")
    if types.is_decimal(kind) and kind.precision <= _MAX_DECIMAL_DIGITS:
        return pa.decimal128(kind.precision, kind.scale)
    if types.is_timestamp(kind) and kind.tz:  # Tables keep the instant, and no zone.
        return pa.timestamp(kind.unit, "UTC")
    return _PLAIN.get(kind, kind)
