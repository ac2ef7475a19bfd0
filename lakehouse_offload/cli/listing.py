"""`lakehouse-offload tables`: list a catalog's namespaces and tables."""

import click

from lakehouse_offload.cli.options import connection_options, json_option
from lakehouse_offload.cli.output import print_json, print_table
from lakehouse_offload.cli.tables import open_catalog, walk


@click.command("tables")
@click.argument("namespace", required=False)
@json_option
@connection_options
def listing(namespace: str | None, as_json: bool) -> None:
    """List the namespaces and tables of a catalog, or those inside NAMESPACE."""
    found = [
        {"kind": kind, "name": ".".join(identifier)}
        for kind, identifier in walk(open_catalog(), (namespace or "").strip())
    ]
    if as_json:
        print_json(found)
    else:
        print_table(["Kind", "Name"], [list(entry.values()) for entry in found])
