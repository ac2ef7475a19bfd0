"""Writes Iceberg tables of every version and with every kind of delete, and knows their live rows.

Rows are dicts by name. Dates and times are ticks, and UUIDs are bytes.
"""

import struct
import uuid
import zlib
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg import manifest as m
from pyiceberg import types as t
from pyiceberg.avro.file import AvroOutputFile
from pyiceberg.catalog.noop import NoopCatalog
from pyiceberg.io import pyarrow as arrow
from pyiceberg.partitioning import PartitionField, PartitionSpec
from pyiceberg.schema import Schema
from pyiceberg.table import StaticTable
from pyiceberg.table.metadata import TableMetadataUtil
from pyiceberg.transforms import parse_transform
from pyiceberg.typedef import Record
from pyroaring import BitMap64

from tests.iceberg.answers import plain_type

POSITION_DELETES = Schema(
    t.NestedField(2147483546, "file_path", t.StringType(), required=True),
    t.NestedField(2147483545, "pos", t.LongType(), required=True),
)


@dataclass
class WrittenFile:
    location: str
    spec: PartitionSpec
    partition: Record
    rows: list
    """By field id, so that they outlive changes of the schema."""
    deleted: set = field(default_factory=set)
    deleted_by_position: set = field(default_factory=set)
    vector: object = None


class TableBuilder:
    def __init__(self, folder, schema, version=2, row_group_rows=1000, properties=None):
        self.folder, self.version, self.row_group_rows = folder, version, row_group_rows
        self.properties = properties or {}
        self.io = arrow.PyArrowFileIO()
        self.schemas, self.specs = [], [PartitionSpec(spec_id=0)]
        self.files, self.manifests, self.snapshots = [], [], []
        self.evolve(schema)

    def evolve(self, schema):
        self.schema = Schema(*schema.fields, schema_id=len(self.schemas))
        self.schemas.append(self.schema)

    def partition_by(self, *transforms):
        """Take pairs such as ("x", "bucket[4]")."""
        first_id = 1000 + sum(len(spec.fields) for spec in self.specs)
        fields = [
            PartitionField(self.schema.find_field(name).field_id, n, parse_transform(how), f"p{n}")
            for n, (name, how) in enumerate(transforms, first_id)
        ]
        self.specs.append(PartitionSpec(*fields, spec_id=len(self.specs)))

    def append(self, rows, omit=(), field_ids=True, **entry):
        """`omit` names columns to leave out of the files, and `entry` overrides their entries."""
        spec, groups = self.specs[-1], {}
        for row in rows:
            row = by_id(row, self.schema.as_struct())
            groups.setdefault(self._partition_of(row, spec), []).append(row)
        stored = Schema(*(column for column in self.schema.fields if column.name not in omit))
        added = []
        for partition, group in groups.items():
            values = [by_name(row, stored.as_struct()) for row in group]
            details = self._write(values, stored, field_ids) | entry
            self.files.append(WrittenFile(details["file_path"], spec, partition, group))
            added.append(self._data_file(m.DataFileContent.DATA, partition, **details))
        self._commit("append", [(spec, m.ManifestContent.DATA, added)])

    def delete_positions(self, matches):
        """Delete the rows that match, by position files or, in version 3, by vectors."""
        groups, manifests = {}, []
        for file in self.files:
            rows = [by_name(row, self.schema.as_struct()) for row in file.rows]
            if positions := {position for position, row in enumerate(rows) if matches(row)}:
                file.deleted |= positions
                file.deleted_by_position |= positions
                groups.setdefault((file.spec, file.partition), []).append((file, positions))
        for (spec, partition), group in groups.items():
            if self.version == 3:
                manifests += self._write_vectors([file for file, _ in group])
                continue
            rows = [{"file_path": f.location, "pos": p} for f, all_ in group for p in sorted(all_)]
            details = self._write(rows, POSITION_DELETES, metrics="full")
            entry = self._data_file(m.DataFileContent.POSITION_DELETES, partition, **details)
            manifests.append((spec, m.ManifestContent.DELETES, [entry]))
        self._commit("delete", manifests)

    def delete_keys(self, names, rows, everywhere=True):
        """Write equality deletes: global ones, or else within each row's partition."""
        key_schema = self.schema.select(*names)
        key_ids = [self.schema.find_field(name).field_id for name in names]
        spec, groups, added = self.specs[0 if everywhere else -1], {}, []
        for row in rows:
            row = by_id(row, self.schema.as_struct())
            groups.setdefault(self._partition_of(row, spec), []).append(row)
        unpartitioned = all(str(part.transform) == "void" for part in spec.fields)
        for partition, group in groups.items():
            keys = {repr([self._value(row, key_id) for key_id in key_ids]) for row in group}
            for file in self.files:
                if unpartitioned or (file.spec, file.partition) == (spec, partition):
                    file.deleted |= {
                        position
                        for position, row in enumerate(file.rows)
                        if repr([self._value(row, key_id) for key_id in key_ids]) in keys
                    }
            details = self._write([by_name(r, key_schema.as_struct()) for r in group], key_schema)
            content = m.DataFileContent.EQUALITY_DELETES
            added.append(self._data_file(content, partition, equality_ids=key_ids, **details))
        self._commit("delete", [(spec, m.ManifestContent.DELETES, added)])

    def live_rows(self):
        return [
            by_name(row, self.schema.as_struct())
            for file in self.files
            for position, row in enumerate(file.rows)
            if position not in file.deleted
        ]

    def live(self):
        return to_arrow(self.live_rows(), self.schema, field_ids=False)

    def table(self):
        metadata = {
            "format-version": self.version,
            "location": str(self.folder),
            "last-column-id": max(schema.highest_field_id for schema in self.schemas),
            "schema": self.schema,
            "schemas": self.schemas,
            "current-schema-id": self.schema.schema_id,
            "partition-spec": [],
            "partition-specs": [spec.model_dump() for spec in self.specs],
            "default-spec-id": self.specs[-1].spec_id,
            "properties": self.properties,
            "snapshots": self.snapshots,
            "current-snapshot-id": len(self.snapshots) or None,
            "sort-orders": [{"order-id": 0, "fields": []}],
        }
        parsed = TableMetadataUtil.parse_obj(metadata)
        return StaticTable(("built", "t"), parsed, str(self.folder), self.io, NoopCatalog("built"))

    def _value(self, row, field_id):
        value = by_name(row, self.schema.as_struct())
        for name in self.schema.find_column_name(field_id).split("."):
            value = None if value is None else value[name]
        return value

    def _partition_of(self, row, spec):
        values = []
        for part in spec.fields:
            transform = part.transform.transform(self.schema.find_type(part.source_id))
            values.append(transform(self._value(row, part.source_id)))
        return PartitionKey(*values)

    def _location(self, suffix):
        return f"{self.folder}/{uuid.uuid4().hex}.{suffix}"

    def _write(self, rows, schema, field_ids=True, metrics="truncate(4)"):
        location = self._location("parquet")
        pq.write_table(
            to_arrow(rows, schema, field_ids),
            location,
            row_group_size=self.row_group_rows,
            store_decimal_as_integer=True,
        )
        statistics = arrow.data_file_statistics_from_parquet_metadata(
            pq.read_metadata(location),
            arrow.compute_statistics_plan(schema, {"write.metadata.metrics.default": metrics}),
            arrow.parquet_path_to_id_mapping(schema),
        )
        return {"file_path": location, **statistics.to_serialized_dict()}

    def _write_vectors(self, files):
        location, content, manifests = self._location("puffin"), b"PFA1", []
        for file in files:
            vector = b"\xd1\xd3\x39\x64" + BitMap64(file.deleted_by_position).serialize()
            blob = struct.pack(">I", len(vector)) + vector + struct.pack(">I", zlib.crc32(vector))
            self.manifests = [
                (added, it) for added, it in self.manifests if added is not file.vector
            ]
            file.vector = [
                self._data_file(
                    m.DataFileContent.POSITION_DELETES,
                    file.partition,
                    file_path=location,
                    file_format=m.FileFormat.PUFFIN,
                    record_count=len(file.deleted_by_position),
                    referenced_data_file=file.location,
                    content_offset=len(content),
                    content_size_in_bytes=len(blob),
                )
            ]
            content += blob
            manifests.append((file.spec, m.ManifestContent.DELETES, file.vector))
        with open(location, "wb") as puffin:
            puffin.write(content)
        return manifests

    def _data_file(self, content, partition, **details):
        details = {"file_format": m.FileFormat.PARQUET, "file_size_in_bytes": 1} | details
        return m.DataFile.from_args(3, content=content, partition=partition, **details)

    def _commit(self, operation, manifests):
        number = len(self.snapshots) + 1
        self.manifests += [(it[2], self._write_manifest(number, *it)) for it in manifests]
        location = self._location("avro")
        with self._avro(location, m.MANIFEST_LIST_FILE_SCHEMAS, "manifest_file", 2) as writer:
            writer.write_block([manifest for _, manifest in self.manifests])
        self.snapshots.append(
            {
                "snapshot-id": number,
                "parent-snapshot-id": number - 1 or None,
                "sequence-number": number,
                "manifest-list": location,
                "summary": {"operation": operation},
                "schema-id": self.schema.schema_id,
            }
        )

    def _write_manifest(self, number, spec, content, files):
        schema = next(s for s in reversed(self.schemas) if _has_sources(s, spec))
        partition_type = t.StructType(
            *(
                t.NestedField(column.field_id, column.name, column.field_type)
                for column in spec.partition_type(schema).fields
            )
        )
        schemas = {
            v: m.manifest_entry_schema_with_data_file(
                v, m.data_file_with_partition(partition_type, v)
            )
            for v in (self.version, 3)
        }
        location = self._location("avro")
        with self._avro(location, schemas, "manifest_entry", 3) as writer:
            added = m.ManifestEntryStatus.ADDED
            writer.write_block([m.ManifestEntry(added, number, None, None, it) for it in files])
        summaries = m.construct_partition_summaries(spec, schema, [it.partition for it in files])
        rows = sum(file.record_count for file in files)
        size = len(self.io.new_input(location))
        counts = len(files), 0, 0, rows, 0, 0
        return m.ManifestFile(
            location,
            size,
            spec.spec_id,
            content,
            number,
            number,
            number,
            *counts,
            summaries,
            None,
            0,
        )

    def _avro(self, location, schemas, name, record_version):
        output = self.io.new_output(location)
        return AvroOutputFile(output, schemas[self.version], name, schemas[record_version])


class PartitionKey(Record):
    """A partition in which NaN equals NaN."""

    def __eq__(self, other):
        return repr(self) == repr(other)

    __hash__ = Record.__hash__


class Days(int):
    """A date, which a promotion turns into a timestamp."""


def by_id(value, kind):
    if value is None:
        return None
    if isinstance(kind, t.StructType):
        return {f.field_id: by_id(value.get(f.name), f.field_type) for f in kind.fields}
    if isinstance(kind, t.ListType):
        return [by_id(element, kind.element_type) for element in value]
    if isinstance(kind, t.MapType):
        return [(key, by_id(item, kind.value_type)) for key, item in value]
    if isinstance(kind, t.FloatType):
        return struct.unpack("f", struct.pack("f", value))[0]
    return Days(value) if isinstance(kind, t.DateType) else value


def by_name(value, kind):
    if value is None:
        return None
    if isinstance(kind, t.StructType):
        return {
            f.name: by_name(value.get(f.field_id, f.initial_default), f.field_type)
            for f in kind.fields
        }
    if isinstance(kind, t.ListType):
        return [by_name(element, kind.element_type) for element in value]
    if isinstance(kind, t.MapType):
        return [(key, by_name(item, kind.value_type)) for key, item in value]
    if isinstance(value, Days):
        return value * 86_400_000_000 if isinstance(kind, t.TimestampType) else int(value)
    return value


def to_arrow(rows, schema, field_ids=True):
    target = pa.struct(arrow.schema_to_pyarrow(schema, include_field_ids=field_ids))
    return pa.Table.from_struct_array(pa.array(rows, plain_type(target)).cast(target))


def _has_sources(schema, spec):
    return all(schema.find_column_name(part.source_id) for part in spec.fields)
