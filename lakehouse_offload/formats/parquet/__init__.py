"""Plain Parquet files and Hive-partitioned folders."""
