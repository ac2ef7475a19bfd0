"""Table formats: how to read a snapshot of each, and how to commit to it."""
