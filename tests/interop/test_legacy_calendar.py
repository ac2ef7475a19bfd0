"""Dates that real Spark writes in its legacy calendar, before and after we rewrite them."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lakehouse_offload as lo
from lakehouse_offload.scan.plan.conversions import legacy_zones
from tests.sides import assert_same_rows

pytestmark = [pytest.mark.interop, pytest.mark.timeout(900)]

TIMES = [
    "-0500-06-01 12:00:00",
    "0001-01-01 00:00:00",
    "1000-02-28 23:59:59.999",
    "1000-03-01 00:00:00",
    "1582-10-04 23:59:59",
    "1582-10-15 00:00:00",
    "1883-11-18 11:00:00",
    "1899-12-31 23:59:59",
    "2020-01-01 00:00:00.123",
]


@pytest.fixture
def configure(spark):
    before = {}

    def set_options(options):
        for key, value in options.items():
            before.setdefault(key, spark.conf.get(f"spark.sql.{key}"))
            spark.conf.set(f"spark.sql.{key}", value)

    yield set_options
    set_options(dict(before))


def numbers_of(table):
    """Python's own dates start with the year 1, so values are compared as numbers."""
    rows = table.to_pyarrow_table()
    nested = rows["l"].combine_chunks().flatten().field("t")
    return pa.table(
        {
            "id": rows["id"],
            "d": rows["d"].cast("int32"),
            "t": rows["t"].cast("int64"),
            "nested": nested.cast("int64"),
            "n": rows["n"].cast("int64"),
        }
    )


def numbers_in_spark(spark, path):
    naive = "timestampdiff(microsecond, timestamp_ntz '1970-01-01 00:00:00', n) n"
    columns = "id", "unix_date(d) d", "unix_micros(t) t", "unix_micros(l[0].t) nested", naive
    return spark.read.format("delta").load(str(path)).selectExpr(*columns).toArrow()


def test_spark_reads_the_same_after_a_restripe(spark, configure, cephfs_dir, ceph_properties):
    configure({f"parquet.{kind}RebaseModeInWrite": "LEGACY" for kind in ("datetime", "int96")})
    configure({f"parquet.{kind}RebaseModeInRead": "EXCEPTION" for kind in ("datetime", "int96")})
    listed = ", ".join(f"({number}, '{time}')" for number, time in enumerate(TIMES))
    for zone, kind in [
        ("UTC", "INT96"),
        ("America/Los_Angeles", "TIMESTAMP_MICROS"),
        ("Asia/Kolkata", "INT96"),
        ("+08:00", "TIMESTAMP_MICROS"),
    ]:
        configure({"session.timeZone": zone, "parquet.outputTimestampType": kind})
        spark.sql(
            "select id, date(s) d, timestamp(s) t, array(struct(timestamp(s) t)) l, "
            f"cast(s as timestamp_ntz) n from values {listed} v(id, s)"
        ).coalesce(1).write.format("delta").mode("append").save(str(cephfs_dir))
    configure({"session.timeZone": "UTC"})
    expected = numbers_in_spark(spark, cephfs_dir)
    table = lo.DeltaTable(cephfs_dir, properties=ceph_properties | {"offload.mode": "never"})
    for file in table.file_uris():
        assert b"org.apache.spark.legacyDateTime" in pq.read_metadata(file).metadata
    assert_same_rows(numbers_of(table), expected)
    assert lo.restripe(table).files_rewritten == 4
    assert_same_rows(numbers_in_spark(spark, cephfs_dir), expected)


def test_every_zone_is_rebased_as_in_spark(spark, tmp_path):
    rebaser = spark._jvm.org.apache.spark.sql.catalyst.util.RebaseDateTime
    for zone, numbers in {**legacy_zones(), "GMT-3:30": "-12600 0", "UTC+8": "0 0"}.items():
        offset, _, *pairs = map(int, numbers.split())
        edges = [-30604608000 - offset, -12219292800 - offset, -2208988800, *pairs[::2]]
        stored = [edge * 10**6 + step for edge in edges for step in (-1, 0)]
        rows = pa.table({"t": pa.array(stored, pa.timestamp("us", "UTC"))})
        with pq.ParquetWriter(tmp_path / "a.parquet", rows.schema) as file:
            file.write_table(rows)
            marks = {"org.apache.spark.version": "2.4.8", "org.apache.spark.timeZone": zone}
            file.add_key_value_metadata(marks)
        found = lo.open_parquet(tmp_path).to_table()["t"].cast("int64").to_pylist()
        assert found == [rebaser.rebaseJulianToGregorianMicros(zone, t) for t in stored], zone
