"""A table's pending rows: the row objects that hold them, how scans see them, and their flush."""
