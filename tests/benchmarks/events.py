"""Queries over a table of log events, as analysts write them, beside DuckDB on the same files."""

from functools import partial

import duckdb

import lakehouse_offload as lo
from tests.benchmarks import report
from tests.benchmarks.meter import median
from tests.engines.sql.answers import OFFLINE, assert_same_answer

ROWS = 1_000_000
LINK = "1 Gbit/s"
SESSION = "set TimeZone = 'America/New_York'"
_MACROS = """
create macro pick(n, salt, choices) as choices[1 + (hash(n, salt) % len(choices))::int];
create macro under(n, salt, size) as (hash(n, salt) % size)::int;
"""
# 30 days, in one of which the clocks change.
_EVENTS = """
select
    n as id,
    timestamptz '2026-03-01 00:00:00Z' + to_microseconds(n * (2592 * 10**9 // $rows)::bigint) as ts,
    if(under(n, 1, 200) = 0, 'ERROR', pick(n, 2, ['INFO', 'info', 'DEBUG'])) as level,
    'service-' || under(n, 3, 12) as service,
    under(n, 4, 2000)::bigint as user_id,
    pick(n, 5, [200, 200, 200, 200, 204, 302, 404, 500]) as status,
    nullif(under(n, 6, 900), 0) as latency_ms,
    890 + under(n, 7, 100) as timeout_ms,
    '/api/' || pick(n, 8, ['users', 'orders', 'Search']) || '/' || under(n, 9, 90000) as path,
    'Request ' || md5(n::varchar) || if(under(n, 10, 1000) = 0, ' TimeOut', ' done') as message,
    {'country': pick(n, 11, ['NO', 'PE', 'IN', 'US']), 'ip': hash(n, 12)::varchar} as client,
    map {'region': 'r' || under(n, 13, 6), 'pod': 'pod-' || under(n, 14, 500)} as labels,
    ['web', 'tag' || under(n, 15, 400)] as tags,
    json_object(
        'browser', pick(n, 16, ['Firefox', 'Safari', 'Chrome']),
        'cart', json_object('items', under(n, 17, 9), 'coupon', 'c' || under(n, 18, 700)),
        'trace', md5((-n)::varchar)
    )::varchar as payload
from range($rows) numbers(n)
"""
QUERIES = {
    "`ts::date` as a filter": (
        "select level, count(*) from events where ts::date = '2026-03-08' group by 1"
    ),
    "`date_trunc` as a key, and `FILTER`": (
        "select date_trunc('hour', ts), count(*), count(*) filter (where status >= 500) "
        "from events group by 1"
    ),
    "`extract`, and `count_if`": (
        "select extract(dow from ts), hour(ts), count_if(status = 404) from events group by all"
    ),
    "`lower` in a search": "select ts, message from events where lower(message) like '%timeout%'",
    "`upper`, `substr` and `length`": (
        "select upper(level), substr(path, 6, 4), avg(length(path)) from events group by all"
    ),
    "Two columns compared": "select id, ts, path from events where latency_ms > timeout_ms",
    "`CASE`, `COALESCE` and arithmetic": (
        "select case when coalesce(latency_ms, 0) > 500 then 'slow' else 'fast' end, "
        "status // 100, sum(timeout_ms - latency_ms) from events group by all"
    ),
    "`count(distinct)`": "select ts::date, count(distinct user_id) from events group by 1",
    "A struct's field": "select client.country, count(*) from events group by 1",
    "A map look-up": "select labels['region'], max(latency_ms) from events group by 1",
    "`list_contains`": "select id, ts from events where list_contains(tags, 'tag7')",
    "A JSON path as a filter": (
        "select id, ts from events where (payload ->> '$.cart.coupon') = 'c7'"
    ),
    "JSON paths as a key and a measure": (
        "select payload ->> 'browser', sum((payload -> 'cart' ->> 'items')::int) "
        "from events group by 1"
    ),
    "Keys from a CTE": (
        "with parsed as (select ts::date as day, split_part(path, '/', 3) as area, latency_ms "
        "from events where level <> 'DEBUG') select day, area, avg(latency_ms) from parsed "
        "group by all"
    ),
}


def generated(rows):
    connection = duckdb.connect(config=OFFLINE).execute(_MACROS)
    return connection.sql(_EVENTS, params={"rows": rows}).to_arrow_table()


def run(lab, runs):
    stored = lab.table("events", lambda: [generated(ROWS)])

    def with_duckdb(query):
        connection = duckdb.connect(config=OFFLINE).execute(SESSION)
        connection.read_parquet(stored.files).create_view("events")
        return connection.sql(query).to_arrow_table()

    def offloaded(query):
        return lo.sql(f"{SESSION}; {query}", events=stored.offloaded())

    offloaded("select max(ts::date) from events")  # Imports, and the zone's offsets.
    lines = []
    for name, query in QUERIES.items():
        costs = {with_duckdb: [], offloaded: []}
        for _ in range(runs):
            answers = []
            for reader, found in costs.items():
                answer, cost = lab.measure(partial(reader, query), LINK)
                answers.append(answer)
                found.append(cost)
            assert_same_answer(*answers)
        peer, ours = map(median, costs.values())
        lines.append(
            [
                name,
                *map(report.megabytes, (ours.bytes, peer.bytes)),
                report.times(stored.size_bytes / ours.bytes),
                *map(report.seconds, (ours.client_cpu, peer.client_cpu, ours.wall, peer.wall)),
            ]
        )
    header = ["Query", "Traffic MB", "DuckDB's", "Less than the table", "Client CPU s"]
    return (
        f"{ROWS:,} events take {report.megabytes(stored.size_bytes)} MB. The link has {LINK}.\n\n"
        + report.table([*header, "DuckDB's", "Wall s", "DuckDB's"], lines)
    )
