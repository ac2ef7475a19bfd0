"""Update, insert and delete single rows in place, see them in a scan, and flush them."""

import sys

from playground import open_playground, orders, print_profile
from pyiceberg.catalog import load_catalog

import lakehouse_offload as lo

with open_playground() as play:
    if not play.on_ceph:
        sys.exit("Row objects need Ceph: pass the DIR of `lakehouse-offload cluster up DIR`.")
    table = play.iceberg_table("shop.orders", orders())
    rows = lo.enable_rows(table, key=["id"])

    # Each of these is one call to an OSD. No file is rewritten, and nothing is committed.
    rows.update({"id": 7}, {"status": "refunded"})
    rows.upsert([{"id": -1, "customer": 3, "status": "refunded", "items": 1, "total": 9.5}])
    rows.delete({"id": 8})
    print(f"order 7 is {rows.get({'id': 7})['status']}, and order 8 is {rows.get({'id': 8})}")

    def others_see() -> int:
        plain = load_catalog(play.catalog.name, **play.catalog.properties)
        return len(plain.load_table("shop.orders").scan("status = 'refunded'").to_arrow())

    with lo.profile() as profile:
        refunded = table.scan("status = 'refunded'").count()
    print(f"pending: {refunded} refunded orders, of which other engines see {others_see()}")
    rows.flush()
    print(f"flushed: other engines see {others_see()}")

    lo.disable_rows(table)
    print_profile(profile)
