"""Ceph itself: connections, and calls to the object class."""
