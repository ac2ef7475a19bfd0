"""What all parts share: columns, values, predicates, statistics and sources of rows."""
