"""deltalake's `DeltaTable` and `write_deltalake`."""
