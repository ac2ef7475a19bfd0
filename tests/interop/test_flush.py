"""Spark reads what a flush of row objects committed, and replaces a table with pending rows."""

import shutil

import pytest

import lakehouse_offload as lo
from lakehouse_offload.rowstore.definition import PROPERTY
from tests.lakes import LAKES, numbered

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
