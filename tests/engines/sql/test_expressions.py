"""Computed filters, keys and arguments give DuckDB's answers and errors, and are pushed."""
