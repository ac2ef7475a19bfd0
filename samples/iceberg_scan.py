"""A first offloaded scan: write an Iceberg table with plain pyiceberg, restripe it, and scan it."""

from playground import open_playground, orders, print_profile
from pyiceberg.catalog import load_catalog

import lakehouse_offload as lo

with open_playground() as play:
    # A table as you may have it today, written without this package.
    rows = orders()
    plain = load_catalog(play.catalog.name, **play.catalog.properties)
    plain.create_table("shop.orders", rows.schema).append(rows)

    # Once: rewrite its files so that each row group lies inside one Ceph object.
    table = lo.offload(plain.load_table("shop.orders"), play.properties)
    lo.restripe(table)

    # From here on it is pyiceberg's own API.
    with lo.profile() as profile:
        found = table.scan("total > 999 and status = 'open'", ("id", "total")).to_arrow()
    print(f"{len(found)} of {len(rows)} orders are open and above 999")
    print_profile(profile)
