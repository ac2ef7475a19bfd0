"""Spark reads the manifests that our writes made and merged, and writes on top of them."""

import datetime as dt
import shutil
from decimal import Decimal

import pyarrow as pa
import pytest

import lakehouse_offload as lo

pytestmark = [pytest.mark.interop, pytest.mark.timeout(900)]

CENTS = pa.decimal128(9, 2)
ROWS = pa.table(
    {
        "id": range(6),
        "x": [0.1, float("nan"), -0.0, float("inf"), None, 0.1],
        "price": pa.array([Decimal(n - 3) / 4 for n in range(6)], CENTS),
        "tax": pa.array([Decimal(-1)] * 6, CENTS),
        "at": [dt.datetime(1965, 3, 4 + n, 23, 59, 59, 500000) for n in range(6)],
    }
)
MATCHES = {
    "true": [0, 1, 2, 3, 4],
    "x = 0.1d": [0],
    "isnan(x)": [1],
    "x is null": [4],
    "price < -0.25": [0, 1],
    "at < timestamp_ntz '1965-03-05 00:00:00'": [0],
}


def created(tmp_path, folder, rows, properties):
    catalog = lo.load_catalog("interop", uri=f"sqlite:///{tmp_path}/catalog.db")
    catalog.create_namespace("db")
    return catalog.create_table("db.t", rows.schema, str(folder), properties=properties)


def show_to_spark(table, folder):
    """Spark's catalog is a folder, in which the highest number is the current version."""
    shutil.copy(table.metadata_location, folder / "metadata" / "v1.metadata.json")


@pytest.mark.parametrize("version", ["1", "2"])
def test_spark_follows_our_writes(spark, spark_warehouse, tmp_path, version):
    name, folder = f"ice.db.written{version}", spark_warehouse / "db" / f"written{version}"
    properties = {
        "format-version": version,
        "commit.manifest-merge.enabled": "true",
        "commit.manifest.min-count-to-merge": "2",
    }
    table = created(tmp_path, folder, ROWS, properties)
    with table.update_spec() as spec:
        spec.add_identity("x").add_identity("tax").add_field("price", "truncate[50]")
        spec.add_field("at", "day")
    table.append(ROWS.slice(0, 3))
    table.upsert(ROWS.slice(2), ["id"])
    table.delete("id = 5")
    show_to_spark(table, folder)

    def found(condition):
        return sorted(row.id for row in spark.table(name).where(condition).collect())

    assert {condition: found(condition) for condition in MATCHES} == MATCHES
    assert spark.sql(f"select * from {name}.all_entries").collect()
    spark.sql(f"delete from {name} where id = 3")
    assert found("true") == [0, 1, 2, 4]


def test_spark_applies_the_position_deletes_of_an_upsert(spark, spark_warehouse, tmp_path):
    name, folder = "ice.db.upserted", spark_warehouse / "db" / "upserted"
    rows = pa.table({"id": range(8), "part": [0.1, -0.0] * 4, "text": ["old"] * 8})
    table = created(tmp_path, folder, rows, {"write.merge.mode": "merge-on-read"})
    table.update_spec().add_identity("part").commit()
    table.append(rows)
    table.upsert(rows.slice(2, 2).set_column(2, "text", [["new"] * 2]), ["id"])
    table.delete("id = 0")  # Takes one of the two delete files out of their manifest.
    show_to_spark(table, folder)
    assert spark.table(f"{name}.delete_files").count() == 1
    found = sorted((row.id, row.text) for row in spark.table(name).collect())
    assert found == [(n, "new" if n in (2, 3) else "old") for n in range(1, 8)]
