"""The `lakehouse-offload` command."""
