"""Expressions against DuckDB, as filters, group keys, aggregate arguments and computed columns."""

from decimal import Decimal

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lakehouse_offload as lo
from lakehouse_offload import _native
from lakehouse_offload.ceph.connection import Connection
from lakehouse_offload.model.expression import (
    ColumnRef,
    LiteralValue,
    arithmetic,
    case,
    cast,
    coalesce,
    comparison,
)
from lakehouse_offload.model.predicate import (
    Compare,
    Holds,
    In,
    IsNull,
    StartsWith,
    all_of,
    any_of,
    negate,
    not_true,
    passes,
)
from lakehouse_offload.scan.reduce.aggregation import Aggregation, Measure
from lakehouse_offload.scan.reduce.computation import Computation
from lakehouse_offload.scan.run.executor import Scan
from tests.sides import Osds

COUNT = 10_000
INT, CENTS, SUM = pa.int32(), pa.decimal128(15, 2), pa.decimal128(38, 0)


def _rows():
    random = np.random.default_rng(3)

    def some(values, kind):
        picks = pa.array(random.integers(0, len(values), COUNT), mask=random.random(COUNT) < 0.1)
        return pa.array(values, kind).take(picks)

    reals = [float("nan"), -float("nan"), 0.0, -0.0, 1.5, -2.0, float("inf")]
    words = ["", "a", "ab", "é", "zebra crossing"]
    return pa.table(
        {
            "id": range(COUNT),
            "a": some([*range(-5, 6), 2**31 - 1], INT),
            "b": some(range(-5, 6), INT),
            "x": some(reals, pa.float64()),
            "y": some(reals, pa.float64()),
            "s": some(words, pa.string()),
            "t": some(words, pa.large_string()),
            "price": some([Decimal(n) / 100 for n in range(-300, 300, 7)], CENTS),
            "flag": some([True, False], pa.bool_()),
            "point": some(
                [{"m": n or None, "n": n} for n in range(4)], pa.struct({"m": INT, "n": INT})
            ),
        }
    )


ROWS = _rows()
a, b, x, y, s, t, price, flag = (ColumnRef(f.type, (f.name,)) for f in list(ROWS.schema)[1:-1])
m = ColumnRef(INT, ("point", "m"))
a_is_small = passes(Compare((), "<", 9), {(): a})
doubled = arithmetic("+", a, a, INT)


def text(value):
    return LiteralValue(pa.string(), value.encode())


label = case([(comparison("<", a, b), text("less")), (flag, s)], text("other"))
CONDITIONS = {
    "a < b": comparison("<", a, b),
    "m >= b": comparison(">=", m, b),
    "x <= y": comparison("<=", x, y),
    "x = y": comparison("=", x, y),
    "s != t": comparison("!=", s, t),
    "s > 'a'": comparison(">", s, text("a")),
    "flag": flag,
    "case when flag then a < b else x > y end": case(
        [(flag, comparison("<", a, b))], comparison(">", x, y)
    ),
    "case when a < b then 'less' when flag then s else 'other' end like 'a%'": passes(
        StartsWith((), b"a"), {(): label}
    ),
    "a in (1, 2) or s is null": passes(
        any_of([In(("a",), (1, 2)), IsNull(("s",))]), {("a",): a, ("s",): s}
    ),
    "a < 9 and a::bigint + a > b": passes(
        all_of([Holds(a_is_small), Holds(comparison(">", doubled, b))]), {("a",): a, ("b",): b}
    ),
}
NUMBERS = {
    "case when a < 9 then a + a else b end": case([(a_is_small, doubled)], b),
    "case when s = t then 1 end": case(
        [(comparison("=", s, t), LiteralValue(INT, 1))], LiteralValue(INT, None)
    ),
    "coalesce(m, b, 7)": coalesce(m, b, LiteralValue(INT, 7)),
    "b::bigint * a": arithmetic("*", cast(b, pa.int64()), a, pa.int64()),
}
VALUES = {
    **CONDITIONS,
    **NUMBERS,
    "case when a < b then 'less' when flag then s else 'other' end": label,
    "price - b": arithmetic("-", price, cast(b, CENTS), pa.decimal128(16, 2)),
    "price::double / 4": arithmetic("/", cast(price, x.type), LiteralValue(x.type, 4.0), x.type),
    "s": s,
}


def answer(query):
    with duckdb.connect(config={"threads": 1}) as database:
        database.register("given", ROWS)
        # A table of its own, since pyarrow would apply a pushed filter with other rules for NaN.
        database.execute("create table t as select *, point.m as m from given")
        return database.execute(query).fetchall()


def tuples(table):
    return list(zip(*(column.to_pylist() for column in table.columns), strict=True))


@pytest.fixture
def source(side, tmp_path):
    pq.write_table(ROWS, tmp_path / "rows.parquet")
    return side.place(lo.open_parquet(tmp_path, side.properties)).source


def test_filters(side, source):
    truths = answer(f"select {', '.join(CONDITIONS)} from t order by id")
    for at, (sql, condition) in enumerate(CONDITIONS.items()):
        term = Holds(condition)
        for predicate, kept in [
            (term, [True]),
            (negate(term), [False]),
            (not_true(term), [False, None]),
        ]:
            with side.reading():
                found = Scan(source, source.columns[:1], predicate).to_table()["id"].to_pylist()
            assert found == [n for n, row in enumerate(truths) if row[at] in kept], (sql, kept)


def test_computed_columns(side, source):
    computed = Computation(source.columns, list(VALUES), list(VALUES.values()))
    with side.reading():
        found = Scan(source, source.columns, Holds(flag), reduction=computed).to_table()
    found.validate(full=True)
    assert found.schema.types == [one.type for one in VALUES.values()]
    assert tuples(found) == answer(f"select {', '.join(VALUES)} from t where flag order by id")


def test_group_keys_and_aggregate_arguments(side, source):
    measures = [Measure("Sum", one, SUM) for one in NUMBERS.values()]
    measures += [Measure("Count", CONDITIONS["a < b"], pa.int64()), Measure("Max", label, s.type)]
    calls = [*(f"sum({sql})" for sql in NUMBERS), "count(a < b)"]
    calls.append("max(case when a < b then 'less' when flag then s else 'other' end)")
    merges = [
        (str(n + 1), "max" if one.function == "Max" else "sum") for n, one in enumerate(measures)
    ]
    for sql, key in VALUES.items():
        with side.reading():
            grouping = Aggregation(source.columns, [key], measures)
            partials = Scan(source, source.columns, reduction=grouping).to_table()
        named = partials.rename_columns([str(n) for n in range(partials.num_columns)])
        found = named.group_by("0").aggregate(merges)
        assert set(tuples(found)) == set(
            answer(f"select {sql}, {', '.join(calls)} from t group by 1")
        ), sql


@pytest.mark.parametrize(
    "condition",
    [
        comparison(">", doubled, b),
        passes(IsNull(()), {(): doubled}),
        case([(comparison(">", doubled, b), flag)], flag),
        comparison("=", coalesce(m, doubled), b),
        comparison("=", cast(a, pa.int8()), cast(b, pa.int8())),
    ],
)
def test_an_overflow_that_a_result_depends_on_is_an_error(source, condition):
    with pytest.raises(lo.OutOfRangeError):
        Scan(source, (), Holds(condition)).count()


def test_a_worker_that_lacks_a_function_takes_every_other_request(cluster, tmp_path, monkeypatch):
    pq.write_table(ROWS, tmp_path / "rows.parquet")
    osds, execute, replies = Osds(cluster), Connection.execute, []
    source = osds.place(lo.open_parquet(tmp_path, osds.properties)).source

    def from_a_later_client(connection, target, method, request, size):
        reply = execute(connection, target, method, request.replace(b"coalesce", b"invented"), size)
        replies.append(_native.Reply(reply))
        return reply

    monkeypatch.setattr(Connection, "execute", from_a_later_client)
    unknown = Holds(comparison("<", coalesce(a, b), b))
    with pytest.raises(lo.NotOffloadableError, match=r"lacks an operation \(invented\)"):
        Scan(source, (), unknown).count()
    assert replies[-1].features == _native.FEATURES
    assert "case" in _native.FEATURES

    ((count,),) = answer("select count(*) from t where a < b")
    with osds.reading():
        assert Scan(source, (), Holds(CONDITIONS["a < b"])).count() == count
    with pytest.warns(lo.OffloadWarning, match="lacks an operation"):
        assert (
            Scan(lo.open_parquet(tmp_path, cluster.properties).source, (), unknown).count() == count
        )
