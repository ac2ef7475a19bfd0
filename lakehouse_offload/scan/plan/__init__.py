"""From a snapshot's files to the row groups that must be read."""
