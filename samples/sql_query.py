"""Query an Iceberg and a Delta table together in SQL, and see what storage was asked to do."""

from playground import customers, open_playground, orders, print_profile

import lakehouse_offload as lo

BY_COUNTRY = """
    select country, count(*) as orders, sum(items) as items
    from orders join customers using (customer)
    where total > 990 and status in ('paid', 'shipped') and country in ('BR', 'JP')
    group by country
    order by country
"""
BY_STATUS = "select status, avg(items) as items from orders group by status order by status"
LARGEST = "select id from orders order by total desc, id limit 1"

with open_playground() as play:
    lo.write_deltalake(play.folder / "customers", customers(), properties=play.properties)
    tables = {
        "orders": play.iceberg_table("shop.orders", orders()),
        "customers": lo.DeltaTable(play.folder / "customers", properties=play.properties),
    }

    with lo.profile() as profile:
        for row in lo.sql(BY_COUNTRY, **tables).to_pylist():
            print(f"{row['country']}: {row['orders']} orders, {row['items']} items")
        for row in lo.sql(BY_STATUS, **tables).to_pylist():
            print(f"{row['status']}: {row['items']:.3f} items on average")
        print(f"largest: {lo.sql(LARGEST, **tables)['id'][0]}")

    for section in lo.sql(f"explain analyze {BY_COUNTRY}", **tables).to_pylist():
        print(f"\n{section['explain_key']}\n{section['explain_value']}")
    print()
    print_profile(profile)
