"""The scan server, which scans files behind the gateway for callers who hold only S3 keys."""
