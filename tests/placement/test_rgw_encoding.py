"""The gateway's records decode in later encodings, and damaged ones fail only by falling back.

LAKEHOUSE_OFFLOAD_FUZZ_ITERATIONS raises the number of damaged records that are tried.
"""

import os
import random
import struct
from contextlib import suppress

import pytest

from lakehouse_offload.ceph.connection import connect
from lakehouse_offload.ceph.objects import ObjectName
from lakehouse_offload.errors import NotOffloadableError
from lakehouse_offload.placement.rgw_buckets import decode_entry_point, decode_instance
from lakehouse_offload.placement.rgw_encoding import Pool
from lakehouse_offload.placement.rgw_manifest import ManifestPlacement, decode_manifest
from lakehouse_offload.settings import Settings
from tests.gateway import MIB

ITERATIONS = int(os.environ.get("LAKEHOUSE_OFFLOAD_FUZZ_ITERATIONS", "2000"))


@pytest.fixture(scope="module")
def records(gateway):
    """One record of each kind, as the gateway wrote it."""
    connection, name = connect(Settings().updated(gateway.properties)), gateway.new_bucket()
    gateway.put(f"s3://{name}/file", bytes(6 * MIB), parts={1: 5 * MIB})
    with connection.ioctx("default.rgw.meta", "root") as ioctx:
        found = {"entry point": ioctx.read(name)}
        bucket = decode_entry_point(found["entry point"])
        found["instance"] = ioctx.read(f".bucket.meta.{name}:{bucket.instance}")
    with connection.ioctx("default.rgw.buckets.data") as ioctx:
        found["manifest"] = ioctx.get_xattr(f"{bucket.marker}_file", "user.rgw.manifest")
    return found


def as_version(record, version, appended=b""):
    fields = record[6:] + appended
    return struct.pack("<BBI", version, record[1], len(fields)) + fields


def with_tier(manifest, tier):
    """Ceph 18 and 20 append the name of a cloud tier and a record about it."""
    if manifest[0] == 8:
        manifest = manifest[: manifest.rindex(b"default-placement") + len(b"default-placement")]
    return as_version(manifest, 8, struct.pack("<I", len(tier)) + tier + b"\2\2\0\0\0\0")


def test_manifests_of_later_releases(records):
    manifest = records["manifest"]
    assert decode_manifest(with_tier(manifest, b"")) == decode_manifest(manifest)
    with pytest.raises(NotOffloadableError, match="cloud tier"):
        decode_manifest(with_tier(manifest, b"cloud-s3"))


@pytest.mark.parametrize("version", [2, 6, 9, 255])
def test_an_unknown_manifest_version_falls_back(records, version):
    with pytest.raises(NotOffloadableError, match=f"unknown version {version};.*copy"):
        decode_manifest(as_version(records["manifest"], version))


def test_fields_appended_to_other_records_are_skipped(records):
    later = decode_instance(as_version(records["instance"], 25, b"more"))
    assert later == decode_instance(records["instance"])
    assert later.placement_rule == "default-placement"


def damaged(record, generator):
    data = bytearray(record)
    for _ in range(generator.randint(1, 4)):
        start = generator.randrange(len(data) + 1)
        size = generator.choice([1, 1, 1, 4, 8])
        filler = generator.choice([generator.randbytes(size), bytes(size), b"\xff" * size])
        end = generator.choice([start + size] * 8 + [start, len(data)])
        data[start:end] = filler
    return bytes(data)


def locate_everywhere(data):
    placement = ManifestPlacement(decode_manifest(data), ObjectName("p", "", "h"), Pool("p", ""))
    for offset in (0, 4 * MIB - 1, 4 * MIB, 5 * MIB, 6 * MIB - 1, 1 << 62):
        extent = placement.locate(offset, offset + 1)
        assert 0 <= extent.file_offset <= offset < extent.file_offset + extent.length


@pytest.mark.parametrize("kind", ["entry point", "instance", "manifest"])
def test_damaged_records(records, kind):
    decode = {
        "entry point": decode_entry_point,
        "instance": decode_instance,
        "manifest": locate_everywhere,
    }[kind]
    for length in range(len(records[kind])):
        with pytest.raises(NotOffloadableError):
            decode(records[kind][:length])
    generator = random.Random(kind)
    for _ in range(ITERATIONS):
        with suppress(NotOffloadableError):
            decode(damaged(records[kind], generator))
