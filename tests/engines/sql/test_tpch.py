"""All 22 TPC-H queries give DuckDB's answers, from the OSDs, on both formats."""

import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lakehouse_offload as lo
from lakehouse_offload.engines.duckdb.query import Query
from lakehouse_offload.engines.duckdb.tables import named_tables
from tests.engines.sql.answers import TPCH, Oracle, assert_same_answer
from tests.lakes import LAKES
from tests.sides import Osds


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """The smallest round scale at which every query has rows to return."""
    folder = tmp_path_factory.mktemp("tpch")
    program = Path(sys.executable).with_name("tpchgen-cli")
    options = ["--scale-factor", "0.02", "--output-dir", folder]
    subprocess.run([program, "parquet", *options], check=True, capture_output=True)
    return {path.stem: _with_plain_strings(pq.read_table(path)) for path in folder.iterdir()}


def _with_plain_strings(rows):
    plain = [f.with_type(pa.string()) if f.type == pa.string_view() else f for f in rows.schema]
    return rows.cast(pa.schema(plain))


@pytest.fixture(scope="module")
def oracle(data):
    return Oracle(**data)


@pytest.fixture(scope="module", params=LAKES)
def tables(request, data, cluster, tmp_path_factory):
    side, placed = Osds(cluster), {}
    for name, rows in data.items():
        lake = LAKES[request.param](tmp_path_factory.mktemp(name), cluster=cluster)
        lake.create(rows[: len(rows) // 2])
        lake.append(rows[len(rows) // 2 :])
        placed[name] = side.place(lake.offloaded(**side.properties))
    return placed


@pytest.mark.parametrize("number", range(1, 23))
def test_query(number, tables, oracle, cluster):
    expected = oracle.answer(TPCH[number])
    with Osds(cluster).reading():
        outcome = Query(TPCH[number], named_tables(tables)).run()
    assert not outcome.obstacle
    assert expected.columns[-1].drop_null()
    assert_same_answer(outcome.rows, expected, ordered=True)


@pytest.mark.parametrize(("number", "most_rows"), [(1, 8), (6, 2), (17, 1000), (19, 100)])
def test_few_rows_leave_storage(number, most_rows, tables):
    with lo.profile() as profile:
        lo.sql(TPCH[number], **tables)
    assert 0 < profile.rows <= most_rows
