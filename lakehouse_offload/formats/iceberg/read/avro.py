"""Reads the Avro files that hold a table's metadata, into pyiceberg's records.

pyiceberg's own reader resolves the schema anew for every file, rounds doubles to 32 bits, and takes
a truncated file for a shorter one, which loses rows.
"""

import json
import struct
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache
from typing import Any

import pyarrow as pa
from pyiceberg.avro.codecs import KNOWN_CODECS
from pyiceberg.avro.decoder import BinaryDecoder, StreamingBinaryDecoder, new_decoder
from pyiceberg.avro.file import MAGIC, META_SCHEMA, SYNC_SIZE
from pyiceberg.avro.reader import DoubleReader, Reader
from pyiceberg.avro.resolver import ReadSchemaResolver, SchemaPartnerAccessor, construct_reader
from pyiceberg.schema import Schema, visit_with_partner
from pyiceberg.typedef import StructProtocol
from pyiceberg.types import DoubleType, IcebergType
from pyiceberg.utils.schema_conversion import AvroSchemaConversion

from lakehouse_offload.errors import UnreadableError

_HEADER_READER = construct_reader(META_SCHEMA)


@dataclass(frozen=True, eq=False)
class RecordKind:
    """The schema to read, with the classes of its structs and enumerations by field id."""

    schema: Schema
    classes: dict[int, Callable[..., StructProtocol]]
    enumerations: dict[int, Callable[..., Enum]]


def read_records(location: str, content: bytes, kind: RecordKind) -> list[Any]:
    """Return all records of a file."""
    try:
        return list(_records(content, kind))
    except Exception as error:  # each codec and each decoder fails in its own way
        raise UnreadableError(
            f"{location} is damaged or is no Iceberg metadata: {error}"
        ) from error


def _records(content: bytes, kind: RecordKind) -> Iterator[Any]:
    if not content.startswith(MAGIC):
        raise ValueError("it is not an Avro file")
    # The compiled decoder checks no lengths, so it is given whole blocks only.
    container = StreamingBinaryDecoder(content)
    _, header, sync_marker = _HEADER_READER.read(container)
    reader = _reader(header["avro.schema"], kind)
    while container.tell() < len(content):
        count, block = container.read_int(), container.read_bytes()
        if container.read(SYNC_SIZE) != sync_marker:
            raise ValueError("a block does not end where it should")
        if count:
            decoder = new_decoder(_decompressed(block, header.get("avro.codec", "null")))
            for _ in range(count):
                yield reader.read(decoder)


def _decompressed(block: bytes, codec_name: str) -> bytes:
    if codec_name != "snappy":
        codec = KNOWN_CODECS[codec_name]  # type: ignore[index]
        return codec.decompress(block) if codec else block
    # Impala's codec, for which pyiceberg needs another package. It opens with the plain size.
    size = 0
    for position, byte in enumerate(block[:5]):
        size |= (byte & 0x7F) << 7 * position
        if byte < 0x80:
            break
    plain: bytes = pa.decompress(block[:-4], size, "snappy", asbytes=True)
    if zlib.crc32(plain) != int.from_bytes(block[-4:], "big"):
        raise ValueError("a block fails its checksum")
    return plain


@lru_cache(maxsize=64)
def _reader(avro_schema: str, kind: RecordKind) -> Reader:
    written = AvroSchemaConversion().avro_to_iceberg(json.loads(avro_schema, object_hook=_plain))
    resolver = _Resolver(kind.classes, kind.enumerations)
    return visit_with_partner(written, kind.schema, resolver, _Partners())  # type: ignore


def _plain(node: dict[str, Any]) -> dict[str, Any]:
    """Drop the logical types that pyiceberg refuses or misreads."""
    logical = node.get("logicalType")
    if logical == "timestamp-nanos" or (logical == "uuid" and node["type"] == "string"):
        del node["logicalType"]
    return node


class _Partners(SchemaPartnerAccessor):
    """Skips nested fields that the schema being read lacks, as early writers' `sort_columns`."""

    def field_partner(
        self, partner: IcebergType | None, field_id: int, field_name: str
    ) -> IcebergType | None:
        return None if partner is None else super().field_partner(partner, field_id, field_name)

    def list_element_partner(self, partner_list: IcebergType | None) -> IcebergType | None:
        return None if partner_list is None else super().list_element_partner(partner_list)

    def map_key_partner(self, partner_map: IcebergType | None) -> IcebergType | None:
        return None if partner_map is None else super().map_key_partner(partner_map)

    def map_value_partner(self, partner_map: IcebergType | None) -> IcebergType | None:
        return None if partner_map is None else super().map_value_partner(partner_map)


class _ExactDoubleReader(DoubleReader):
    def read(self, decoder: BinaryDecoder) -> float:
        return float(struct.unpack("<d", decoder.read(8))[0])


class _Resolver(ReadSchemaResolver):
    def visit_double(self, double_type: DoubleType, partner: IcebergType | None) -> Reader:
        return _ExactDoubleReader()  # type: ignore[no-untyped-call]
