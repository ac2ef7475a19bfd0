"""The interfaces of pyiceberg and deltalake, answered by our scan and our writer."""
