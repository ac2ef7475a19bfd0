"""`lakehouse-offload class`: hand an operator what goes on the OSD hosts."""

from pathlib import Path

import click

from lakehouse_offload.cli.options import json_option
from lakehouse_offload.cli.output import print_json, print_line
from lakehouse_offload.doctor.export import export_class


@click.group("class")
def object_class() -> None:
    """Export the object class, for installing on OSDs."""


@object_class.command()
@click.argument("directory", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
@json_option
def export(directory: Path, as_json: bool) -> None:
    """Write the class, its worker and the steps for packages, cephadm and Rook into DIR."""
    steps = export_class(directory)
    if as_json:
        print_json([{"folder": str(steps.parent), "steps": str(steps)}])
        return
    for line in steps.read_text().splitlines():
        print_line(line)
    print_line()
    print_line(f"The files are in {steps.parent}, and these steps in {steps.name}.")
