"""Spark reads what a flush of row objects committed."""

import shutil

import pytest

import lakehouse_offload as lo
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
