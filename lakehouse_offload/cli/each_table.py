"""Runs a maintenance job on a table, or on each table of a namespace."""

import signal
from collections.abc import Callable
from typing import Any

import click

from lakehouse_offload.cli.output import print_problem
from lakehouse_offload.cli.tables import table_openers
from lakehouse_offload.errors import OffloadError


def for_each_table(name: str, job: Callable[[Any], None]) -> int:
    """One table's failure does not stop the others. Return the command's exit code."""
    failed = found = False
    # A scheduler's SIGTERM then cleans up as Ctrl-C does.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        for open_one in table_openers(name):
            found = True
            try:
                job(open_one())
            except OffloadError as error:
                if click.get_current_context().find_root().params["debug"]:
                    raise
                print_problem("Error", str(error))
                failed = True
    finally:
        signal.signal(signal.SIGTERM, previous)
    if not found:
        print_problem("Warning", f"the namespace {name!r} has no tables")
    return int(failed)
