"""Spark reads what a flush of row objects committed, and replaces a table with pending rows."""

import shutil
import time

import pytest

import lakehouse_offload as lo
from lakehouse_offload.rowstore.definition import PROPERTY
from tests.lakes import LAKES, numbered
from tests.rows.helpers import by_id

pytestmark = [pytest.mark.interop, pytest.mark.timeout(900)]


@pytest.mark.parametrize("kind", LAKES)
def test_spark_reads_a_flush(kind, spark, spark_warehouse, cluster, cephfs_dir, tmp_path):
    lake = LAKES[kind](tmp_path, str(cephfs_dir / "t"), cluster)
    lake.create(numbered(0, 6), partition_by=["part"])
    rows = lo.enable_rows(lake.offloaded(), "id")
    rows.update({"id": 1}, {"part": "moved"})
    rows.delete({"id": 2})
    rows.upsert([{"id": 9, "part": "p0"}])
    rows.flush()

    name = f"delta.`{lake.location}`"
    if kind == "iceberg":
        (metadata := spark_warehouse / "db" / "flushed" / "metadata").mkdir(parents=True)
        shutil.copy(lake.version(), metadata / "v1.metadata.json")
        name = "ice.db.flushed"

    def found(condition):
        return dict(spark.sql(f"select id, part from {name} where {condition}").collect())

    assert found("true") == {0: "p0", 1: "moved", 3: "p0", 4: "p1", 5: "p2", 9: "p0"}
    assert found("id = 9") == {9: "p0"}
    assert found("part = 'moved'") == {1: "moved"}


@pytest.mark.parametrize("kind", LAKES)
def test_spark_between_flushes(kind, spark, spark_warehouse, cluster, tmp_path):
    """It reads position deletes and the change data feed, and its later writes win."""
    lake = LAKES[kind](tmp_path, cluster=cluster)
    properties = {"delta.enableChangeDataFeed": "true"}
    if kind == "iceberg":
        properties = {f"write.{verb}.mode": "merge-on-read" for verb in ("delete", "update")}
    lake.create(numbered(0, 100), properties=properties)
    rows = lo.enable_rows(lake.offloaded(), "id", objects=1)
    for key in range(10):  # The ninth delete file takes the place of the first eight.
        rows.update({"id": key}, {"text": "flushed"})
        rows.flush()
    rows.update([{"id": key} for key in (20, 21, 22)], {"text": "pending"})
    time.sleep(1)

    name = f"delta.`{lake.location}`"
    if kind == "iceberg":
        (metadata := spark_warehouse / "db" / "between" / "metadata").mkdir(parents=True)
        shutil.copy(lake.version(), metadata / "v1.metadata.json")
        name = "ice.db.between"
    else:
        feed = spark.sql(
            f"select _change_type, id, text from table_changes('{name}', {lake.version()})"
        )
        assert sorted(feed.collect()) == [
            ("update_postimage", 9, "flushed"),
            ("update_preimage", 9, "row 271"),
        ]
    counts = spark.sql(f"select count(*), count_if(text = 'flushed') from {name}").collect()
    assert counts == [(100, 10)]
    spark.sql(f"delete from {name} where id = 20")
    spark.sql(f"update {name} set text = 'theirs' where id = 21")
    if kind == "iceberg":
        lake.catalog.drop_table(lake.name)
        lake.catalog.register_table(lake.name, str(metadata / "v3.metadata.json"))
    assert lo.open_rows(lake.offloaded()).flush().rows_overruled == 2
    found = by_id(lake.rows("id >= 20 and id < 23"))
    assert {key: row["text"] for key, row in found.items()} == {21: "theirs", 22: "pending"}


@pytest.mark.parametrize("kind", LAKES)
def test_spark_replaces_a_table_with_pending_rows(kind, spark, spark_warehouse, cluster, tmp_path):
    lake = LAKES[kind](tmp_path, cluster=cluster)
    lake.create(numbered(0, 3))
    rows = lo.enable_rows(lake.offloaded(), "id")
    rows.delete({"id": 2})
    query = "as select 2L id, 'p' part, 'new' text"
    if kind == "iceberg":
        (metadata := spark_warehouse / "db" / "replaced" / "metadata").mkdir(parents=True)
        shutil.copy(lake.version(), metadata / "v1.metadata.json")
        spark.sql(f"replace table ice.db.replaced using iceberg {query}")
        lake.catalog.drop_table(lake.name)
        lake.catalog.register_table(lake.name, str(metadata / "v2.metadata.json"))
    else:
        kept = f"tblproperties ('{PROPERTY}' = '{lake.open().metadata().configuration[PROPERTY]}')"
        spark.sql(f"create or replace table delta.`{lake.location}` using delta {kept} {query}")
    assert lake.offloaded_rows()["text"].to_pylist() == ["new"]
    (aside,) = lo.status(lake.offloaded()).set_aside
    assert (aside.rows, "replaced" in aside.reason) == (1, True)
