"""Delta tables that real Spark writes, and reads back after we restripe them."""

import pyarrow as pa
import pytest

import lakehouse_offload as lo
from tests.sides import assert_same_rows

pytestmark = [pytest.mark.interop, pytest.mark.timeout(900)]

ROWS = """
    select cast(id as int) id, cast(id / 10 as float) ratio, cast(id / 4 as decimal(9, 2)) price,
           date_add(date '1969-12-01', cast(id as int)) day, timestamp_micros(id * 1001) moment,
           concat(repeat('x', 32), if(id % 2 = 0, '🙂', 'é'), id) text,
           named_struct('a', cast(id as int), 'b', 'old') s, array(cast(id as int)) numbers,
           element_at(array('a b', 'é/%', null), cast(id % 3 + 1 as int)) part
    from range({}, {}, 1, 1)
"""


def create(spark, path, **properties):
    name = f"delta.`{path}`"
    listed = ", ".join(f"'delta.{key}' = '{value}'" for key, value in properties.items())
    spark.sql(
        f"create table {name} using delta partitioned by (part) tblproperties ({listed}) "
        f"as {ROWS.format(0, 200)}"
    )
    return name


def assert_as_in_spark(spark, table, conditions):
    everything = spark.read.format("delta").load(table.snapshot_source().root).cache()
    for condition in conditions:
        found = table.to_pyarrow_table(filters=condition, engine="datafusion")
        expected = everything.where(condition).toArrow()
        assert len(expected) > 0
        assert_same_rows(found, expected.cast(pa.schema(table.schema().to_arrow())))
    everything.unpersist()


def assert_offloaded(spark, path, properties, conditions):
    table = lo.DeltaTable(path, properties={**properties, "offload.mode": "always"})
    with lo.profile() as profile:
        assert_as_in_spark(spark, table, conditions)
    assert profile.row_groups_offloaded > 0


@pytest.mark.parametrize("mapping", ["name", "id"])
def test_column_mapping(mapping, spark, cephfs_dir, ceph_properties):
    name = create(spark, cephfs_dir, **{"columnMapping.mode": mapping})
    for change in ("drop column s.b", "add column s.b string", "rename column text to label"):
        spark.sql(f"alter table {name} {change}")
    spark.sql(f"insert into {name} {ROWS.format(200, 230)}")
    conditions = ["true", f"label > '{'x' * 32}🙂9' and s.b is null or s.a = 205"]
    table = lo.DeltaTable(cephfs_dir, properties=ceph_properties)
    assert_as_in_spark(spark, lo.offload(table, {"offload.mode": "never"}), conditions)
    before = table.to_pyarrow_table()
    lo.restripe(table)
    assert_same_rows(lo.DeltaTable(cephfs_dir).to_pyarrow_table(), before)
    assert_offloaded(spark, cephfs_dir, ceph_properties, conditions)
    # Uncached, so that Spark skips files by the statistics that we wrote.
    assert spark.sql(f"select * from {name} where id = 7 and part = 'é/%'").count() == 1


def test_type_widening(spark, cephfs_dir, ceph_properties):
    options = {"enableTypeWidening": "true", "feature.timestampNtz": "supported"}
    name = create(spark, cephfs_dir, **options)
    for column, wider in {
        "id": "bigint",
        "ratio": "double",
        "price": "decimal(20, 4)",
        "day": "timestamp_ntz",
        "s.a": "double",
        "numbers.element": "bigint",
    }.items():
        spark.sql(f"alter table {name} alter column {column} type {wider}")
    spark.sql(f"insert into {name} {ROWS.format(200, 230)}")
    table = lo.DeltaTable(cephfs_dir, properties=ceph_properties)
    with pytest.raises(lo.OffloadError, match="typeWidening"):
        lo.restripe(table)
    lo.copy_to_pool(table)
    conditions = ["true", "ratio > 19.7", "day < '1970-01-01 00:00:01' and price > 2 and s.a > 9"]
    assert_offloaded(spark, cephfs_dir, ceph_properties, conditions)


def test_deletion_vectors(spark, cephfs_dir, ceph_properties):
    name = create(spark, cephfs_dir, enableDeletionVectors="true", checkpointInterval=2)
    spark.sql(f"delete from {name} where id % 7 = 0")
    spark.sql(f"update {name} set price = -1 where id between 50 and 60")
    conditions = ["true", "price < 0", "id < 15 and part = 'a b'"]
    table = lo.DeltaTable(cephfs_dir, properties=ceph_properties)
    assert any(task.has_deletion_vector for task in table.snapshot_source().tasks())
    assert_as_in_spark(spark, lo.offload(table, {"offload.mode": "never"}), conditions)
    lo.restripe(table)
    assert not any(task.has_deletion_vector for task in table.snapshot_source().tasks())
    assert_offloaded(spark, cephfs_dir, ceph_properties, conditions)


def test_spark_follows_our_writes(spark, tmp_path):
    path = tmp_path / "t"
    features = {"enableDeletionVectors": "true", "enableInCommitTimestamps": "true"}
    name = create(spark, path, checkpointPolicy="v2", checkpointInterval=3, **features)
    for condition in ("id % 7 = 0", "id = 1", "id = 2"):
        spark.sql(f"delete from {name} where {condition}")

    def ids():
        return sorted(row.id for row in spark.sql(f"select id from {name}").collect())

    table, before = lo.DeltaTable(path), ids()
    table.delete("id < 100")
    assert ids() == [number for number in before if number >= 100]
    rows = table.to_pyarrow_table(filters=[("id", "<", 110)])
    lo.write_deltalake(table, rows, mode="overwrite", predicate="id < 190")
    lo.write_deltalake(
        table, rows.append_column("more", rows["id"]), mode="append", schema_mode="merge"
    )
    expected = [number for number in before if 100 <= number < 110] * 2
    assert ids() == sorted(expected + [number for number in before if number >= 190])
    spark.sql(f"delete from {name} where id >= 190")
    assert ids() == sorted(expected)
    operations = [row.operation for row in spark.sql(f"describe history {name}").collect()]
    assert operations[:4] == ["DELETE", "WRITE", "WRITE", "DELETE"]

    spark.sql(f"alter table {name} set tblproperties ('delta.enableChangeDataFeed' = 'true')")
    spark.sql(f"delete from {name} where id = 100")
    table.update_incremental()
    lo.write_deltalake(table, table.to_pyarrow_table().slice(0, 1), mode="overwrite")
    feed = spark.sql(f"select _change_type from table_changes('{name}', {table.version()})")
    assert sorted(row[0] for row in feed.collect()) == ["delete"] * (len(expected) - 2) + ["insert"]
