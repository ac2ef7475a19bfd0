"""Any table as a pyarrow Dataset, for pyarrow itself, DuckDB and Polars."""
