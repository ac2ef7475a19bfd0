"""Format-neutral scanning: from file tasks to Arrow batches."""
