"""Throwaway Ceph clusters, for demos, tests and benchmarks."""
