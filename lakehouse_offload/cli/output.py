"""Printing. Names and values from tables stay text: no markup, and no terminal escapes."""

import dataclasses
import json
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate

import click
from rich import box, progress
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from lakehouse_offload.errors import OffloadError

# Output that is piped has no width to fit into.
_UNBOUNDED_WIDTH = 100_000
_FOLDED_WIDTH = 32
_COLUMN_GAP = 3
_BIDI_CONTROLS = frozenset("\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069")


def printable(text: object) -> str:
    """Return text with whatever a terminal would act on written as an escape sequence."""
    text = str(text)
    if text.isprintable():
        return text
    return "".join(
        ascii(character)[1:-1]
        if unicodedata.category(character) in ("Cc", "Cs") or character in _BIDI_CONTROLS
        else character
        for character in text
    )


def print_line(text: str = "") -> None:
    click.echo(printable(text))


def print_problem(kind: str, message: str) -> None:
    lines = "\n".join(map(printable, message.splitlines()))
    click.echo(f"{kind}: {lines}" if lines else kind, err=True)


def problem_text(error: Exception) -> str:
    if isinstance(error, OffloadError):
        return str(error)
    return f"{type(error).__name__}: {error} (--debug shows where)"


def print_json(reports: object) -> None:
    """Print plain values and dataclasses."""
    click.echo(json.dumps(reports, indent=2, default=dataclasses.asdict))


def print_report(as_json: bool, text: str, **fields: object) -> None:
    """Print what a command did: as a line, or as the list of reports that other commands give."""
    if as_json:
        print_json([fields])
    else:
        print_line(text)


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], right_aligned: Iterable[int] = ()
) -> None:
    right = set(right_aligned)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, show_header=any(header))
    for position, name in enumerate(header):
        table.add_column(
            Text(printable(name)), justify="right" if position in right else "left", overflow="fold"
        )
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console()
    if not console.is_terminal:
        console.width = _UNBOUNDED_WIDTH
    console.print(table)


def fitting_columns(header: Sequence[str], rows: Sequence[Sequence[str]]) -> int:
    """Return how many of a table's first columns a terminal can show, with long values folded."""
    console = Console()
    widths = (
        min(max(cell_len(printable(cell)) for cell in cells), _FOLDED_WIDTH) + _COLUMN_GAP
        for cells in zip(header, *rows, strict=True)
    )
    fitting = sum(end - _COLUMN_GAP <= console.width for end in accumulate(widths))
    return max(fitting, 1) if console.is_terminal else len(header)


def format_bytes(count: float) -> str:
    """Return a size in decimal units, as network traffic is counted."""
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.95:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


@contextmanager
def progress_bar(description: str) -> Iterator[Callable[[float, float], None]]:
    """Show a bar on a terminal's standard error. Call what this gives with (done, total)."""
    console = Console(stderr=True)
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(printable(description), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
