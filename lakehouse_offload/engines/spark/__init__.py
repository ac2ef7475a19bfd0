"""Any table as a Spark data source."""
