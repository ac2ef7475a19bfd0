"""pyiceberg's catalogs, tables, scans and transactions."""
