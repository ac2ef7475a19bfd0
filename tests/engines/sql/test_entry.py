"""`lo.sql` as users call it: its arguments, its errors, and what it leaves behind."""

import gc
import multiprocessing
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import duckdb
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import lakehouse_offload as lo
from lakehouse_offload.engines.duckdb.syntax import VOLATILE
from tests.engines.sql.answers import OFFLINE, Oracle, assert_same_answer


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("selec 1", "syntax error"),
        ("select prize from t", r'(?s)"prize" not found.*price'),
        ("select * from missing", "missing does not exist"),
        ("select item::int from t", "Could not convert"),
        (" ; ", "empty"),
        (b"select 1", "text, not bytes"),
        ("select '\udc80'", "UTF-8"),
    ],
)
def test_bad_query(query, message, shop):
    with pytest.raises(lo.InvalidInputError, match=message):
        lo.sql(query, **shop)
    assert lo.sql("\ufeffselect count(*)\r\nfrom t;\r\n", **shop)[0].to_pylist() == [4000]


def test_bad_tables(shop):
    with pytest.raises(lo.InvalidInputError, match="'t' is a str, not a table"):
        lo.sql("from t", t="/some/path")
    with pytest.raises(lo.InvalidInputError, match="one name in SQL"):
        lo.sql("from t", t=shop["t"], T=shop["t"])


def test_python_variables_are_no_tables():
    rows = pa.table({"a": [1]})  # noqa: F841
    with pytest.raises(lo.InvalidInputError, match="rows does not exist"):
        lo.sql("from rows")


def test_no_extension_is_fetched(shop):
    query = "select distinct value from duckdb_settings() where name like 'auto%known_extensions'"
    for text in (query, f"{query} and exists (from t)"):
        assert lo.sql(text, **shop)[0].to_pylist() == ["false"]


def test_data_frames_filtered_datasets_and_dotted_names(shop):
    tables = {"db.t": shop["t"].filter(pc.field("id") < 5), "f": pd.DataFrame({"id": [3, 9]})}
    for query in (
        "select id from db.t join f using (id)",
        "select db.t.id from db.t semi join f using (id)",
    ):
        assert lo.sql(query, **tables).to_pydict() == {"id": [3]}


@pytest.fixture
def extremes(side, tmp_path):
    rows = pa.table(
        {
            "n": [2**63 - 1, 2**63 - 1, None],
            "d": pa.array([Decimal(10**38 - 1), Decimal(10**37), None], pa.decimal128(38, 0)),
            "cents": pa.array([Decimal("9" * 15 + ".99")] * 3, pa.decimal128(17, 2)),
        }
    )
    pq.write_table(rows, tmp_path / "t.parquet")
    return side.place(lo.open_parquet(tmp_path, side.properties)), Oracle(t=rows)


def test_overflow_is_an_error_just_where_duckdb_has_one(extremes):
    table, oracle = extremes
    for value in ("sum(n * 2)", "max(n + 1)", "sum(d)", "sum(d * 10)", "sum(cents * cents)"):
        with pytest.raises(duckdb.OutOfRangeException):
            oracle.answer(f"select {value} from t")
        with pytest.raises(lo.OutOfRangeError, match="Overflow"):
            lo.sql(f"select {value} from t", t=table)
    for value in ("sum(n)", "avg(n)", "max(d - 1)", "sum(cents / 2)", "sum(n::hugeint * 2)"):
        query = f"select {value} from t"
        assert_same_answer(lo.sql(query, t=table), oracle.answer(query))


def test_a_scan_s_error_comes_through_as_itself(tmp_path):
    pq.write_table(pa.table({"a": [1, 2]}), tmp_path / "1.parquet")
    table = lo.open_parquet(tmp_path, {"offload.mode": "always"})
    with pytest.raises(lo.NotOffloadableError, match="always"):
        lo.sql("select sum(a) from t", t=table)


def test_explain_reads_no_rows(shop):
    query = "EXPLAIN\nselect sum(id) from t join shops using (shop) where city = 'Oslo'"
    with lo.profile() as profile:
        sections = dict(zip(*lo.sql(query, **shop).to_pydict().values(), strict=True))
    assert profile.rows == 0
    assert "Join filter: shop in shops.shop" in sections["t"]
    assert "physical_plan" in sections


def test_a_finished_query_holds_no_table(shop_folder):
    table = lo.open_parquet(shop_folder / "t")
    lo.sql("select id from t where id % 2 = 1 limit 1", t=table)
    source = weakref.ref(table.source)
    del table
    gc.collect()
    assert source() is None


def test_threads_and_forked_children_get_their_own_answers(shop):
    def total(limit):
        return lo.sql(f"select count(*) from t where id < {limit}", **shop)[0][0].as_py()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(total, range(12))) == list(range(12))
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(total(7)))
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 7


def test_missing_duckdb_names_the_extra():
    program = (
        "import sys, lakehouse_offload as lo; sys.modules['duckdb'] = None; lo.sql('select 1')"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "pip install 'lakehouse-offload[duckdb]'" in result.stderr


def test_every_volatile_function_is_known():
    query = "select function_name from duckdb_functions() where stability = 'VOLATILE'"
    assert {name for (name,) in duckdb.connect(config=OFFLINE).sql(query).fetchall()} <= VOLATILE


def test_an_error_does_not_quote_the_rewritten_query(shop):
    with pytest.raises(lo.InvalidInputError, match=r"convert string 'item 8' to INT32$"):
        lo.sql("select sum(id), max(item)::int from t", **shop)


@pytest.mark.parametrize(
    "query",
    [
        "/* why; */ explain select count(*) from t; -- é;",
        "explain(select count(*) from t where item <> 'é;');;",
        "EXPLAIN /**/ ANALYZE -- it\nselect count(*) from t",
    ],
)
def test_explain_however_it_is_written(query, shop):
    assert "Aggregate:   count(*)" in lo.sql(query, **shop)[1][0].as_py()


def test_explain_runs_no_later_statement(shop, tmp_path):
    with pytest.raises(lo.InvalidInputError, match="only one statement"):
        lo.sql(f"explain select 'é'; copy t to '{tmp_path}/out.csv'", **shop)
    assert not list(tmp_path.iterdir())
    assert lo.sql("explain (format json) from t", **shop)[1][0].as_py().startswith("[")
