"""`lakehouse-offload expire`: drop old snapshots, and delete the files that only they use."""

from datetime import timedelta
from typing import Any

import click

from lakehouse_offload.cli.each_table import for_each_table
from lakehouse_offload.cli.options import connection_options, duration_option, json_option
from lakehouse_offload.cli.output import (
    counted,
    format_bytes,
    print_line,
    print_table,
    progress_bar,
)
from lakehouse_offload.maintenance.expire import ExpireReport
from lakehouse_offload.maintenance.expire import expire as expire_table


@click.command()
@click.argument("name", metavar="TABLE|NAMESPACE")
@duration_option("--older-than", "Keep history for this long.  [default: the table's setting]")
@click.option("--delete", is_flag=True, help="Really do it. Without it the files are listed.")
@json_option
@connection_options
def expire(name: str, older_than: timedelta | None, delete: bool, as_json: bool) -> None:
    """Drop old snapshots, and delete the files that only they use. This cannot be undone."""

    def expire_one(table: Any) -> ExpireReport:
        with progress_bar("Expiring") as show:
            return expire_table(table, older_than, delete=delete, progress=show)

    click.get_current_context().exit(for_each_table(name, expire_one, _print, as_json))


def _print(report: ExpireReport) -> None:
    if report.files and not report.deleted:
        rows = [(file.kind, format_bytes(file.size_bytes), file.location) for file in report.files]
        print_table(["Kind", "Size", "Location"], rows, right_aligned=[1])
    print_line(f"{report.table}: {expiry_text(report)}")


def expiry_text(report: ExpireReport) -> str:
    if not (report.snapshots or report.files or report.refs):
        return "nothing to expire"
    dropped = ", ".join([counted(len(report.snapshots), "snapshot"), *report.refs])
    found = f"{dropped} and {counted(len(report.files), 'file')}"
    found += f" ({format_bytes(report.size_bytes)})"
    text = f"expired {found}" if report.deleted else f"{found} can expire; --delete removes them"
    if report.files_outside:
        text += f"; left {counted(report.files_outside, 'file')} outside the table's folders"
    return text
