"""Scan Iceberg and Delta tables inside Ceph's OSDs, so that only the answer crosses the network.

Names are imported when first used, so that a program pays only for the libraries that it needs.
"""

import lazy_loader

import lakehouse_offload.storage  # noqa: F401 (prepares S3 clients, so it must precede the first one)

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
