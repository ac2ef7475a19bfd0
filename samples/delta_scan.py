"""Write a Delta table with plain deltalake, restripe it, and scan it with a SQL filter."""

import deltalake
from playground import open_playground, orders, print_profile

import lakehouse_offload as lo

with open_playground() as play:
    path = play.folder / "orders"
    deltalake.write_deltalake(path, orders(), partition_by=["status"])

    table = lo.DeltaTable(path, properties=play.properties)
    lo.restripe(table)

    with lo.profile() as profile:
        found = table.scan(["id", "total"], "total > 999 and status = 'open'").read_all()
    print(f"{found.num_rows} orders are open and above 999")
    print(f"{profile.files_pruned} files were never opened")
    print_profile(profile)
