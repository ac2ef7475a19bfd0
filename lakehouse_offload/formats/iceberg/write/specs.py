"""Partition specs in a form under which every manifest can be written."""

from typing import Any
from urllib.parse import quote_plus

from pyiceberg.partitioning import PartitionSpec
from pyiceberg.schema import Schema
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.transforms import UnknownTransform, VoidTransform
from pyiceberg.typedef import Record
from pyiceberg.types import IntegerType, NestedField, StructType

from lakehouse_offload.errors import UnsupportedError


class _TypedSpec(PartitionSpec):
    """pyiceberg gives the field of a dropped column a type that makes the manifest unreadable,
    and lets no field of a required column be null, though a void one always is."""

    _struct: StructType

    def partition_type(self, schema: Schema) -> StructType:
        return self._struct

    def partition_to_path(self, data: Record, schema: Schema) -> str:
        try:
            return super().partition_to_path(data, schema)
        except (OverflowError, ValueError):  # Python has no dates outside the years 1 to 9999.
            return "-".join(map(quote_plus, map(str, values_of(data))))


def values_of(record: Record) -> list[Any]:
    return [record[position] for position in range(len(record))]


def schemas_by_age(metadata: TableMetadata) -> list[Schema]:
    """Return the current schema, then the others from the newest to the oldest."""
    return [metadata.schema(), *sorted(metadata.schemas, key=lambda old: -old.schema_id)]


def writable_spec(metadata: TableMetadata, spec_id: int) -> PartitionSpec | None:
    """Return None if the type of some partition field cannot be known."""
    spec = metadata.specs()[spec_id]
    schemas = schemas_by_age(metadata)
    fields = []
    for field in spec.fields:
        having = (schema for schema in schemas if schema.find_column_name(field.source_id))
        if (schema := next(having, None)) is not None and not isinstance(
            field.transform, UnknownTransform
        ):
            kind = field.transform.result_type(schema.find_type(field.source_id))
        elif isinstance(field.transform, VoidTransform):
            kind = IntegerType()
        else:
            return None
        fields.append(NestedField(field.field_id, field.name, kind, required=False))
    typed = _TypedSpec(*spec.fields, spec_id=spec_id)  # type: ignore[call-arg]
    typed._struct = StructType(*fields)
    return typed


def spec_to_write(metadata: TableMetadata, spec_id: int) -> PartitionSpec:
    if (spec := writable_spec(metadata, spec_id)) is None:
        raise UnsupportedError(
            f"cannot write files of partition spec {spec_id}: the type of one of its fields is "
            "unknown; write with the engine that made the table"
        )
    return spec
