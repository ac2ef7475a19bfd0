"""Scan Iceberg and Delta tables inside Ceph."""
