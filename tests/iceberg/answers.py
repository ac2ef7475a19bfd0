"""The right answer: pyiceberg's own filter, applied in memory to all live rows."""

import pyarrow as pa
from pyiceberg import types as t
from pyiceberg.expressions import parser
from pyiceberg.expressions.visitors import bind
from pyiceberg.io.pyarrow import expression_to_pyarrow
from pyiceberg.schema import Schema

from lakehouse_offload.model.columns import child_fields, nested_type


def schema_of(**types):
    """Return a schema of optional columns, numbered from 1."""
    return Schema(*(t.NestedField(n, *column) for n, column in enumerate(types.items(), 1)))


def filtered(rows, schema, row_filter):
    expression = parser.parse(row_filter) if isinstance(row_filter, str) else row_filter
    # Arrow compares no UUIDs, but their bytes.
    schema = Schema(*_without_uuids(schema.as_struct()).fields)
    plain = rows.cast(pa.schema(list(plain_type(pa.struct(rows.schema)))))
    return plain.filter(expression_to_pyarrow(bind(schema, expression, True), schema))


def listed(rows):
    """Return rows as text, in which NaN equals NaN and -0.0 differs from 0.0."""
    plain = rows.cast(pa.schema(list(plain_type(pa.struct(rows.schema)))))
    return [repr(row) for row in plain.to_pylist()]


def plain_type(kind):
    if fields := child_fields(kind):
        return nested_type(kind, [field.with_type(plain_type(field.type)) for field in fields])
    return pa.binary(16) if kind == pa.uuid() else kind


def _without_uuids(kind):
    if isinstance(kind, t.StructType):
        return t.StructType(
            *(
                t.NestedField(f.field_id, f.name, _without_uuids(f.field_type), f.required)
                for f in kind.fields
            )
        )
    return t.FixedType(16) if isinstance(kind, t.UUIDType) else kind
