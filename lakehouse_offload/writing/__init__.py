"""From batches to aligned Parquet files, whatever the table format."""
