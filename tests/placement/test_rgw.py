"""RGW placements lead to the file's bytes, and agree with the gateway's own view of a manifest."""

import random

import pytest

from lakehouse_offload.ceph.connection import connect
from lakehouse_offload.errors import NotOffloadableError, NotOnCephError
from lakehouse_offload.placement.rgw import rgw_placement
from lakehouse_offload.settings import Settings
from lakehouse_offload.storage.s3_access import split_s3
from tests.gateway import MIB

DATA = random.Random(1).randbytes(17 * MIB)
SMALL = DATA[: 4 * MIB + 100]


def settings_of(gateway, **properties):
    named = {"offload.rgw.data-pools": "cold:inner"} if "cold" in pools_of(gateway) else {}
    return Settings().updated(gateway.properties | named | properties)


def pools_of(gateway):
    return connect(Settings().updated(gateway.properties)).client.list_pools()


def extents_of(gateway, location):
    """Return the extents of an object, after checking that RADOS holds its bytes there."""
    connection, file = connect(settings_of(gateway)), gateway.open(location)
    placement = rgw_placement(file, settings_of(gateway))
    extents, offset = [], 0
    while offset < file.size:
        extent = placement.locate(offset, offset + 1)
        name = extent.object
        with connection.ioctx(name.pool, name.namespace, name.locator) as ioctx:
            stored = ioctx.read(name.name, extent.length + 1, extent.object_offset)
        assert stored == file.read(offset, extent.length)
        offset += extent.length
        assert placement.locate(offset - 1, offset) == extent
        with pytest.raises(NotOffloadableError, match="spans"):
            placement.locate(offset - 1, offset + 1)
        extents.append(extent)
    return extents


@pytest.mark.parametrize(
    ("size", "parts", "mebibytes"),
    [
        (MIB, None, [1]),
        (4 * MIB, None, [4]),
        (9 * MIB, None, [4, 4, 1]),
        (5 * MIB, {}, [4, 1]),
        (17 * MIB, {1: 8 * MIB, 2: 8 * MIB}, [4, 4, 4, 4, 1]),
        (13 * MIB, {1: 10 * MIB}, [4, 4, 2, 3]),
        (17 * MIB, {2: 5 * MIB, 7: 5 * MIB, 8: 6 * MIB}, [4, 1, 4, 1, 4, 2, 1]),
    ],
)
def test_uploads_agree_with_radosgw_admin(gateway, s3_prefix, size, parts, mebibytes):
    location = f"{s3_prefix}/file"
    gateway.put(location, DATA[:size], parts)
    assert [extent.length / MIB for extent in extents_of(gateway, location)] == mebibytes

    bucket, key = split_s3(location)
    theirs = gateway.admin("object", "stat", "--bucket", bucket, "--object", key)["manifest"]
    ours = rgw_placement(gateway.open(location), settings_of(gateway)).manifest
    assert (ours.size, ours.head_bytes, ours.max_head_bytes, ours.tail_bucket.marker) == (
        theirs["obj_size"],
        theirs["head_size"],
        theirs["max_head_size"],
        theirs["tail_placement"]["bucket"]["marker"],
    )
    assert [
        (rule.start, rule.first_part, rule.part_bytes, rule.stripe_bytes, rule.prefix)
        for rule in ours.rules
    ] == [
        (
            rule["start_ofs"],
            rule["start_part_num"],
            rule["part_size"],
            rule["stripe_max_size"],
            rule["override_prefix"] or theirs["prefix"],
        )
        for rule in (entry["val"] for entry in theirs["rules"])
    ]


@pytest.fixture(scope="module", params=["plain", "versioned"])
def bucket(request, gateway):
    return gateway.new_bucket(versioned=request.param == "versioned")


@pytest.mark.parametrize("parts", [None, {}], ids=["put", "multipart"])
@pytest.mark.parametrize("key", ["_first/a", "__two", "a b/Größe=東京/x+y%20z?#.parquet"])
def test_keys(gateway, bucket, key, parts):
    gateway.put(f"s3://{bucket}/{key}", SMALL, parts)
    assert len(extents_of(gateway, f"s3://{bucket}/{key}")) == 2


@pytest.mark.parametrize("scheme", ["s3a", "s3n"])
def test_hadoop_schemes(gateway, s3_prefix, scheme):
    gateway.put(f"{s3_prefix}/file", b"data")
    assert len(extents_of(gateway, f"{scheme}{s3_prefix[2:]}/file")) == 1


def test_a_part_that_was_uploaded_twice(gateway, s3_prefix):
    bucket, key = split_s3(f"{s3_prefix}/file")
    target = {"Bucket": bucket, "Key": key}
    target["UploadId"] = gateway.client.create_multipart_upload(**target)["UploadId"]
    etags = {
        number: gateway.client.upload_part(**target, PartNumber=number, Body=body)["ETag"]
        for number, body in [(1, DATA[: 5 * MIB]), (2, b"lost"), (2, SMALL)]
    }
    parts = [{"PartNumber": number, "ETag": etag} for number, etag in etags.items()]
    gateway.client.complete_multipart_upload(**target, MultipartUpload={"Parts": parts})
    assert len(extents_of(gateway, f"{s3_prefix}/file")) == 4


@pytest.mark.parametrize("key", ["file", "_file"])
def test_the_current_version_through_a_buckets_life(gateway, key):
    bucket = gateway.new_bucket()
    location = f"s3://{bucket}/{key}"
    for shift, status in enumerate([None, "Enabled", "Enabled", "Suspended", "Enabled"]):
        if status:
            gateway.set_versioning(bucket, status)
        gateway.put(location, SMALL[shift:])
        assert len(extents_of(gateway, location)) == 2
    newest = gateway.client.head_object(Bucket=bucket, Key=key)["VersionId"]
    gateway.client.delete_object(Bucket=bucket, Key=key, VersionId=newest)
    alias = location.replace("s3:", "s3a:")  # a name under which nothing is cached
    assert sum(extent.length for extent in extents_of(gateway, alias)) == len(SMALL) - 3


@pytest.mark.parametrize("parts", [None, {}], ids=["put", "multipart"])
def test_server_side_copies_between_buckets(gateway, bucket, s3_prefix, parts):
    gateway.put(f"s3://{bucket}/original", SMALL, parts)
    gateway.copy(f"s3://{bucket}/original", f"{s3_prefix}/copy")
    gateway.copy(f"{s3_prefix}/copy", f"s3://{bucket}/_back")
    tail = extents_of(gateway, f"s3://{bucket}/original")[-1]
    assert extents_of(gateway, f"{s3_prefix}/copy")[-1] == tail
    assert extents_of(gateway, f"s3://{bucket}/_back")[-1] == tail


def test_tenants_with_buckets_of_one_name(gateway):
    name = gateway.new_bucket()
    (tenant, first), (_, second) = gateway.new_tenant(), gateway.new_tenant()
    for shift, user in enumerate([gateway, first, second]):
        user.new_bucket(name)
        user.put(f"s3://{name}/file", SMALL[shift:])
    heads = {extents_of(user, f"s3://{name}/file")[0].object for user in (first, gateway, second)}
    assert len(heads) == 3
    file = first.open(f"s3://{name}/file")
    file.location = f"s3://{tenant}:{name}/file"  # pyarrow cannot open such a name, but s3fs can
    assert rgw_placement(file, settings_of(gateway)).locate(0, 1).object in heads


def test_a_bucket_that_was_resharded_then_made_again(gateway):
    bucket = gateway.new_bucket()
    gateway.put(f"s3://{bucket}/old", b"old")
    gateway.cluster.run("radosgw-admin", "bucket", "reshard", "--bucket", bucket, "--num-shards=13")
    assert extents_of(gateway, f"s3://{bucket}/old")
    gateway.delete(f"s3://{bucket}/old")
    gateway.client.delete_bucket(Bucket=bucket)
    gateway.put(f"s3://{gateway.new_bucket(bucket)}/new", b"new")
    assert extents_of(gateway, f"s3://{bucket}/new")


def test_an_object_that_changed_after_it_was_opened(gateway, bucket):
    location = f"s3://{bucket}/changing"
    gateway.put(location, b"first")
    file = gateway.open(location)
    gateway.put(location, b"other")
    with pytest.raises(NotOffloadableError, match="another version"):
        rgw_placement(file, settings_of(gateway))
    gateway.delete(location)
    with pytest.raises(NotOnCephError):
        rgw_placement(file, settings_of(gateway))


def test_an_object_of_another_cluster(gateway, unusual_gateway):
    location = f"s3://{gateway.new_bucket()}/file"
    gateway.put(location, b"data")
    with pytest.raises(NotOnCephError):
        rgw_placement(gateway.open(location), settings_of(unusual_gateway))


@pytest.mark.parametrize(
    ("placement", "parts", "storage_class", "expected"),
    [
        (None, None, "STANDARD", [("default.rgw.buckets.data", size) for size in (1, 2, 2)]),
        (None, {}, "STANDARD", [("default.rgw.buckets.data", size) for size in (2, 2, 1)]),
        (None, None, "COLD", [("cold", 2), ("cold", 2), ("cold", 1)]),
        (None, {}, "COLD", [("cold", 2), ("cold", 2), ("cold", 1)]),
        ("other", None, "STANDARD", [("other", 1), ("other", 2), ("other", 2)]),
    ],
)
def test_stripe_sizes_and_storage_classes(
    unusual_gateway, placement, parts, storage_class, expected
):
    location = f"s3://{unusual_gateway.new_bucket(placement=placement)}/file"
    unusual_gateway.put(location, DATA[: 5 * MIB], parts, StorageClass=storage_class)
    extents = extents_of(unusual_gateway, location)
    assert [(extent.object.pool, extent.length / MIB) for extent in extents] == expected


@pytest.mark.parametrize(
    ("placement", "options", "reason"),
    [
        (None, {"StorageClass": "SQUEEZED"}, "compresses"),
        (None, {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": "test"}, "encrypts"),
        (None, {"StorageClass": "ERASURE"}, "erasure-coded"),
        ("erasure", {}, "erasure-coded"),
    ],
)
def test_storage_that_cannot_be_offloaded(unusual_gateway, placement, options, reason):
    location = f"s3://{unusual_gateway.new_bucket(placement=placement)}/file"
    unusual_gateway.put(location, bytes(100_000), **options)
    with pytest.raises(NotOffloadableError, match=f"{reason}.*lakehouse-offload copy"):
        rgw_placement(unusual_gateway.open(location), settings_of(unusual_gateway))


def test_each_missing_right_is_named(gateway, s3_prefix, tmp_path):
    location = f"s3://{gateway.new_bucket()}/file"
    gateway.put(location, b"data")
    rights = ["allow r pool=offload"]
    for needed in [
        "allow r pool=default.rgw.meta namespace=root",
        "allow r pool=default.rgw.buckets.data",
        None,
    ]:
        user = f"{s3_prefix[-12:]}-{len(rights)}"
        caps = ("mon", "profile simple-rados-client", "osd", ", ".join(rights))
        keyring = tmp_path / user
        keyring.write_text(gateway.cluster.ceph("auth", "get-or-create", f"client.{user}", *caps))
        identity = {"offload.ceph.user": user, "offload.ceph.keyring": str(keyring)}
        settings = settings_of(gateway, **identity)
        if needed:
            with pytest.raises(NotOffloadableError, match=f"add `{needed}`"):
                rgw_placement(gateway.open(location), settings)
            rights.append(needed)
    assert rgw_placement(gateway.open(location), settings).locate(0, 4).length == 4


def test_a_namespace_of_a_data_pool_must_be_named(unusual_gateway):
    location = f"s3://{unusual_gateway.new_bucket()}/file"
    unusual_gateway.put(location, b"data", StorageClass="COLD")
    unnamed = Settings().updated(unusual_gateway.properties)
    with pytest.raises(NotOffloadableError, match=r"offload\.rgw\.data-pools"):
        rgw_placement(unusual_gateway.open(location), unnamed)
    assert extents_of(unusual_gateway, location)[0].object.namespace == "inner"
