"""`lakehouse-offload restripe`: rewrite files so that each row group lies in one object."""

from typing import Any

import click

from lakehouse_offload.cli.each_table import for_each_table
from lakehouse_offload.cli.options import connection_options, duration_option, json_option
from lakehouse_offload.cli.output import counted, format_bytes, print_line, progress_bar
from lakehouse_offload.maintenance.restripe import RestripeReport
from lakehouse_offload.maintenance.restripe import restripe as restripe_table

settle_option = duration_option(
    "--settle", "Leave a Delta partition alone for this long after another engine's MERGE.", "10m"
)
workers_option = click.option(
    "--workers", type=click.IntRange(1, 256), help="Files to write at once.  [default: up to 4]"
)


def postponed_text(count: int) -> str:
    return f"left {counted(count, 'file')} in partitions that were just merged into"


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
@settle_option
@workers_option
@click.option("--dry-run", is_flag=True, help="Say what would be rewritten, and change nothing.")
@json_option
@connection_options
@click.pass_context
def restripe(context: click.Context, /, name: str, as_json: bool, **options: Any) -> None:
    """Rewrite a table's files so that the OSDs can scan them. Its rows do not change.

    Small files are merged and deletes applied. Files that are already aligned are skipped, so an
    interrupted run can simply be repeated.
    """

    options |= {key: options[key] or None for key in ("sort_by", "bloom_filters")}

    def restripe_one(table: Any) -> RestripeReport:
        with progress_bar("Restriping") as show:
            return restripe_table(table, progress=show, **options)

    def show(report: RestripeReport) -> None:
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
        if report.files_postponed:
            outcome += f"; {postponed_text(report.files_postponed)}"
        print_line(f"{report.table}: {outcome}; {report.files_skipped:,} already aligned")

    context.exit(for_each_table(name, restripe_one, show, as_json))
