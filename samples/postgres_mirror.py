"""Mirror a PostgreSQL table into Iceberg through logical decoding, while it is being written.

The mirror is killed halfway and started again. It keeps no state of its own: the replication slot
moves on only after a batch was applied, and events that come twice are known by their log position.
"""

import itertools
import multiprocessing
import random
import re
import sys
import time
from collections.abc import Iterator
from typing import Any

import psycopg
import pyarrow as pa
from playground import open_playground, postgres_server, print_profile
from pyiceberg.catalog import load_catalog

import lakehouse_offload as lo

SCHEMA = pa.schema(
    {"id": pa.int64(), "status": pa.string(), "items": pa.int64(), "lsn": pa.int64()}
)
# The plugin test_decoding writes: table public.orders: UPDATE: id[bigint]:7 status[text]:'paid'
CHANGE = re.compile(r"table public\.orders: (INSERT|UPDATE|DELETE): (.*)", re.DOTALL)
VALUE = re.compile(r"(\w+)\[[^]]+\]:('(?:[^']|'')*'|\S+)|(new-tuple:)")


def events_in(lsn: int, text: str) -> Iterator[dict[str, Any]]:
    if not (change := CHANGE.fullmatch(text)):
        return
    row: dict[str, Any] = {}
    for name, value, ends_old_key in VALUE.findall(change[2]):
        if ends_old_key:  # The update changed the key.
            yield {"op": "delete", "id": row["id"], "lsn": lsn}
        elif value.startswith("'"):
            row[name] = value[1:-1].replace("''", "'")
        else:
            row[name] = None if value == "null" else int(value)
    yield {**row, "op": change[1].lower(), "lsn": lsn}


def mirror(database: str, catalog: dict[str, str], batches: Any) -> None:
    """Follow the slot until killed."""
    rows = lo.open_rows(lo.load_catalog("samples", **catalog).load_table("shop.orders"))
    peek = "select lsn, lsn - '0/0', data from pg_logical_slot_peek_changes('mirror', null, 200)"
    with psycopg.connect(database, autocommit=True) as source:
        while True:
            if not (changes := source.execute(peek).fetchall()):
                time.sleep(0.05)
                continue
            rows.apply([event for _, at, text in changes for event in events_in(int(at), text)])
            batches.value += 1
            if batches.value % 4 == 0:  # Other engines are never further behind than this.
                rows.flush()
            source.execute("select pg_replication_slot_advance('mirror', %s)", [changes[-1][0]])


def business(source: psycopg.Connection[Any]) -> Iterator[None]:
    """Change one order at each step."""
    rng = random.Random(0)
    statements = [
        "insert into orders values (%(id)s, 'it''s new', 1) on conflict do nothing",
        "update orders set status = 'paid', items = items + 1 where id = %(id)s",
        "update orders set status = null where id = %(id)s",
        "update orders set id = %(fresh)s where id = %(id)s",
        "delete from orders where id = %(id)s",
    ]
    for fresh in itertools.count(10_000):
        source.execute(rng.choice(statements), {"id": rng.randrange(1500), "fresh": fresh})
        time.sleep(0.002)
        yield


def main() -> None:
    with open_playground() as play:
        if not play.on_ceph:
            sys.exit("Row objects need Ceph: pass the DIR of `lakehouse-offload cluster up DIR`.")
        settings = "-c wal_level=logical"
        with (
            postgres_server(settings) as database,
            psycopg.connect(database, autocommit=True) as db,
        ):
            db.execute("create table orders (id bigint primary key, status text, items bigint)")
            db.execute("insert into orders select n, 'open', 1 from generate_series(0, 999) n")

            def source_rows() -> list[dict[str, Any]]:
                found = db.execute("select * from orders order by id")
                return [dict(zip(SCHEMA.names, row, strict=False)) for row in found]

            # The slot comes first, so that it has every change that the copy may have missed. The
            # copied rows have no position, and lose to any event.
            db.execute("select pg_create_logical_replication_slot('mirror', 'test_decoding')")
            table = play.iceberg_table("shop.orders", pa.Table.from_pylist(source_rows(), SCHEMA))
            rows = lo.enable_rows(table, key=["id"], sequence="lsn")

            spawning, work = multiprocessing.get_context("spawn"), business(db)
            batches = spawning.RawValue("i")
            arguments = database, play.catalog.properties, batches
            for is_last in (False, True):
                process = spawning.Process(target=mirror, args=arguments, daemon=True)
                process.start()
                goal = batches.value + 6
                while batches.value < goal and process.is_alive():
                    next(work)
                if is_last:  # One more change marks the end, and the mirror catches up with it.
                    db.execute("insert into orders values (-1, 'last', 0)")
                    while rows.get({"id": -1}) is None and process.is_alive():
                        time.sleep(0.1)
                if not process.is_alive():
                    sys.exit("The mirror failed.")
                process.kill()
                process.join()
                while db.execute("select active from pg_replication_slots").fetchone() == (True,):
                    time.sleep(0.05)
                print("caught up" if is_last else "killed the mirror; starting it again")

            def is_equal(mirrored: pa.Table) -> bool:
                return bool(mirrored.drop_columns("lsn").sort_by("id").to_pylist() == source_rows())

            table.refresh()
            with lo.profile() as profile:
                print(f"the mirror equals the source: {is_equal(table.scan().to_arrow())}")
                table.scan("items > 2", ("id",)).to_arrow()
            lo.disable_rows(table)
            plain = load_catalog(play.catalog.name, **play.catalog.properties)
            flushed = plain.load_table("shop.orders").scan().to_arrow()
            print(f"and so does what other engines read: {is_equal(flushed)}")
            print_profile(profile)


if __name__ == "__main__":
    main()
