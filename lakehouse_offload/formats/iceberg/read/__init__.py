"""An Iceberg snapshot as the files to scan."""
