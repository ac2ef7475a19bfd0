"""New files and commits for Iceberg tables."""
