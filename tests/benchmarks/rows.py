"""Single-row reads and writes through row objects, beside the table libraries and PostgreSQL.

The table is TPC-H `orders` at scale 1, on CephFS. Figures are medians, and those that are compared
with each other are taken in turns.
"""

import random
import statistics
import time

import deltalake
import pyarrow as pa
import pyarrow.compute as pc
import pyiceberg.catalog

import lakehouse_offload as lo
from lakehouse_offload.ceph.connection import connect
from lakehouse_offload.settings import Settings
from tests.benchmarks import feeds, report
from tests.benchmarks.lab import parts_of
from tests.benchmarks.postgres import postgres_with

KEY, CHANGED = "o_orderkey", "o_shippriority"
FILTER = "o_custkey <= 1500"
"""Keeps 1% of the rows, in every row group."""
BATCH_ROWS = 5000
MANY_KEYS = 1000
ROW_BYTES = 300
"""About what one of these rows takes in its slot."""


def run(lab, runs):
    orders = pa.concat_tables(parts_of(lab.tpch("orders"))).combine_chunks()
    lab.make_cold("unshaped")
    sides = [_measured(kind(lab), orders, runs) for kind in (Iceberg, Delta)]
    postgres = _of_postgres(orders)
    lines = []

    def line(title, figure, target="", peer=None):
        lines.append([title, *map(figure, sides), _ms(postgres[peer]) if peer else "", target])

    def time_of(name):
        return lambda side: _ms(side[name])

    def ratio(over, under):
        return lambda side: report.times(side[over] / side[under])

    line("`get` of a pending row", time_of("get"), peer="get")
    line("`get` of a committed row", time_of("first get"))
    line("The library's own change of one row", time_of("library"))
    line("`update` of a pending row", time_of("update"), peer="update")
    line("... faster than the library", ratio("library", "update"), "at least 200")
    line(f"A bare RADOS write of {ROW_BYTES} bytes", time_of("bare"))
    line("... `update` against it", ratio("update", "bare"), "at most 1.3")
    line("First `update` of a row", time_of("first update"))
    line("... faster than the library", ratio("library", "first update"), "at least 20")
    line(
        f"`upsert` from one thread, {BATCH_ROWS:,} rows a call",
        lambda side: f"{BATCH_ROWS / side['upsert']:,.0f} rows/s",
        "at least 20,000",
    )
    line("Scan that keeps 1%, without row objects", time_of("plain scan"))
    line("... with row objects and no rows pending", time_of("empty scan"))
    line("... with 1% of rows pending", time_of("pending scan"))
    line("... against none pending", ratio("pending scan", "empty scan"), "at most 1.3")
    line("... against no row objects", ratio("pending scan", "plain scan"))
    line("`flush` of that 1%", time_of("flush"))
    for call in ("get", "update"):
        line(f"`{call}` of {MANY_KEYS:,} pending rows in one call", time_of(f"{call} many"))
        line(
            "... faster than a call for each", ratio(f"{call} each", f"{call} many"), "at least 30"
        )
    single = report.table(["", "Iceberg", "Delta", "PostgreSQL", "Target"], lines)
    return f"{single}\n{feeds.run(lab.cluster, lab.scratch, runs)}"


class Iceberg:
    def __init__(self, lab):
        self.properties = lab.cluster.properties
        uri, warehouse = f"sqlite:///{lab.scratch}/rows.db", str(lab.cluster.cephfs / "rows")
        self._catalog = pyiceberg.catalog.load_catalog("rows", uri=uri, warehouse=warehouse)
        self._catalog.create_namespace("bench")

    def create(self, name, rows):
        table = self._catalog.create_table(f"bench.{name}", rows.schema)
        table = lo.offload(table, self.properties)
        table.append(rows)
        return table

    def library_change(self, rows):
        table = self._catalog.create_table("bench.library", rows.schema)
        table.append(rows)
        return lambda row: table.upsert(_changed(row), [KEY])

    @staticmethod
    def scan(table):
        return table.scan(FILTER).to_arrow()


class Delta:
    def __init__(self, lab):
        self.properties, self._folder = lab.cluster.properties, lab.cluster.cephfs / "rows"

    def create(self, name, rows):
        lo.write_deltalake(self._folder / name, rows, properties=self.properties)
        return lo.DeltaTable(self._folder / name, properties=self.properties)

    def library_change(self, rows):
        deltalake.write_deltalake(self._folder / "library", rows)
        table = deltalake.DeltaTable(self._folder / "library")
        return lambda row: table.update({CHANGED: "1"}, predicate=f"{KEY} = {row[KEY][0]}")

    @staticmethod
    def scan(table):
        return table.to_pyarrow_table(filters=FILTER, engine="datafusion")


def _measured(side, orders, runs):
    rng = random.Random(0)

    def some(count):
        return orders.take(rng.sample(range(orders.num_rows), count))

    times = _in_turns([some(1) for _ in range(runs)], library=side.library_change(orders))
    plain, empty, table = (side.create(name, orders) for name in ("plain", "empty", "pending"))
    lo.enable_rows(empty, [KEY])
    rows = lo.enable_rows(table, [KEY])

    pending = _changed(some(orders.num_rows // 100))
    times |= _in_turns(pending.to_batches(BATCH_ROWS), upsert=rows.upsert)
    scans = {"plain scan": plain, "empty scan": empty, "pending scan": table}
    assert len({side.scan(scanned).num_rows for scanned in scans.values()}) == 1
    times |= _in_turns(range(21), **{n: lambda _, t=t: side.scan(t) for n, t in scans.items()})

    keys = [{KEY: key} for key in pending[KEY].to_pylist()[:500]]
    settings = Settings().updated(side.properties)
    with connect(settings).ioctx(settings.pool, "bench") as pool:
        names = [f"bare.{number}" for number in range(16)]
        for name in names:
            pool.write_full(name, bytes(1000 * ROW_BYTES))
        times |= _in_turns(
            keys,
            get=rows.get,
            update=lambda key: rows.update(key, {CHANGED: rng.randrange(2, 100)}),
            bare=lambda _: pool.write(
                rng.choice(names), rng.randbytes(ROW_BYTES), rng.randrange(1000) * ROW_BYTES
            ),
        )
        for name in names:
            pool.remove_object(name)

    many, change = [{KEY: key} for key in pending[KEY].to_pylist()[:MANY_KEYS]], {CHANGED: 2}
    calls = {
        "get many": lambda _: rows.get(many),
        "update many": lambda _: rows.update(many, change),
    }
    times |= _in_turns(range(7), **calls)
    calls = {
        "get each": lambda _: [rows.get(key) for key in many],
        "update each": lambda _: [rows.update(key, change) for key in many],
    }
    times |= _in_turns([None], **calls)

    others = some(100).filter(~pc.field(KEY).isin(pending[KEY]))[KEY].to_pylist()
    keys = [{KEY: key} for key in others]
    times |= _in_turns(keys[:40], **{"first get": rows.get})
    times |= _in_turns(keys[40:], **{"first update": lambda key: rows.update(key, {CHANGED: 1})})
    times |= _in_turns([None], flush=lambda _: rows.flush())
    changed = lo.to_dataset(table).count_rows(filter=pc.field(CHANGED) > 0)
    assert changed == pending.num_rows + len(keys[40:])
    for enabled in (empty, table):
        lo.disable_rows(enabled)
    return times


def _of_postgres(orders):
    rng = random.Random(0)
    keys = orders[KEY].take(rng.sample(range(orders.num_rows), 500)).to_pylist()
    with postgres_with(orders, KEY) as server:
        return _in_turns(
            keys,
            get=lambda key: server.execute(f"select * from t where {KEY} = %s", [key]).fetchone(),
            update=lambda key: server.execute(
                f"update t set {CHANGED} = 1 where {KEY} = %s", [key]
            ),
        )


def _in_turns(inputs, **calls):
    """Return each call's median time over the inputs."""
    seconds = {name: [] for name in calls}
    for given in inputs:
        for name, call in calls.items():
            started = time.perf_counter()
            call(given)
            seconds[name].append(time.perf_counter() - started)
    return {name: statistics.median(taken) for name, taken in seconds.items()}


def _changed(rows):
    field = rows.schema.field(CHANGED)
    ones = pa.repeat(pa.scalar(1, field.type), rows.num_rows)
    return rows.set_column(rows.schema.get_field_index(CHANGED), field, ones)


def _ms(seconds):
    return f"{seconds * 1000:,.{2 if seconds < 0.01 else 0}f} ms"
