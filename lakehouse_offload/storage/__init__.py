"""Access to data files with the rights of the caller, through a filesystem or S3."""

import os

# By default pyarrow's S3 client sends its checksums as chunked trailers, which older Ceph gateways
# refuse with HTTP 411. pyarrow has no option for this, and pyiceberg makes such clients itself.
os.environ.setdefault("AWS_REQUEST_CHECKSUM_CALCULATION", "when_required")
