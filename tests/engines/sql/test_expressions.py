"""Computed filters, keys and arguments are pushed, and give DuckDB's answers and errors."""

import random
import re
import sys
from contextlib import nullcontext

import duckdb
import pyarrow as pa
import pytest

import lakehouse_offload as lo
from lakehouse_offload.engines.duckdb.query import Query
from lakehouse_offload.engines.duckdb.tables import named_tables
from lakehouse_offload.formats.tables import source_of
from lakehouse_offload.model import expression as kernel
from lakehouse_offload.model.values import to_values
from lakehouse_offload.scan.reduce.computation import Computation
from lakehouse_offload.scan.run.executor import Scan
from tests.engines.awkward import ORDINARY, ZONES, awkward_rows
from tests.engines.sql.answers import Oracle, assert_same_answer, explained
from tests.engines.tables import parquet_table, table_with_pending_rows
from tests.lakes import LAKES
from tests.sides import Client, Osds


def _listed(text):
    return [one.strip() for one in re.split(r"[;\n]", text) if one.strip()]


_PARTS = "year quarter month day hour minute second dayofweek isodow dayofyear week isoyear"
_UNITS = "year quarter month week day hour minute second"
OF_TIMES = [
    *(f"{part}(#)" for part in _PARTS.split()),
    *(f"date_trunc('{unit}', #)" for unit in _UNITS.split()),
    *_listed("""
    #::date; #::timestamp; #::timestamptz; extract(dow from #); epoch(#); epoch_ms(#); dayname(#)
    strftime(#, '%Y-%m-%d %H:%M:%S'); strftime(#, '%y %j %a %b %I%p'); monthname(#)
    time_bucket(interval 5 minute, #); time_bucket(interval 2 day, #)
    time_bucket(interval 5 month, #); # + interval 90 minute
    #::timestamp at time zone 'Europe/Oslo'; date_diff('second', ms, #::timestamptz)
    """),
]
VALUES = _listed("""
    ns::date; ns::timestamp; ms::date; ms; ts::time; d::varchar; d + i; d - ts::date
    year(d); week(d); date_trunc('month', d); d::timestamptz; date_diff('month', d, ts::date)
    date_diff('hour', ts, ns::timestamp); ts - interval 3 day; epoch_ms(k * 1000); to_timestamp(f)
    lower(s); upper(s); length(s); strlen(s); substr(s, 2); substr(s, 2, 3); substr(s, 0, 2)
    substr(s, -2); substr(s, -3, 2); substr(s, -9, 20); s[2:4]; left(s, 2); left(s, -1)
    right(s, 2); right(s, -1); trim(s); ltrim(s, 'a/'); rtrim(s); position('a' in s); s || u
    split_part(s, '/', 2); split_part(s, 'aa', -1); string_split(s, ',')[3]; concat(s, '-', u)
    replace(s, 'a', 'éé'); regexp_extract(s, '(\\d+)|(x)', 1); regexp_extract(s, '/[a-z]+')
    i::varchar; try_cast(num as int); try_cast(num as double); nullif(nullif(num, ''), 'none')::int
    i + k; i * i; -i; i // k; i % k; i / k; f * price; price * 1.5 - i; abs(i); abs(f); f::int
    floor(f); ceil(i / 7); round(f); round(f, 2); ok::int; least(i, k); greatest(f, i, 1)
    coalesce(i, k, 0); coalesce(s, 'none'); nullif(i, 3); if(ok, s, u)
    case when i > 500 then 'high' when f < 1 or s like 'a%' then u end
    case k when 1 then i + 1 when 2 then 0 else i * 2 end
    i < k; s >= u; f = i; tz > ts; d <= ts; i between k and 300; k in (i, 2); i in (1, 2, null)
    s is distinct from u; not ok or i > 3; lower(s) like '%e%'; length(s) is null; ok is not true
    p.x + 1; upper(p."in".s); p is null; m['a']; map_extract(m, 'GET')[1]; m[u]; cardinality(m)
    s[1]; s[3]; list_contains(map_keys(m), 'a'); u in map_keys(m); list_has_all(l, ['a', 'é'])
    l @> ['a']; j ->> '/a'; j ->> '/zz/a'; tz - interval '3 days 1 hour'
    map_contains(m, 'é'); l[1]; l[-1]; l[k]; len(l); list_contains(l, 'a'); u in l
    map_contains(m, u)
    list_has_any(l, ['a', 'é'])
    j ->> 'a'; j ->> '$.o.b'; j -> 'o' ->> 'b'; j ->> '$.o."c d"[0]'; j ->> 'z'; j ->> 0
    json_extract_string(j, '$.missing.a'); (j -> 'a')::varchar; (j ->> 'n')::int; (j -> 'n')::double
    j::json ->> 'a'; json_valid(j); json_exists(j, '$.a'); (j -> 'a') = '"x"'
""")
FILTERS = _listed("""
    tz::date = '2026-11-01'; tz::date <> '2026-03-08'; tz::date in ('2017-10-15', '2018-02-17')
    tz::date between '2018-02-17' and '2026-03-08'; ts::date > '2024-02-29'; ns::date = '2021-01-01'
    year(tz) in (1985, 2021); date_trunc('week', tz)::date <= '2024-12-30'; ms::date < '2021-01-01'
    tz::timestamp < '2026-11-01 01:30'; ts > timestamptz '2026-11-01 05:45Z'; year(d) <> 2024
    d >= timestamptz '2017-10-15 03:00Z'; tz + interval 1 hour >= '2026-03-08'
    time_bucket(interval 1 hour, tz) = '2026-11-01 06:00Z'; hour(tz) = 1 or upper(s) = 'A'
""")
QUERIES = _listed("""
    select tz::date, count(*), sum(i) from t group by all
    select date_trunc('hour', tz) h, lower(s), count(*) from t group by h, 2 having h > '2020-01-01'
    select md5(lower(s)), p.x, max(p."in".s), count(p) from t group by all
    select m['a'], list_contains(l, 'a'), avg(f) filter (isfinite(1) and f < 9) from t group by all
    select j ->> 'a', j -> 'o' ->> 'b', count(*) from t where json_valid(j) group by all
    select count(distinct s), count(distinct i % 7) filter (ok), sum(distinct k), count(*) from t
    select ok, count(distinct tz::date), approx_count_distinct(u) from t group by rollup (ok)
    select count_if(i > k), count(*) filter (s < u), sum(ok), bool_or(f > 1), bool_and(ok) from t
    select count_if(ok), count(*) filter (ok), min(s), count(distinct s) from t where i = -99
    select tz::date, i < k, hour(ts) + i % 2, count(distinct id), count(*) from t group by all
    select distinct length(s) // 3, year(ts) from t
    select sum(case when ok then price else 0 end), max((j ->> 'n')::int) from t group by k
    select sum(i * i) filter (i < 100) from t
    select count(*) from t where (j ->> 'a') = 'x'
    select id from t where (j ->> 'a') = 'x' or i + k > 500
    select id, p.x from t where upper(s) < 'B' and p."in".s > 'a'
    select id from t where upper(s) > 'Z' order by id desc limit 5
    select count(*) from (from t where upper(s) = 'ŉ' or i = 3 limit 4)
    with a as (select tz::date e, i from t where ok) select e, sum(i) from a where i > 3 group by e
    select h, count(*), max(u) from (select *, hour(tz) h from (from t where i > 9)) group by h
    with a as (select lower(u) w, f from t), b as (select w, max(f) from a group by w) from b
    select (j ->> 'n')::int // 100, count(*) from t group by 1
""")


@pytest.fixture(scope="module")
def rows():
    return awkward_rows()


@pytest.fixture(scope="module")
def oracle(rows):
    return Oracle(t=rows, ordinary=rows[:ORDINARY])


@pytest.fixture(scope="module", params=["client", "osds"])
def side(request):
    return Client() if request.param == "client" else Osds(request.getfixturevalue("cluster"))


@pytest.fixture(scope="module")
def tables(rows, side, tmp_path_factory):
    def stored(part):
        folder = tmp_path_factory.mktemp("awkward")
        return side.place(parquet_table(part, folder, side.properties, ORDINARY // 2))

    return {"t": stored(rows), "ordinary": stored(rows[:ORDINARY])}


def _run(query, tables, zone, **options):
    return Query(f"set TimeZone = '{zone}'; {query}", named_tables(tables), **options).run()


def _check_values(texts, table, oracle, side, zone="UTC", sure_rows=ORDINARY):
    """Wherever the kernel gives a value, DuckDB gives the same one, and no error."""
    calls = ", ".join(f"count({text})" for text in texts)
    (read,) = _run(f"select {calls} from t", {"t": table}, zone, only_explain=True).reads
    assert read.grouping, read.obstacles
    measures = read.grouping.reduction().measures
    partials = {one.field.name: measures[one.measure].argument for one in read.grouping.partials}
    merges = [text for _, text in sorted(read.grouping.merges.items())]
    source, wrong = source_of(table), []
    oracle.connection.execute(f"set TimeZone = '{zone}'")
    for text, merge in zip(texts, merges, strict=True):
        value = partials[re.search(r"__offload_\d+", merge)[0]]
        is_null = kernel.comparison("=", value, value)
        failed = kernel.recover(
            kernel.case([(is_null, kernel.literal(0))], kernel.literal(0)), kernel.literal(1)
        )
        shown = [kernel.recover(value, kernel.LiteralValue(value.type, None)), failed]
        columns = read.grouping.columns
        with side.reading():
            computation = Computation(columns, ["value", "failed"], shown)
            found = pa.Table.from_batches(Scan(source, columns, reduction=computation).batches())
        expected = oracle.answer(f"select try({text}), try(({text}) is null) is null from t")
        ours, failures, theirs, errors = (
            to_values(column.combine_chunks()) for column in (*found.columns, *expected.columns)
        )
        for row, (our, their) in enumerate(zip(ours, theirs, strict=True)):
            is_same = not errors[row] and repr(our) == repr(their)
            if row < sure_rows if failures[row] else not is_same:
                wrong.append((text, row, "failed" if failures[row] else our, their))
                break
    assert not wrong, "\n".join(map(str, wrong))


def test_values(tables, oracle, side):
    _check_values(VALUES, tables["t"], oracle, side)


@pytest.mark.parametrize("column", ["ts", "ns", "nz"])
def test_each_type_of_timestamp(column, tables, oracle, side):
    lacking = {"ts": "$^", "ns": r"epoch|\+", "nz": r"epoch|\+|timestamp\b"}[column]
    texts = [text.replace("#", column) for text in OF_TIMES if not re.search(lacking, text)]
    texts += ["epoch(nz)"] * (column == "nz")
    _check_values(texts, tables["t"], oracle, side, ZONES[1])


@pytest.mark.parametrize("zone", ZONES)
def test_instants_in_the_sessions_zone(zone, tables, oracle, side):
    texts = [text.replace("#", "tz") for text in OF_TIMES] + [
        "d::timestamptz",
        "tz at time zone 'EET'",
    ]
    _check_values(texts, tables["t"], oracle, side, zone)


def test_the_case_of_every_letter(tmp_path):
    codes = [code for code in range(0x20000) if not 0xD800 <= code < 0xE000] + [sys.maxunicode]
    rows = pa.table({"s": list(map(chr, codes))})
    table = parquet_table(rows, tmp_path, row_group_size=len(rows))
    _check_values(
        ["lower(s)", "upper(s)", "trim(s)"], table, Oracle(t=rows), Client(), "UTC", 0x149
    )


@pytest.mark.parametrize("zone", ZONES[:4])
def test_filters_on_dates(zone, tables, oracle, side):
    oracle.connection.execute(f"set TimeZone = '{zone}'")
    counts = ", ".join(f"sum(id) filter ({text})" for text in FILTERS)
    query = f"select {counts} from ordinary"
    with side.reading():
        outcome = _run(query, tables, zone)
    assert outcome.reads[0].grouping
    assert_same_answer(outcome.rows, oracle.answer(query))


@pytest.mark.parametrize("query", QUERIES)
def test_queries_give_duckdbs_answer_or_error(query, tables, oracle, side):
    oracle.connection.execute(f"set TimeZone = '{ZONES[1]}'")
    ordinary = re.sub(r"from t\b", "from ordinary", query)
    with side.reading(any_rows="-99" not in query):
        outcome = _run(ordinary, tables, ZONES[1])
    (read,) = outcome.reads
    assert not any([outcome.obstacle, read.obstacles, read.tested_in_client])
    assert read.grouping or query.startswith("select id") or "limit" in query
    assert_same_answer(outcome.rows, oracle.answer(ordinary))
    try:
        expected, refusal = oracle.answer(query), nullcontext()
    except duckdb.Error as error:
        refusal = pytest.raises(lo.OffloadError, match=str(error).partition(":")[0])
    with refusal:
        assert_same_answer(_run(query, tables, ZONES[1]).rows, expected)


@pytest.mark.parametrize(
    "query",
    [
        "with a as (from t where id > 9) select count(*), (select max(shop) from a) from a",
        "select count(*), sum(n) from (select shop, min(id) n from t group by shop) where n > 2",
        "select count(*) from (select min(id) n from t) where n > 2",
        "select count(*), max(#12) from (select *, id + 1 from t)",
        "select s, count(*) from (select shop from t) s group by s",
        "select count(*), max(id) from (select columns('id|offload') + 1 from t)",
        "select count(*), sum(b) from (select *, 1 from t) s(a, b)",
        "select count(*) from (select distinct shop from t) where shop > 2",
        "select count(*) from (select unnest([id, shop]) n from t) where n > 2",
        "select sum(n) from (select id n from t where id < 9 limit 99) where n > 2",
        "with a as materialized (select shop from t where id > 9) select count(*) from a",
        "select distinct * from (select shop, id % 2 from t where id > 9) where shop > 1",
        "select distinct 1 from (select * exclude (id) from t) where shop > 99",
        "select count(*) from (from t where id > 9) where shop in (select shop from shops limit 9)",
    ],
)
def test_groupings_over_other_subqueries(query, shop, shop_oracle):
    assert_same_answer(lo.sql(query, **shop), shop_oracle.answer(query))


@pytest.mark.parametrize(
    "condition",
    [
        "ts::date = '1970-02-10'",
        "date_trunc('day', ts)::date = '1970-02-10'",
        "ts::timestamp < '1970-01-02'",
    ],
)
@pytest.mark.parametrize("kind", LAKES)
def test_dates_prune_files(kind, condition, tmp_path):
    lake = LAKES[kind](tmp_path)
    hours = pa.table(
        {"ts": pa.array(range(0, 1200 * 3600 * 10**6, 3600 * 10**6), pa.timestamp("us", "UTC"))}
    )
    lake.create(hours[:400])
    lake.append(hours[400:800])
    lake.append(hours[800:])
    with lo.profile() as profile:
        found = _run(f"select ts from t where {condition}", {"t": lake.offloaded()}, "Asia/Tokyo")
    assert len(found.rows) in (15, 24)
    assert (profile.files_pruned, profile.files_scanned) == (2, 1)


@pytest.mark.parametrize("query", ["select p.x from t", "select p.x, count(*) from t group by 1"])
def test_only_a_structs_named_field_is_read(query, tmp_path):
    rows = pa.table({"p": [{"x": n % 3, "blob": str(7**n * 3**n % 10**900)} for n in range(2000)]})
    table = parquet_table(rows, tmp_path, row_group_size=2000)
    with lo.profile() as profile:
        assert_same_answer(lo.sql(query, t=table), Oracle(t=rows).answer(query))
    assert profile.bytes_received < (tmp_path / "rows.parquet").stat().st_size / 10


def test_many_distinct_values_travel_in_few_bytes(tmp_path, cluster):
    count, side = 20_000, Osds(cluster)
    moments = pa.array([n * 7_654_321 for n in range(count)], pa.timestamp("us"))
    rows = pa.table({"ts": moments, "user": [n * 7919 % 30_011 for n in range(count)]})
    table = side.place(parquet_table(rows, tmp_path, side.properties, count))
    query = "select ts::date, count(distinct user) from t group by 1"
    lo.sql(query, t=table)  # The footer is read once.
    with side.reading() as profile:
        assert_same_answer(lo.sql(query, t=table), Oracle(t=rows).answer(query))
    assert profile.bytes_received < 2 * count


@pytest.mark.parametrize(
    "kind",
    [pa.string_view(), pa.large_string(), pa.json_(), pa.dictionary(pa.int32(), pa.string())],
)
def test_json_in_other_layouts(kind, rows, tmp_path):
    rows = pa.table({"j": rows["j"][:ORDINARY].cast(kind)})
    query = "select j ->> 'a', max(len(j)), sum((j ->> 'n')::int) from t where j ~ '.*' group by 1"
    outcome = Query(query, named_tables({"t": parquet_table(rows, tmp_path, None, 99)})).run()
    assert outcome.reads[0].grouping, outcome.reads[0].obstacles
    assert_same_answer(outcome.rows, Oracle(t=rows).answer(query))


@pytest.mark.parametrize("kind", LAKES)
def test_pending_rows_are_computed_too(kind, tmp_path, cephfs_dir, cluster):
    table, _, texts = table_with_pending_rows(kind, tmp_path, cephfs_dir, cluster)
    live = pa.table({"id": list(texts), "text": list(texts.values())})
    query = "select upper(text[1:2]), count(distinct id // 3) from t where id * id < 99 group by 1"
    assert_same_answer(lo.sql(query, t=table), Oracle(t=live).answer(query))


def test_through_the_scan_server(rows, oracle, server, tmp_path, s3_prefix, cluster):
    lake = LAKES["iceberg"](tmp_path, f"{s3_prefix}/t", cluster)
    lake.create(rows.select(["id", "i", "k", "s", "j", "m", "l", "f"]))
    table = lo.offload(lake.offloaded(), server.properties | {"offload.mode": "always"})
    for query in (
        "select m['a'], upper(s), count(*) filter (f < 9) from t group by all",
        "select j ->> 'a', count(distinct l[1]) from t where json_valid(j) group by all",
        "select id from t where upper(s) < 'B'",
    ):
        with lo.profile() as profile:
            assert_same_answer(lo.sql(query, t=table), oracle.answer(query))
        assert profile.row_groups_served


def test_explain_names_what_storage_lacks(shop):
    lines = explained("select count(*) from t where md5(item) < 'a'", **shop)
    assert "Not pushed: storage lacks md5(VARCHAR) in this form" in lines
    lines = explained("select median(id) from t group by shop", **shop)
    assert "Not pushed: the aggregate, because median has no partial form" in lines


def test_a_costly_expression_gives_its_osd_back(tmp_path, cluster):
    """One row takes a second or more, so the OSD gives up and the client computes it."""
    side, nested = Osds(cluster), "s"
    for _ in range(20):
        nested = f"upper(lower({nested}))"
    rows = pa.table(
        {"s": [text := "".join(random.Random(1).choices("éàüabc", k=1_500_000)), *"a" * 99]}
    )
    table = side.place(
        parquet_table(rows, tmp_path, side.properties | {"offload.mode": "auto"}, 100)
    )
    with lo.profile() as profile:
        assert lo.sql(f"select max(length({nested})) from t", t=table)[0].to_pylist() == [len(text)]
    assert profile.row_groups_offloaded == 0
    assert "too large" in str(profile.decisions).lower()
