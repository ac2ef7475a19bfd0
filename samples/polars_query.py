"""Join and aggregate in Polars, while storage picks the columns and the rows."""

import polars as pl
from playground import customers, open_playground, orders, print_profile

import lakehouse_offload as lo

with open_playground() as play:
    sales = lo.to_polars(play.iceberg_table("shop.orders", orders()))
    people = lo.to_polars(play.iceberg_table("shop.customers", customers()))

    query = (
        sales.filter(pl.col("total") > 990, pl.col("status").is_in(["paid", "shipped"]))
        .join(people.filter(pl.col("country") != "US"), on="customer")
        .group_by("country")
        .agg(pl.len(), pl.col("items").sum())
        .sort("country")
    )
    with lo.profile() as profile:
        result = query.collect()
    for country, count, items in result.rows():
        print(f"{country}: {count} orders, {items} items")
    print_profile(profile)
