"""Any table as a Polars LazyFrame."""
