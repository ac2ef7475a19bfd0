"""Encodes manifests and manifest lists as Avro files.

pyiceberg's writers make no delete manifests and drop their `referenced_data_file`. They also give
`equality_ids` the wrong type, repeat the names of Avro types, and take -0.0 and 0.0 for one bound.
"""

import io
import json
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any
from uuid import UUID

from pyiceberg.avro.codecs import KNOWN_CODECS, AvroCompressionCodec
from pyiceberg.avro.encoder import BinaryEncoder
from pyiceberg.avro.file import MAGIC, META_SCHEMA, SYNC_SIZE
from pyiceberg.avro.resolver import construct_writer, resolve_writer
from pyiceberg.manifest import (
    DATA_FILE_TYPE,
    MANIFEST_LIST_FILE_SCHEMAS,
    ManifestContent,
    ManifestEntry,
    ManifestEntryStatus,
    ManifestFile,
    PartitionFieldSummary,
    data_file_with_partition,
    manifest_entry_schema_with_data_file,
)
from pyiceberg.schema import Schema
from pyiceberg.table import TableProperties
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.typedef import Record, TableVersion
from pyiceberg.types import IcebergType, IntegerType, ListType, StructType, UUIDType
from pyiceberg.utils.schema_conversion import AvroSchemaConversion

from lakehouse_offload.formats.iceberg.write.metrics import bound_bytes
from lakehouse_offload.formats.iceberg.write.specs import schemas_by_age, spec_to_write, values_of

_BLOCK_RECORDS = 500
_CODECS: Mapping[str, AvroCompressionCodec] = {
    "uncompressed": "null",
    "null": "null",
    "zstd": "zstandard",
    "zstandard": "zstandard",
}
_FILE_FIELDS = [field.name for field in DATA_FILE_TYPE[3].fields]


def encode_manifest(
    metadata: TableMetadata,
    location: str,
    snapshot_id: int,
    spec_id: int,
    content: ManifestContent,
    entries: Sequence[ManifestEntry],
) -> tuple[bytes, ManifestFile]:
    """Return a manifest of the table's next snapshot, and its row in the manifest list."""
    spec = spec_to_write(metadata, spec_id)
    partition_type = spec.partition_type(metadata.schema())
    kinds = [field.field_type for field in partition_type.fields]
    partitions = [_partition(entry.data_file.partition, kinds) for entry in entries]
    # A reader may bind the spec to this schema, so it should have the spec's columns.
    schema = max(
        schemas_by_age(metadata),
        key=lambda old: sum(bool(old.find_column_name(f.source_id)) for f in spec.fields),
    )
    encoded = _avro(
        metadata,
        "manifest_entry",
        _entry_schema(metadata.format_version, partition_type, content),
        _entry_schema(3, partition_type, content),
        list(map(_record, entries, partitions)),
        {
            "schema": schema.model_dump_json(),
            "schema-id": schema.schema_id,
            "partition-spec": f"[{','.join(field.model_dump_json() for field in spec.fields)}]",
            "partition-spec-id": spec_id,
            "content": ManifestContent(content).name.lower(),
        },
    )
    counts = {}
    for status in ManifestEntryStatus:
        rows = [entry.data_file.record_count for entry in entries if entry.status == status]
        counts[f"{status.name.lower()}_files_count"] = len(rows)
        counts[f"{status.name.lower()}_rows_count"] = sum(rows)
    sequence_number = metadata.next_sequence_number()
    ages = (e.sequence_number for e in entries if e.status != ManifestEntryStatus.DELETED)
    summaries = [_summary(kind, [row[at] for row in partitions]) for at, kind in enumerate(kinds)]
    return encoded, ManifestFile.from_args(
        manifest_path=location,
        manifest_length=len(encoded),
        partition_spec_id=spec_id,
        content=content,
        sequence_number=sequence_number,
        min_sequence_number=min((age for age in ages if age is not None), default=sequence_number),
        added_snapshot_id=snapshot_id,
        partitions=None if any(summary is None for summary in summaries) else summaries,
        **counts,  # type: ignore[arg-type]
    )


def encode_manifest_list(
    metadata: TableMetadata,
    snapshot_id: int,
    parent_id: int | None,
    manifests: Sequence[ManifestFile],
) -> bytes:
    header = {"snapshot-id": snapshot_id, "parent-snapshot-id": json.dumps(parent_id)}
    if metadata.format_version > 1:
        header["sequence-number"] = metadata.next_sequence_number()
    schema = MANIFEST_LIST_FILE_SCHEMAS[metadata.format_version]
    return _avro(
        metadata, "manifest_file", schema, MANIFEST_LIST_FILE_SCHEMAS[2], manifests, header
    )


def _entry_schema(
    version: TableVersion, partition_type: StructType, content: ManifestContent
) -> Schema:
    ids = ListType(136, IntegerType(), element_required=True)
    fields = [
        field.model_copy(update={"field_type": ids}) if field.name == "equality_ids" else field
        for field in data_file_with_partition(partition_type, version).fields
    ]
    if version == 2 and content == ManifestContent.DELETES:
        fields.append(DATA_FILE_TYPE[3].fields[_FILE_FIELDS.index("referenced_data_file")])
    return manifest_entry_schema_with_data_file(version, StructType(*fields))


def _partition(record: Record, kinds: Sequence[IcebergType]) -> list[Any]:
    """Return a value for each field. Writers differ in how they hold a UUID."""
    values = values_of(record) + [None] * len(kinds)
    return [
        UUID(str(value)).bytes
        if isinstance(kind, UUIDType) and isinstance(value, str | UUID)
        else value
        for value, kind in zip(values, kinds, strict=False)
    ]


def _record(entry: ManifestEntry, partition: Sequence[Any]) -> list[Any]:
    """Return an entry with the fields of format version 3, which has those of all others."""
    file = values_of(entry.data_file)
    file += [None] * (len(_FILE_FIELDS) - len(file))
    file[_FILE_FIELDS.index("partition")] = partition
    return [*values_of(entry)[:-1], file]


def _summary(kind: IcebergType, values: Sequence[Any]) -> PartitionFieldSummary | None:
    """Return None where no bounds hold for every reader: a missing bound would mean all null."""
    ordinary = [value for value in values if value is not None and value == value]
    has_nan = any(value != value for value in values)
    if not ordinary:
        return PartitionFieldSummary(None in values, has_nan, None, None)
    order = _with_sign if isinstance(ordinary[0], float) else None
    ends = min(ordinary, key=order), max(ordinary, key=order)
    if isinstance(kind, UUIDType) and ends != (
        min(ordinary, key=_as_in_java),
        max(ordinary, key=_as_in_java),
    ):
        return None
    return PartitionFieldSummary(None in values, has_nan, *(bound_bytes(kind, end) for end in ends))


def _with_sign(value: float) -> tuple[float, float]:
    return value, math.copysign(1, value)


def _as_in_java(uuid: bytes) -> tuple[int, ...]:
    return tuple(int.from_bytes(half, "big", signed=True) for half in (uuid[:8], uuid[8:]))


def _avro(
    metadata: TableMetadata,
    name: str,
    schema: Schema,
    record_schema: Schema,
    records: Sequence[Any],
    header: Mapping[str, object],
) -> bytes:
    """Write the fields that `schema` has, of records that are laid out as `record_schema`."""
    wanted = metadata.properties.get(TableProperties.WRITE_AVRO_COMPRESSION, "")
    codec_name = _CODECS.get(wanted.strip().lower(), "deflate")
    codec = KNOWN_CODECS[codec_name]
    header = {
        **header,
        "format-version": metadata.format_version,
        "avro.codec": codec_name,
        "avro.schema": json.dumps(
            _named_apart(AvroSchemaConversion().iceberg_to_avro(schema, name))
        ),
    }
    sync_marker = os.urandom(SYNC_SIZE)
    file = BinaryEncoder(output := io.BytesIO())
    texts = {key: str(value) for key, value in header.items()}
    construct_writer(META_SCHEMA).write(file, Record(MAGIC, texts, sync_marker))
    writer = resolve_writer(record_schema=record_schema, file_schema=schema)
    for start in range(0, len(records), _BLOCK_RECORDS):
        some = records[start : start + _BLOCK_RECORDS]
        encoder = BinaryEncoder(block := io.BytesIO())
        for record in some:
            writer.write(encoder, record)
        file.write_int(len(some))
        file.write_bytes(codec.compress(block.getvalue())[0] if codec else block.getvalue())
        file.write(sync_marker)
    return output.getvalue()


def _named_apart(node: Any, field_id: int = 0) -> Any:
    """Avro defines each name once, and two partition fields may have the same fixed type."""
    if isinstance(node, list):
        return [_named_apart(item, field_id) for item in node]
    if not isinstance(node, dict):
        return node
    if node.get("type") == "fixed":
        return {**node, "name": f"{node['name']}_{field_id}"}
    return {key: _named_apart(item, node.get("field-id", field_id)) for key, item in node.items()}
