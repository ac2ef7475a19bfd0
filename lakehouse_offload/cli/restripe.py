"""`lakehouse-offload restripe`: rewrite files so that each row group lies in one object."""

from typing import Any

import click

from lakehouse_offload.cli.each_table import for_each_table
from lakehouse_offload.cli.options import connection_options
from lakehouse_offload.cli.output import counted, format_bytes, print_line, progress_bar
from lakehouse_offload.maintenance.restripe import restripe as restripe_table


@click.command()
@click.argument("name", metavar="TABLE|NAMESPACE")
@click.option("--where", metavar="FILTER", help="Rewrite only files that may hold matching rows.")
@click.option(
    "--sort-by", metavar="COLUMNS", multiple=True, help='Sort each partition, as in "day, id desc".'
)
@click.option(
    "--bloom-filter",
    "bloom_filters",
    metavar="COLUMNS",
    multiple=True,
    help="Give these columns Bloom filters.",
)
@click.option(
    "--workers", type=click.IntRange(1, 256), help="Files to write at once.  [default: up to 4]"
)
@click.option("--dry-run", is_flag=True, help="Say what would be rewritten, and change nothing.")
@connection_options
@click.pass_context
def restripe(context: click.Context, /, name: str, **options: Any) -> None:
    """Rewrite a table's files so that the OSDs can scan them. Its rows do not change.

    Small files are merged and deletes applied. Files that are already aligned are skipped, so an
    interrupted run can simply be repeated.
    """

    def restripe_one(table: Any) -> None:
        with progress_bar("Restriping") as show:
            report = restripe_table(table, progress=show, **options)
        read = f"{counted(report.files_rewritten, 'file')} ({format_bytes(report.bytes_rewritten)})"
        if not report.files_rewritten:
            outcome = "nothing to rewrite"
        elif options["dry_run"]:
            outcome = f"would rewrite {read}"
        else:
            outcome = (
                f"rewrote {read} as {counted(report.files_written, 'file')} "
                f"({format_bytes(report.bytes_written)}) in {counted(report.commits, 'commit')}"
            )
        print_line(f"{report.table}: {outcome}; {report.files_skipped:,} already aligned")

    context.exit(for_each_table(name, restripe_one))
