"""Spark writes merge-on-read tables that we read and restripe, and reads what we restriped."""

import shutil

import pytest

import lakehouse_offload as lo
from lakehouse_offload.model.predicate import TRUE
from tests.iceberg.answers import filtered, listed

pytestmark = [pytest.mark.interop, pytest.mark.timeout(900)]

ROWS = """
select cast(id as int) id, concat('né', id % 7) name, cast((id - 300) / 8 as decimal(9, 2)) price,
  cast(if(id % 50 = 0, 'NaN', id / 10) as float) score, timestamp_seconds((id - 300) * 600) at,
  if(id % 9 = 0, null, named_struct('x', id / 4, 'tag', concat('t', id % 3))) point,
  if(id % 11 = 0, null, array(named_struct('sku', id))) items, map('k', id) notes
from range({}, {}, 1, 1)
"""
FILTERS = [
    "id in (5, 77, 590, 650)",
    "label = 'né3' and price < 0.00",
    "score is nan or score > 55.5",
    "at < '1969-12-31T00:00:00+00:00'",
    "point.x is null",
    "not point.tag = 't1' and extra is null",
]
SPARK_FILTERS = ["id = 77", "label = 'né3'", "isnan(score)", "price < 0", "point.x is null"]


def write(spark, name, version, partitioning):
    modes = ", ".join(f"'write.{it}.mode'='merge-on-read'" for it in ("delete", "update", "merge"))
    for statement in [
        f"create table {name} using iceberg {partitioning} "
        f"tblproperties ('format-version'='{version}', {modes}) as {ROWS.format(0, 600)}",
        f"delete from {name} where id % 10 = 3",
        f"update {name} set name = 'changed' where id % 25 = 1",
        f"alter table {name} add partition field truncate(500, id)",
        f"insert into {name} {ROWS.format(600, 700)}",
        f"alter table {name} rename column name to label",
        f"alter table {name} alter column id type bigint",
        f"alter table {name} alter column score type double",
        f"alter table {name} alter column price type decimal(20, 2)",
        f"alter table {name} add columns (extra string, point.z int)",
        f"delete from {name} where id % 100 = 44",
    ]:
        spark.sql(statement)


def assert_agreement(spark, name, table):
    ours = table.scan().to_arrow_batch_reader().read_all().sort_by("id")
    assert len(ours) == 700 - 60 - 7
    assert listed(ours) == listed(spark.table(name).toArrow().sort_by("id"))
    for text in FILTERS:
        expected = filtered(ours, table.schema(), text)
        assert len(expected)
        assert listed(table.scan(text).to_arrow().sort_by("id")) == listed(expected), text


@pytest.mark.parametrize(
    ("version", "partitioning"),
    [(2, "partitioned by (days(at), bucket(2, price))"), (3, "partitioned by (name)")],
)
def test_round_trip(spark, spark_warehouse, tmp_path, version, partitioning):
    name, metadata = f"ice.db.v{version}", spark_warehouse / "db" / f"v{version}" / "metadata"
    write(spark, name, version, partitioning)
    latest = int((metadata / "version-hint.text").read_text())
    catalog = lo.load_catalog("interop", uri=f"sqlite:///{tmp_path}/catalog.db")
    catalog.create_namespace("db")
    table = catalog.register_table("db.t", str(metadata / f"v{latest}.metadata.json"))
    assert any(task.load_deletes for task in table.source().plan(TRUE))
    assert_agreement(spark, name, table)

    if version == 3:
        with pytest.raises(lo.OffloadError, match="copy"):
            lo.restripe(table)
        return
    counts = [spark.table(name).where(text).count() for text in SPARK_FILTERS]
    lo.restripe(table)
    table.refresh()
    assert not any(task.load_deletes for task in table.source().plan(TRUE))
    # Spark's catalog is a folder, in which the next number is the next version.
    shutil.copy(table.metadata_location, metadata / f"v{latest + 1}.metadata.json")
    operations = spark.sql(f"select operation from {name}.snapshots order by committed_at")
    assert operations.collect()[-1].operation == "replace"
    assert_agreement(spark, name, table)
    assert [spark.table(name).where(text).count() for text in SPARK_FILTERS] == counts
