"""Finds a bucket by its S3 name in the gateway's own pools: zones first, then bucket records."""

import errno
import itertools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from lakehouse_offload.ceph.connection import CephError, Connection
from lakehouse_offload.errors import NotOffloadableError
from lakehouse_offload.placement.extent import COPY_REMEDY
from lakehouse_offload.placement.rgw_encoding import Bucket, Decoder, Pool, read_bucket, read_pool

_ZONES = Pool(".rgw.root", "")
_MAX_RECORD_BYTES = 1 << 20
_MAX_LISTED_NAMES = 200_000


@dataclass(frozen=True)
class Zone:
    bucket_records: Pool
    data_pools: Mapping[str, Mapping[str, Pool]]
    """By placement target, then by storage class."""


@dataclass(frozen=True)
class PlacedBucket:
    bucket: Bucket
    zone: Zone
    placement_rule: str

    def head_pool(self) -> Pool:
        return self.bucket.fixed_pool or self.pool(self.placement_rule)

    def pool(self, placement_rule: str) -> Pool:
        """Return the pool of a rule, which reads `target` or `target/storage class`."""
        target, _, storage_class = placement_rule.partition("/")
        target = target or self.placement_rule.partition("/")[0] or "default-placement"
        pools = self.zone.data_pools.get(target, {})
        if pool := pools.get(storage_class) or pools.get("STANDARD"):
            return pool
        raise NotOffloadableError("the gateway's zone has no pool for the object", COPY_REMEDY)


def decode_zone(data: bytes) -> Zone:
    fields = Decoder(data).record("zone record", 6, 18)
    bucket_records = read_pool(fields)
    for _ in range(11):  # nine more pools, the zone's name and its system key
        fields.skip_record()
    return Zone(bucket_records, {fields.text(): _read_target(fields) for _ in fields.entries()})


def _read_target(outer: Decoder) -> dict[str, Pool]:
    fields = outer.record("placement target", 7, 8)
    _index_pool, _data_pool, _extra_pool = fields.text(), fields.text(), fields.text()
    _index_type, _compression = fields.u32(), fields.text()
    classes = fields.record("list of storage classes", 1, 1)
    pools = {}
    for _ in classes.entries():
        name, storage_class = classes.text(), classes.record("storage class", 1, 1)
        if storage_class.flag():
            pools[name] = read_pool(storage_class)
    return pools


def decode_entry_point(data: bytes) -> Bucket:
    """Decode the record that leads from a bucket's name to its current instance."""
    return read_bucket(Decoder(data).record("bucket entry", 8, 10))


def decode_instance(data: bytes, zone: Zone) -> PlacedBucket:
    fields = Decoder(data).record("bucket instance", 7, 24)
    bucket = read_bucket(fields)
    _owner, _flags, _zonegroup, _created = fields.text(), fields.u32(), fields.text(), fields.u64()
    return PlacedBucket(bucket, zone, fields.text())


def find_buckets(connection: Connection, s3_name: str) -> Iterator[PlacedBucket]:
    """Yield the buckets that an S3 client may mean by `s3_name`, the likeliest first.

    A bare name means a bucket of the tenant that the client's keys belong to, and S3 does not tell
    which that is. So buckets without a tenant are followed by those of every tenant.
    """
    zones = [
        decode_zone(data)
        for name in _list(connection, _ZONES)
        if name.startswith("zone_info.") and (data := _read(connection, _ZONES, name))
    ]
    tenant, has_tenant, name = s3_name.rpartition(":")
    for zone in zones:
        yield from _load(connection, zone, f"{tenant}/{name}" if tenant else name)
    if not has_tenant:
        for zone in zones:
            for entry in _list(connection, zone.bucket_records):
                if entry.endswith(f"/{name}"):
                    yield from _load(connection, zone, entry)


def _load(connection: Connection, zone: Zone, entry: str) -> Iterator[PlacedBucket]:
    if data := _read(connection, zone.bucket_records, entry):
        bucket = decode_entry_point(data)
        name = ":".join(filter(None, (bucket.tenant, bucket.name, bucket.instance)))
        if data := _read(connection, zone.bucket_records, f".bucket.meta.{name}"):
            yield decode_instance(data, zone)


def _read(connection: Connection, pool: Pool, name: str) -> bytes:
    with unless_missing(pool), connection.ioctx(pool.name, pool.namespace) as ioctx:
        return bytes(ioctx.read(name, _MAX_RECORD_BYTES))
    return b""


def _list(connection: Connection, pool: Pool) -> list[str]:
    with unless_missing(pool), connection.ioctx(pool.name, pool.namespace) as ioctx:
        if entries := list(itertools.islice(ioctx.list_objects(), _MAX_LISTED_NAMES)):
            return [entry.key for entry in entries]
        ioctx.stat("any")  # the binding hides why a listing failed; this call raises it
    return []


@contextmanager
def unless_missing(pool: Pool) -> Iterator[None]:
    """Leave the block if its pool or object does not exist, and explain a lack of rights."""
    try:
        yield
    except CephError as error:
        if error.errno in (errno.EPERM, errno.EACCES):
            namespace = f" namespace={pool.namespace}" if pool.namespace else ""
            raise NotOffloadableError(
                f"the Ceph user may not read the gateway's pool {pool.name}",
                f"add `allow r pool={pool.name}{namespace}` to its OSD capabilities",
            ) from error
        if error.errno != errno.ENOENT:
            raise
