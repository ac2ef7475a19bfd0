"""Polars, pyarrow, Dask and Spark push filters on computed values, each with its own meaning."""

import datetime as dt
import re

import dask
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import lakehouse_offload as lo
from tests.engines.awkward import ORDINARY, awkward_rows
from tests.engines.tables import parquet_table
from tests.sides import Client, Osds

DAY = dt.date(2026, 11, 1)
HOUR = dt.datetime(2026, 11, 1, 6)

c = pl.col
POLARS = [
    *(c.tz.dt.date() == DAY, c.tz.dt.hour() == 1, c.ts.cast(pl.Date) > c.d, c.ns.dt.second() == 59),
    *(c.tz.dt.convert_time_zone("Australia/Lord_Howe").dt.minute() < 30, c.d.dt.month() == 3),
    *(c.ts.dt.weekday() > c.ts.dt.week(), c.tz.dt.ordinal_day() == c.ts.dt.day()),
    *(c.ts.dt.truncate("1h") == HOUR, c.ns.dt.truncate("1w").dt.day() == 26),
    *(c.ts.dt.truncate("7m").dt.minute() == 3, c.ts.dt.truncate("3d").dt.day() == 1),
    *(c.s.str.to_lowercase().str.contains("get"), c.s.str.to_uppercase().str.ends_with("É ")),
    *(c.s.str.len_chars() < c.s.str.len_bytes(), c.s.str.slice(1, 2) == c.u.str.slice(1, 2)),
    *(
        c.s.str.head(-1) == "GE",
        c.s.str.tail(2) == c.u.str.slice(-2),
        c.s.str.strip_chars("a") == "",
    ),
    *(c.s.str.contains(".", literal=True), ~c.s.str.contains("(?i)^e.+[0-9]$"), c.s < c.u),
    *(c.i + 1 > c.k * 100, c.i % 7 == c.k // 2, c.i > c.f * 100, ~(c.f >= c.f - 1), c.i * c.i < 9),
    *(
        pl.when(c.ok & (c.f > 1)).then(c.i).otherwise(0) > 1,
        c.i.fill_null(0) < pl.coalesce(c.k, c.i),
    ),
    *(c.l.list.contains("a"), ~c.l.list.contains("é"), c.l.list.len() > 1),
    *(c.l.list.get(-1, null_on_oob=True) == "a", c.p.struct.field("x") * 2 == c.k),
    *(c.j.str.json_path_match("$.z") == 'q"\\', c.j.str.json_path_match("$.n").is_null()),
]
f = pc.field
ARROW = [
    *(f("tz").cast("date32") == DAY, pc.year(f("tz")) == 2021, pc.hour(f("tz")) == 1),
    *(
        pc.day_of_week(f("ns")) == 6,
        pc.iso_week(f("d")) == 1,
        pc.day_of_year(f("ts")) < pc.day(f("tz")),
    ),
    *(
        pc.floor_temporal(f("ts"), unit="hour") == HOUR,
        pc.day(pc.floor_temporal(f("ns"), unit="week")) == 26,
    ),
    *(
        pc.match_substring(pc.utf8_lower(f("s")), "get"),
        pc.ends_with(pc.utf8_upper(f("num")), "NE"),
    ),
    *(pc.utf8_length(f("s")) < pc.binary_length(f("s")), pc.utf8_trim(f("s"), "a") == ""),
    *(pc.utf8_slice_codeunits(f("s"), -3, -1) == "GE", f("s") < f("u"), ~(f("i") > f("k"))),
    *(
        pc.add(f("i"), f("k")) < 9,
        pc.multiply(f("f"), 2) > f("f"),
        ~(f("f") == pc.subtract(f("f"), 0)),
    ),
    *(pc.coalesce(f("k"), 0) == 0, pc.list_value_length(f("l")) > 1),
    pc.map_lookup(f("m"), "a", "first").is_valid(),
]
DASK = [
    *("t.tz.dt.date == DAY", "t.tz.dt.hour != 1", "t.ns.dt.dayofweek == 6", "t.ts.dt.year > 2021"),
    *("t.ts.dt.floor('h') == HOUR", "t.ts.dt.normalize() == '2026-11-01'", "t.s.str.len() > 9"),
    *("t.s.str.lower().str.contains('get')", "t.s.str.contains('.', regex=False, na=False)"),
    *("t.num.str.upper().str.endswith('NE')", "t.s.str.slice(1, 3) == 'ET'", "t.s < t.u"),
    *("t.i + 1 < t.k", "t.i * t.i < 9", "~(t.f * 2 > t.f)", "t.s != t.u", "3 - t.i * 0.5 > 0"),
]


@pytest.fixture(scope="module")
def rows():
    rows = awkward_rows()
    # These hosts refuse some of the far times outright.
    for name in ("ts", "tz", "ns", "d"):
        values = rows[name][:ORDINARY].combine_chunks()
        zoned = pa.timestamp("us", "America/New_York") if name == "tz" else values.type
        odd = pa.array(
            [-500, -(10**5), 10**5 if name == "d" else 4 * 10**15], f"int{zoned.bit_width}"
        )
        mixed = pa.concat_arrays([values, odd.view(values.type), values])[: len(rows)]
        rows = rows.set_column(rows.schema.get_field_index(name), name, mixed.cast(zoned))
    return rows


@pytest.fixture(scope="module", params=["client", "osds"])
def side(request):
    return Client() if request.param == "client" else Osds(request.getfixturevalue("cluster"))


@pytest.fixture(scope="module")
def check(rows, side, tmp_path_factory):
    """Compare with the host in memory, and on ordinary rows see that storage did the selecting."""
    parts = rows[:ORDINARY], rows
    stored = [
        side.place(parquet_table(part, tmp_path_factory.mktemp("rows"), side.properties, ORDINARY))
        for part in parts
    ]

    def compare(in_memory, offloaded):
        counts = []
        for part, table in zip(parts, stored, strict=True):
            with side.reading() as profile:
                found = sorted(offloaded(table))
            assert found == sorted(in_memory(part))
            counts.append((profile.rows, len(found)))
        return counts[0]

    return compare


def _undecided(rows, condition):
    """Count the rows with a letter on whose other case the hosts disagree."""
    if not re.search("lower|upper", str(condition)):
        return 0
    return sum(bool(set(text or "") & set("İΣß")) for text in rows["s"][:ORDINARY].to_pylist())


@pytest.mark.parametrize("condition", POLARS, ids=str)
def test_polars(condition, check, rows):
    sent, kept = check(
        lambda rows: pl.DataFrame(rows).filter(condition)["id"],
        lambda table: lo.to_polars(table).filter(condition).select("id").collect()["id"],
    )
    assert sent - kept <= _undecided(rows, condition)


@pytest.mark.parametrize("condition", ARROW, ids=str)
def test_pyarrow(condition, check, rows):
    sent, kept = check(
        lambda rows: rows.filter(condition)["id"].to_pylist(),
        lambda table: table.to_table(["id"], filter=condition)["id"].to_pylist(),
    )
    assert sent - kept <= _undecided(rows, condition)


@pytest.mark.parametrize("text", DASK)
def test_dask(text, check, rows):
    def selected(t):
        return t[eval(text, {"t": t, "DAY": DAY, "HOUR": HOUR})]["id"]

    def in_pandas(rows):
        nullable = {pa.int32(): pd.Int32Dtype(), pa.int64(): pd.Int64Dtype()}
        return selected(rows.to_pandas(types_mapper=nullable.get))

    with dask.config.set(scheduler="synchronous"):
        sent, kept = check(in_pandas, lambda table: selected(lo.to_dask(table)).compute())
    assert sent - kept <= _undecided(rows, text)
