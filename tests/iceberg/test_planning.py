"""What manifests prove, what they cannot, and damaged ones."""

import struct
import zlib
from pathlib import Path

import pyarrow as pa
import pytest
from pyiceberg import types as t
from pyiceberg.avro.codecs import KNOWN_CODECS
from pyiceberg.manifest import FileFormat
from pyiceberg.table import TableProperties

import lakehouse_offload as lo
from lakehouse_offload.model.predicate import TRUE
from lakehouse_offload.model.statistics import Bounds
from tests.iceberg.answers import schema_of
from tests.iceberg.builder import PartitionKey, TableBuilder
from tests.iceberg.samples import DAY, NAN


def one_per_manifest(folder, kind, values, transform=None):
    built = TableBuilder(folder, schema_of(x=kind))
    if transform:
        built.partition_by(("x", transform))
    for value in values:
        built.append([{"x": value}])
    return built


@pytest.mark.parametrize(
    ("kind", "transform", "values", "row_filter"),
    [
        (t.LongType(), "identity", [1, 2], "x < 2"),
        (t.LongType(), "identity", [None, 2], "x is null"),
        (t.LongType(), "identity", [1, None], "x != 2"),
        (t.LongType(), "bucket[16]", [1, 3], "x in (1, 2) or x = 1"),
        (t.LongType(), "truncate[10]", [-1, 0], "x <= -1"),
        (t.StringType(), "truncate[2]", ["abc", "ac"], "x like 'ab%'"),
        (t.DateType(), "year", [364, 365], "x <= '1970-12-31'"),
        (t.TimestampType(), "month", [31 * DAY, 31 * DAY - 1], "x >= '1970-02-01'"),
        (t.TimestampType(), "day", [DAY, 2 * DAY], "x < '1970-01-03'"),
        (t.TimestampType(), "hour", [DAY, DAY - 1], "x = '1970-01-02'"),
    ],
    ids=str,
)
def test_a_manifest_that_cannot_match_is_not_opened(tmp_path, kind, transform, values, row_filter):
    built = one_per_manifest(tmp_path, kind, values, transform)
    Path(built.manifests[1][1].manifest_path).unlink()
    with lo.profile() as profile:
        assert len(lo.offload(built.table()).scan(row_filter).to_arrow()) == 1
    assert profile.files_pruned == 1


def test_statistics_prune_and_count_without_opening_files(tmp_path):
    built = one_per_manifest(tmp_path, t.LongType(), [1, 5, 9, None])
    for file in built.files:
        Path(file.location).unlink()
    table = lo.offload(built.table())
    assert [table.scan(text).count() for text in ("true", "x > 3", "x is null")] == [4, 2, 1]
    assert len(table.scan("x = 4").to_arrow()) == 0


@pytest.mark.parametrize(
    ("kind", "values", "entry", "expected"),
    [
        (t.LongType(), [1, 5, None], {}, Bounds(1, 5, True, False, True, True, 1)),
        (t.LongType(), [None], {}, Bounds(None, None, True, False, False, False, 1)),
        (t.LongType(), [1], {"value_counts": {1: 0}}, Bounds(1, 1, True, False, True, True)),
        (t.StringType(), ["abcdef"], {}, Bounds(b"abcd", b"abce", False, False, null_count=0)),
        (t.DoubleType(), [0.0, 2.0], {}, Bounds(0.0, 2.0, False, True, True, False, 0)),
        (
            t.DoubleType(),
            [1.0],
            {"nan_value_counts": {1: 0}},
            Bounds(1.0, 1.0, False, False, True, True, 0),
        ),
        (
            t.DoubleType(),
            [1.0, NAN],
            {"upper_bounds": {1: struct.pack("<d", NAN)}},
            Bounds(may_be_null=False, null_count=0),
        ),
        (t.UUIDType(), [bytes(16)], {}, Bounds(None, None, False, False, null_count=0)),
    ],
    ids=["exact", "nulls", "short-count", "truncated", "zero", "no-nan", "nan-bound", "uuid"],
)
def test_bounds_claim_only_what_is_sure(tmp_path, kind, values, entry, expected):
    built = TableBuilder(tmp_path, schema_of(x=kind))
    built.append([{"x": value} for value in values], **entry)
    (task,) = lo.offload(built.table()).source().plan(TRUE)
    assert task.bounds(("x",)) == expected


@pytest.mark.parametrize(
    ("kind", "transform", "value", "recorded", "row_filter"),
    [
        (t.TimestampType(), "day", -1, 0, "x < '1970-01-01'"),
        (t.IntegerType(), "truncate[10]", -(2**31), 2**31 - 2, "x < 0"),
        (t.DoubleType(), "identity", 2.222, 2.2219998836517334, "x = 2.222"),
        (t.LongType(), "identity", 5, None, "true"),
    ],
    ids=["rounded-up", "wrapped-around", "double-as-float", "filed-under-null"],
)
def test_partition_values_that_real_writers_get_wrong(
    tmp_path, monkeypatch, kind, transform, value, recorded, row_filter
):
    monkeypatch.setattr(TableBuilder, "_partition_of", lambda *_: PartitionKey(recorded))
    built = one_per_manifest(tmp_path, kind, [value], transform)
    assert lo.offload(built.table()).scan(row_filter).to_arrow() == built.live()


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"file_format": FileFormat.ORC}, "ORC file"),
        ({"file_format": FileFormat.AVRO}, "AVRO file"),
        ({"key_metadata": b"key"}, "encrypted"),
    ],
)
def test_other_files_are_refused_by_name_unless_pruned(tmp_path, entry, message):
    built = one_per_manifest(tmp_path, t.LongType(), [1])
    built.append([{"x": 2}], **entry)
    table = lo.offload(built.table())
    assert len(table.scan("x = 1").to_arrow()) == 1
    with pytest.raises(lo.OffloadError, match=message):
        table.scan().to_arrow()


@pytest.mark.parametrize("cut", ["empty", "header", "whole-block", "mid-block", "marker"])
def test_a_truncated_manifest_is_an_error_and_not_a_smaller_table(tmp_path, cut):
    built = one_per_manifest(tmp_path, t.LongType(), [1])
    manifest = Path(built.manifests[0][1].manifest_path)
    content = manifest.read_bytes()
    header_end = content.index(content[-16:]) + 16
    ends = {"empty": 0, "header": 99, "whole-block": header_end, "mid-block": -30, "marker": -1}
    manifest.write_bytes(content[: ends[cut]])
    with pytest.raises(lo.OffloadError, match=manifest.name):
        lo.offload(built.table()).scan().count()


def test_a_partition_of_nanoseconds(tmp_path):
    built = TableBuilder(tmp_path, schema_of(id=t.LongType(), x=t.TimestampType()), version=3)
    built.partition_by(("x", "identity"))
    built.append([{"id": 0, "x": 1}, {"id": 1, "x": 1001}], omit=["x"])
    # pyiceberg cannot write this type to a manifest.
    manifest = Path(built.manifests[0][1].manifest_path)
    manifest.write_bytes(
        manifest.read_bytes().replace(b'"timestamp-micros"', b'"timestamp-nanos" ')
    )
    built.evolve(schema_of(id=t.LongType(), x=t.TimestampNanoType()))
    rows = lo.offload(built.table()).scan("x = '1970-01-01T00:00:00.000001001'").to_arrow()
    assert (rows["id"].to_pylist(), rows["x"][0].value) == ([1], 1001)


def test_manifests_are_read_once_and_their_list_every_time(tmp_path):
    built = one_per_manifest(tmp_path, t.LongType(), [1])
    table = lo.offload(built.table())
    assert table.scan().count() == 1
    Path(built.manifests[0][1].manifest_path).unlink()
    assert table.scan().count() == 1
    Path(table.current_snapshot().manifest_list).unlink()
    with pytest.raises(FileNotFoundError) as caught:
        table.scan().count()
    assert isinstance(caught.value, lo.OffloadError)


def test_a_manifest_compressed_with_snappy(tmp_path, monkeypatch):
    class Snappy:
        @staticmethod
        def compress(block):
            packed = pa.compress(block, "snappy", asbytes=True) + struct.pack(
                ">I", zlib.crc32(block)
            )
            return packed, len(packed)

    monkeypatch.setitem(KNOWN_CODECS, "snappy", Snappy)
    monkeypatch.setattr(TableProperties, "WRITE_AVRO_COMPRESSION_DEFAULT", "snappy")
    built = one_per_manifest(tmp_path, t.LongType(), [1, 2])
    assert b"snappy" in Path(built.manifests[0][1].manifest_path).read_bytes()
    assert lo.offload(built.table()).scan().to_arrow() == built.live()
