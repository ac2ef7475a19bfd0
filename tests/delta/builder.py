"""Writes Delta tables as Spark does, with the features that deltalake cannot write."""

import json
import math
import re
import struct
import uuid
import zlib
from datetime import date, datetime
from decimal import Decimal
from urllib.parse import quote

import deltalake
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyroaring import BitMap64

from lakehouse_offload.model.columns import child_fields, nested_type
from tests.oldest import OLD_DELTALAKE

FEATURES = ["columnMapping", "deletionVectors", "timestampNtz"] + ["typeWidening"] * (
    not OLD_DELTALAKE
)
_ID, _PHYSICAL_NAME = b"delta.columnMapping.id", b"delta.columnMapping.physicalName"
_Z85 = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"


class TableBuilder:
    """`schema` is the current one. A field keeps its identity while it keeps its metadata."""

    def __init__(self, path, schema, mapping="name", partition_by=(), features=FEATURES):
        self.path, self.mapping, self.partition_by = path, mapping, list(partition_by)
        self.version, self.files, self._last_id = -1, [], 0
        self.configuration = {}
        (path / "_delta_log").mkdir(parents=True)
        versions = {"minReaderVersion": 3, "minWriterVersion": 7}
        protocol = {**versions, "readerFeatures": features, "writerFeatures": features}
        self.set_schema(schema, {"protocol": protocol})

    def commit(self, *actions):
        self.version += 1
        log = self.path / "_delta_log" / f"{self.version:020}.json"
        log.write_text("\n".join(map(json.dumps, actions)))

    def set_schema(self, fields, *other_actions):
        self.schema = pa.schema([self._identified(field) for field in fields])
        described = deltalake.Schema.from_arrow(self.schema).to_json()
        described = re.sub(r'(columnMapping\.id":)"(\d+)"', r"\1\2", described)
        configuration = {
            **self.configuration,
            "delta.columnMapping.mode": self.mapping,
            "delta.columnMapping.maxColumnId": str(self._last_id),
        }
        metadata = {
            "id": "built",
            "format": {"provider": "parquet", "options": {}},
            "schemaString": described,
            "partitionColumns": self.partition_by,
            "configuration": configuration,
        }
        self.commit(*other_actions, {"metaData": metadata})

    def append(self, rows, row_group_size=None, partition=None, stats=None):
        """Add one file. `partition` holds the log's text for each partition column."""
        if not isinstance(rows, pa.Table):
            kept = [field for field in self.schema if field.name not in self.partition_by]
            rows = pa.Table.from_pylist(rows, pa.schema(kept))
        fields = [self.schema.field(name) for name in rows.column_names]
        stored = [self._stored(field) for field in fields]
        arrays = [
            column.combine_chunks().view(field.type)
            for column, field in zip(rows.columns, stored, strict=True)
        ]
        name = f"part {len(self.files)}%.parquet"
        data = pa.table(arrays, schema=pa.schema(stored))
        pq.write_table(data, self.path / name, row_group_size=row_group_size, store_schema=False)
        logical = self._as_logged(fields, data)
        add = {
            "path": quote(name),
            "partitionValues": {
                self._physical_name(self.schema.field(key)): text
                for key, text in (partition or {}).items()
            },
            "size": (self.path / name).stat().st_size,
            "modificationTime": 0,
            "dataChange": True,
            "stats": stats or _json({"numRecords": len(rows), **_statistics(logical)}),
        }
        self.files.append(add)
        self.commit({"add": add})

    def delete(self, file, positions, storage="u"):
        """Give a file a deletion vector: inline (i), or in a file named by uuid (u) or path (p)."""
        data = struct.pack("<I", 1681511377) + BitMap64(positions).serialize()
        vector = {"storageType": storage, "sizeInBytes": len(data), "cardinality": len(positions)}
        if storage == "i":
            vector["pathOrInlineDv"] = _z85(data)
        else:
            key = uuid.uuid4()
            path = self.path / "ab" / f"deletion_vector_{key}.bin"
            path.parent.mkdir(exist_ok=True)
            framed = struct.pack(">I", len(data)) + data + struct.pack(">I", zlib.crc32(data))
            path.write_bytes(b"\1" + framed)
            name = path.as_uri() if storage == "p" else "ab" + _z85(key.bytes)
            vector |= {"pathOrInlineDv": name, "offset": 1}
        old = self.files[file]
        remove = {key: old[key] for key in ("path", "dataChange", "deletionVector") if key in old}
        self.files[file] = {**old, "deletionVector": vector}
        self.commit({"remove": remove}, {"add": self.files[file]})

    def _identified(self, field, named=True):
        if children := child_fields(field.type):
            in_struct = pa.types.is_struct(field.type)
            children = [self._identified(child, in_struct) for child in children]
            field = field.with_type(nested_type(field.type, children))
        if not named or field.metadata:
            return field
        self._last_id += 1
        if self.mapping == "none":
            return field.with_metadata({"identity": f"n{self._last_id}"})
        return field.with_metadata({_ID: str(self._last_id), _PHYSICAL_NAME: f"c-{self._last_id}"})

    def _physical_name(self, field):
        return (field.metadata or {}).get(_PHYSICAL_NAME, field.name.encode()).decode()

    def _stored(self, field, misleading=True):
        """Files mislead a reader that matches by the wrong means: in id mode, by their names."""
        kind = field.type
        if children := child_fields(kind):
            kind = nested_type(kind, [self._stored(child, misleading) for child in children])
        name, metadata = self._physical_name(field), None
        if _ID in (field.metadata or {}) and misleading:
            number = int(field.metadata[_ID])
            name = f"c-{number + 1}" if self.mapping == "id" else name
            metadata = {"PARQUET:field_id": str(number + (self.mapping == "name"))}
        return pa.field(name, kind, field.nullable, metadata)

    def _as_logged(self, fields, data):
        named = [self._stored(field, misleading=False) for field in fields]
        return {f.name: c.chunk(0).view(f.type) for f, c in zip(named, data.columns, strict=True)}


def _statistics(arrays):
    found = {"minValues": {}, "maxValues": {}, "nullCount": {}}
    for name, array in arrays.items():
        if pa.types.is_struct(array.type):
            inner = _statistics(dict(zip(array.type.names, array.flatten(), strict=True)))
            for key, values in inner.items():
                found[key][name] = values
            continue
        found["nullCount"][name] = array.null_count
        if pa.types.is_nested(array.type) or array.type in (pa.binary(), pa.bool_()):
            continue
        lower, upper = (end.as_py() for end in pc.min_max(array).values())
        if pa.types.is_floating(array.type) and pc.any(pc.is_nan(array)).as_py():
            upper = math.nan
        if isinstance(lower, str):
            lower, upper = lower[:32], upper[:32] + "\ufffd" * (len(upper) > 32)
        if array.type == pa.float32() and lower is not None:
            lower, upper = (
                float(pa.scalar(v, "f4").cast("string").as_py()) for v in (lower, upper)
            )
        if lower is not None:
            found["minValues"][name], found["maxValues"][name] = lower, upper
    return found


def _json(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{json.dumps(key)}:{_json(v)}" for key, v in value.items()) + "}"
    if isinstance(value, Decimal):
        return f"{value:f}"
    if isinstance(value, datetime):
        return json.dumps(value.isoformat(timespec="milliseconds"))
    if isinstance(value, date):
        return json.dumps(value.isoformat())
    text = json.dumps(value)
    return f'"{text}"' if isinstance(value, float) and not math.isfinite(value) else text


def _z85(data):
    padded = data + bytes(-len(data) % 4)
    words = struct.unpack(f">{len(padded) // 4}I", padded)
    return "".join(_Z85[word // 85**power % 85] for word in words for power in range(4, -1, -1))
