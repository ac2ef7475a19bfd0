"""Ceph itself: connections, calls to the object class, and throwaway clusters."""
