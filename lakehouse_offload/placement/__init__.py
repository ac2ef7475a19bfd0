"""Which RADOS object holds a byte range of a data file."""
