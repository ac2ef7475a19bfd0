"""Any table as a Dask DataFrame."""
