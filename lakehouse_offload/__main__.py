"""`python -m lakehouse_offload` is the `lakehouse-offload` command."""

from lakehouse_offload.cli.main import main

main()
