"""Jobs that keep tables offloadable."""
