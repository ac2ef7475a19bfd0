"""Access to data files with the rights of the caller, through a filesystem or S3."""
