"""Random queries give DuckDB's answers on tables with deletes, old schemas and pending rows."""

import os
import random

import duckdb
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from pyiceberg.catalog import Catalog
from pyiceberg.schema import Schema, assign_fresh_schema_ids
from pyiceberg.types import IntegerType, NestedField

import lakehouse_offload as lo
from lakehouse_offload.engines.duckdb import fetching, streams
from lakehouse_offload.engines.duckdb.query import Query
from lakehouse_offload.engines.duckdb.tables import named_tables
from tests.delta import builder as delta
from tests.engines.sql.answers import Oracle, assert_same_answer
from tests.engines.sql.random_queries import SCHEMA, Queries, random_rows
from tests.iceberg import builder as iceberg
from tests.lakes import LAKES
from tests.sides import Osds

SEEDS = range(int(os.environ.get("LAKEHOUSE_OFFLOAD_TEST_SEEDS", 2)))
QUERIES_PER_SEED = 70


def old_rows(rng):
    """Rows from before `big` was widened and `s` was added."""
    rows = random_rows(rng, 0, 20)
    rows = rows.set_column(2, "big", rows["k"].cast(pa.int64()))
    return rows.set_column(8, "s", pa.nulls(len(rows), pa.string()))


def iceberg_table(rng, folder, properties):
    schema = assign_fresh_schema_ids(Catalog._convert_schema_if_needed(SCHEMA))
    old = [NestedField(3, "big", IntegerType()) if f.name == "big" else f for f in schema.fields]
    old_schema = Schema(*(field for field in old if field.name != "s"))
    built = iceberg.TableBuilder(folder, old_schema, rng.choice([2, 3]), row_group_rows=7)
    built.append(as_ticks(old_rows(rng).drop_columns("s")))
    built.evolve(schema)
    built.append(as_ticks(random_rows(rng, 20, 15)))
    built.delete_positions(lambda row: row["id"] % 9 == 1)
    built.delete_keys(["k"], [{"k": 2}])
    built.partition_by(("k", "identity"))
    for first_id in (35, 50):
        built.append(as_ticks(random_rows(rng, first_id, 15)))
    return lo.offload(built.table(), properties), built.live()


def as_ticks(rows):
    ticks = {pa.date32(): pa.int32()} | {f.type: pa.int64() for f in list(SCHEMA)[-2:]}
    return rows.cast(
        pa.schema(f.with_type(ticks.get(f.type, f.type)) for f in rows.schema)
    ).to_pylist()


def delta_table(rng, folder, properties):
    old = SCHEMA.set(2, pa.field("big", pa.int32())).remove(8)
    built = delta.TableBuilder(folder, old)
    parts = [old_rows(rng), *(random_rows(rng, first_id, 15) for first_id in (20, 35, 50))]
    built.append(parts[0].drop_columns("s").cast(old), row_group_size=7)
    widened = built.schema.set(2, built.schema.field(2).with_type(pa.int64()))
    built.set_schema(widened.insert(8, SCHEMA.field("s")))
    for part in parts[1:]:
        built.append(part, row_group_size=7)
    built.delete(1, [0, 8])
    live = pa.concat_tables(parts).filter(~pc.field("id").isin([20, 28]))
    return lo.DeltaTable(folder, properties=properties), live


@pytest.fixture(autouse=True)
def as_for_large_tables(monkeypatch):
    monkeypatch.setattr(fetching, "_FEWEST_ROWS_TO_FIX", 0)
    monkeypatch.setattr(fetching, "_FEWEST_ROWS_TO_GROUP", 0)
    monkeypatch.setattr(fetching, "_MOST_GROUPS", 1)
    monkeypatch.setattr(streams, "_FEWEST_ROWS", 0)


def check_random_queries(rng, pairs):
    """`pairs` has each table beside its live rows."""
    tables = {name: table for name, (table, _) in pairs.items()}
    oracle = Oracle(**{name: rows for name, (_, rows) in pairs.items()})
    queries, reads = Queries(rng, [name for name in tables for _ in name]), []
    for _ in range(QUERIES_PER_SEED):
        query, ordered = queries.query()
        print(query)
        try:
            expected = oracle.answer(query)
        except (duckdb.OutOfRangeException, duckdb.ConversionException):
            # Which rows an expression meets, and so whether it fails, depends on the plan.
            continue
        outcome = Query(query, named_tables(tables)).run()
        assert not outcome.obstacle
        assert_same_answer(outcome.rows, expected, ordered)
        reads += outcome.reads
    assert any(read.grouping for read in reads)
    assert any(read.order for read in reads)
    assert any(read.key_filters for read in reads)


@pytest.mark.parametrize("seed", SEEDS)
def test_both_formats_together(seed, side, tmp_path):
    rng = random.Random(f"{seed} {type(side).__name__}")
    delta.TableBuilder(tmp_path / "empty", SCHEMA)
    # A table is drawn as often as its name has letters.
    pairs = {
        "iceberg": iceberg_table(rng, tmp_path, side.properties),
        "delta": delta_table(rng, tmp_path / "delta", side.properties),
        "e": (lo.DeltaTable(tmp_path / "empty", properties=side.properties), SCHEMA.empty_table()),
        "a": (random_rows(rng, 3, 12),) * 2,
    }
    for name in ("iceberg", "delta"):
        side.place(pairs[name][0])
    with side.reading():
        check_random_queries(rng, pairs)


@pytest.mark.parametrize("format", LAKES)
def test_pending_rows(format, cluster, tmp_path):
    rng = random.Random(format)
    lake = LAKES[format](tmp_path, cluster=cluster)
    parts = [random_rows(rng, first_id, 20) for first_id in (0, 20, 40)]
    lake.create(parts[0])
    for part in parts[1:]:
        lake.append(part)
    table = Osds(cluster).place(lake.offloaded())
    rows, changed = lo.enable_rows(table, ["id"], objects=2), random_rows(rng, 52, 16)
    rows.upsert(changed)
    rows.delete({"id": 0})
    live = pa.concat_tables([pa.concat_tables(parts)[1:52], changed])
    with lo.profile() as profile:
        check_random_queries(rng, {"t": (table, live)})
    assert profile.row_groups_offloaded > 0
    assert profile.files_answered == 0
