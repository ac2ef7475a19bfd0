"""Apache Iceberg tables, behind the API of pyiceberg."""
