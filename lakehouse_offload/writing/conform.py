"""Brings batches into a table's schema: its columns, in its order and of its types."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from lakehouse_offload.errors import InvalidInputError
from lakehouse_offload.model.columns import Column, child_fields, is_list, schema_of
from lakehouse_offload.model.values import storage_type

_BATCH_BYTES = 8 << 20


def conformed(
    batches: Iterable[pa.RecordBatch], columns: Sequence[Column]
) -> Iterator[pa.RecordBatch]:
    """Yield the rows in small batches that all have one schema. Fields match by name.

    Strings, binaries and lists are large where the first batch has them large: files record that,
    and pyiceberg hands it back to readers.
    """
    fitted: list[Column] | None = None
    for batch in batches:
        if not batch.num_rows:
            continue
        fitted = fitted or _fitted(columns, list(batch.schema))
        step = max(1, batch.num_rows * _BATCH_BYTES // max(1, batch.nbytes))
        for start in range(0, batch.num_rows, step):
            arrays = _members(batch.slice(start, step).to_struct_array(), fitted)
            for array, column in zip(arrays, fitted, strict=True):
                _check_required(array, column, column.name)
            yield pa.RecordBatch.from_arrays(arrays, schema=schema_of(fitted))


def _fitted(columns: Sequence[Column], given: Sequence[pa.Field]) -> list[Column]:
    types = {field.name: field.type for field in given}
    return [_fit(column, types.get(column.name, pa.null())) for column in columns]


def _fit(column: Column, given: pa.DataType) -> Column:
    def retyped(kind: pa.DataType) -> Column:
        return replace(column, field=column.field.with_type(kind))

    if column.type in (pa.string(), pa.large_string()):
        return retyped(given if given == pa.large_string() else pa.string())
    if column.type in (pa.binary(), pa.large_binary()):
        return retyped(given if given == pa.large_binary() else pa.binary())
    if not column.children:
        return retyped(storage_type(column.type))  # pyarrow's kernels stumble on nested UUIDs.
    fields = child_fields(given)
    if pa.types.is_struct(column.type):
        return column.with_children(_fitted(column.children, fields))
    kinds = [field.type for field in fields] or [pa.null()] * len(column.children)
    children = [_fit(child, kind) for child, kind in zip(column.children, kinds, strict=True)]
    if is_list(column.type):
        build = pa.large_list if pa.types.is_large_list(given) else pa.list_
        return retyped(build(pa.null())).with_children(children)
    return column.with_children(children)


def _members(struct: pa.StructArray, columns: Sequence[Column]) -> list[pa.Array]:
    return [
        _converted(struct.field(column.name), column)
        if struct.type.get_field_index(column.name) >= 0
        else _defaults(column, len(struct))
        for column in columns
    ]


def _defaults(column: Column, count: int) -> pa.Array:
    if column.default is None:
        return pa.nulls(count, column.type)
    return _converted(pa.repeat(column.default, count), column)


def _converted(array: pa.Array, column: Column) -> pa.Array:
    """Rebuild nested arrays here: pyarrow's cast rejects a required field of a null struct."""
    if pa.types.is_null(array.type):
        return pa.nulls(len(array), column.type)
    if not column.children:
        return _cast(array, column)
    mask = array.is_null() if array.null_count else None
    if pa.types.is_struct(column.type):
        members = _members(array, column.children)
        return pa.StructArray.from_arrays(members, fields=list(column.type), mask=mask)
    if pa.types.is_map(column.type):
        array = pa.concat_arrays([array])  # Drops the entries that lie outside a slice.
        keys, items = map(_converted, (array.keys, array.items), column.children)
        return pa.MapArray.from_arrays(array.offsets, keys, items, type=column.type, mask=mask)
    if pa.types.is_list(array.type) or pa.types.is_large_list(array.type):
        array = pa.concat_arrays([array])
        offsets, values = array.offsets, array.values
    else:
        ends = pc.cumulative_sum(array.value_lengths().cast(pa.int64()).fill_null(0))
        offsets, values = pa.concat_arrays([pa.array([0], pa.int64()), ends]), array.flatten()
    values = _converted(values, column.children[0])
    kind = pa.LargeListArray if pa.types.is_large_list(column.type) else pa.ListArray
    return kind.from_arrays(offsets, values, type=column.type, mask=mask)


def _cast(array: pa.Array, column: Column) -> pa.Array:
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    if array.type == column.type:
        return array
    try:
        # Callers have applied their format's rule on whether nanoseconds may be dropped.
        return pc.cast(array, options=pc.CastOptions(column.type, allow_time_truncate=True))
    except pa.ArrowException as error:
        raise InvalidInputError(
            f"column {column.name!r} is {column.type}, which the data does not fit: {error}"
        ) from error


def _check_required(array: pa.Array, column: Column, name: str) -> None:
    if array.null_count and not column.field.nullable:
        raise InvalidInputError(f"column {name!r} is required, but the data holds nulls")
    if not any(map(_requires_anything, column.children)):
        return
    present = array.drop_null()
    if pa.types.is_struct(column.type):
        members = present.flatten()
    elif pa.types.is_map(column.type):
        members = [present.keys, present.items]
    else:
        members = [present.flatten()]
    for member, child in zip(members, column.children, strict=True):
        _check_required(member, child, f"{name}.{child.name}")


def _requires_anything(column: Column) -> bool:
    return not column.field.nullable or any(map(_requires_anything, column.children))
