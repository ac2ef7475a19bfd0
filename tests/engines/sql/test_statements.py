"""Parameters, catalogs, streamed results, and statements around a query."""

import datetime as dt
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lakehouse_offload as lo
from tests.engines.sql.answers import Oracle, assert_same_answer, explained

FEW = "select id, item from t where id < 3"


def rows_fetched(query, **arguments):
    with lo.profile() as profile:
        return lo.sql(query, **arguments), profile.rows


@pytest.mark.parametrize(
    ("query", "params", "fetched"),
    [
        ("select id, ? from t where id < ? order by 1", ["'; drop table t; --", 3], 3),
        ("select $1, id from t where day = $2 and id > $1", [70, "2026-01-02"], 9),
        ("select count(*) from t where day > $Day", {"day": dt.date(2026, 1, 2)}, 4),
        ("select id from t where price = ? and item like ?", (Decimal("0.37"), "I%"), 2),
        ("select id from t where shop = ?", [None], 0),
        ("select id from t order by id desc limit ?", [2], 16),
        ("select ?::int[], ?", [[1, 2], b"\xff"], 0),
    ],
)
def test_parameters_stay_values(query, params, fetched, shop, shop_oracle):
    found, rows = rows_fetched(query, params=params, **shop)
    expected = shop_oracle.connection.sql(query, params=params).to_arrow_table()
    assert_same_answer(found, expected)
    assert rows <= fetched


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"params": [1, 2]}, "takes 1 parameters, not 2"),
        ({"params": "1"}, "pass a list or a dict"),
        ({"params": {"n": 1}}, r"differ in \$1"),
        ({"params": [1], "catalog": "prod"}, "load_catalog"),
        ({}, "(?i)parameter"),
    ],
)
def test_bad_arguments(arguments, message, shop):
    with pytest.raises(lo.InvalidInputError, match=message):
        lo.sql("from t where id = ?", **arguments, **shop)


def test_tables_may_have_the_names_of_arguments(shop):
    query = "select count(*) from params join catalog using (shop)"
    assert lo.sql(query, params=shop["t"], catalog=shop["shops"])[0].to_pylist() == [3428]


@pytest.mark.parametrize(
    "script",
    [
        f"create table u as {FEW}; from u",
        f"create or replace temp table u as ({FEW}); select u.* from u join t using (id) "
        "where t.id < 3",
        f"create table u (a int, b text); insert into u {FEW}; from u",
        "create view v(n) as select id, item from t; create view w as from v; from w where n < 3",
        "create view v as from shops; create or replace view v as from t; "
        "select a from v x(a) where a < 3",
        "with t as (from T where id > 2) select count(*) from t where id < 900",
        "with a as (from t where id < 3), t as (select 9 id) select a.id, t.id from a, t",
        "(with t as (select 9 id) from t) union all select id from t where id < 3",
        "with recursive t as (select id from t where id < 3 union all "
        "select id + 5 from t where id < 9) from t",
        "create view v as from t; with v as (from v where id < 3) select id from v",
        "set timezone = 'Asia/Tokyo'; select t.at from t where t.at < '1970-01-01 09:30'",
        f"set variable n = 3; /* é; */ {FEW.replace('3', 'getvariable($$n$$)')};",
    ],
)
def test_pushdown_survives_other_statements(script, shop, shop_rows):
    found, rows = rows_fetched(script, **shop)
    assert_same_answer(found, Oracle(**shop_rows).answer(script))
    assert 0 < rows <= 6


@pytest.mark.parametrize(
    "script",
    [
        "create view v as from shops; with v as (select 1) from v",
        "create view v as from shops; create temp table v as select 1; from v",
        "create view v as from shops; alter view v rename to w; create table v(a int); from v",
        "create table u as select 1; create view v as from u; with u as (select 2) from v, t "
        "where id = 1",
        "set default_collation = 'nocase'; select count(*) from t where item = 'item 1'",
        "set ieee_floating_point_ops = false; set error_on_division_by_zero = false; "
        "select sum(id / weight) from t where id < 3",
        "begin; create table u as from shops; rollback; select count(*) from t",
        "create table u as from shops; show tables",
    ],
)
def test_what_earlier_statements_changed_holds(script, shop, shop_rows):
    assert_same_answer(lo.sql(script, **shop), Oracle(**shop_rows).answer(script))


def test_copy(shop, tmp_path):
    query = f"copy (select sum(id) n from t where id < ?) to '{tmp_path}/out.parquet'"
    assert rows_fetched(query, params=[100], **shop)[1] == 1
    assert pq.read_table(tmp_path / "out.parquet")["n"].to_pylist() == [4950]
    assert "Filter: id < 3" in explained(f"set threads = 1; copy ({FEW}) to '/dev/null'", **shop)


def test_explain_after_set(shop):
    found = lo.sql(f"set timezone = 'UTC'; explain {FEW}", **shop)
    assert "Filter:      id < 3" in found[1][0].as_py()


def test_catalog(tmp_path):
    catalog = lo.load_catalog("c", uri=f"sqlite:///{tmp_path}/c.db", warehouse=str(tmp_path))
    rows = pa.table({"id": [1, 2]})
    for name in ("a.t", "a.u", "a.b.u"):
        catalog.create_namespace_if_not_exists(name[:-2])
        catalog.create_table(name, rows.schema).append(rows)

    def first_column(query, **tables):
        return lo.sql(query, catalog=catalog, **tables)[0].to_pylist()

    assert first_column("SHOW TABLES;", x=rows) == ["a.b.u", "a.t", "a.u", "x"]
    assert first_column('show tables from "a".b') == ["u"]
    assert first_column("select count(*) from A.T, a.b.u, t x, c.a.u y") == [16]
    assert first_column("select count(*) from t", t=rows[:1]) == [1]
    assert first_column("create table t as from a.u where id = 2; from t") == [2]
    assert first_column("with t as (from t where id = 2) from t") == [2]
    assert first_column("set threads = 1; show tables") == ["a.b.u", "a.t", "a.u"]
    assert first_column("USE a.B; show tables") == ["u"]
    catalog.load_table("a.b.u").append(rows)
    assert first_column("use a.b; select count(*) from u, t") == [8]
    assert first_column("use c.a; select count(*) from u") == [2]
    assert first_column("describe a.t") == ["id"]
    for query, message in [
        ("from u", "a.u or a.b.u"),
        ("from a.z", "z"),
        ("use z; from t", "z"),
        ("insert into a.t values (3)", "not a.? table"),
        ("show tables from z", "z"),
    ]:
        with pytest.raises(lo.InvalidInputError, match=message):
            first_column(query)


def test_batches_are_made_as_they_are_taken(shop):
    reader = lo.sql_batches("select id, range from t, range(1000000000000)", **shop)
    assert reader.schema.names == ["id", "range"]
    assert all(len(reader.read_next_batch()) for _ in range(3))
    del reader
    for query in (FEW, f"{FEW} and id > 3", "set threads = 1; select sum(id) from t"):
        assert_same_answer(lo.sql_batches(query, **shop).read_all(), lo.sql(query, **shop))


def test_errors_of_batches(shop):
    with pytest.raises(lo.InvalidInputError, match="prize"):
        lo.sql_batches("select prize from t", **shop)
    late = "select (case when range > 3000000 then 'x' else '1' end)::int from range(4000000)"
    reader = lo.sql_batches(late)
    with pytest.raises(lo.InvalidInputError, match="Could not convert"):
        reader.read_all()
