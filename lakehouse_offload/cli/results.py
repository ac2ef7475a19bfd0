"""Prints rows: as a table for people, or as CSV or JSON lines for programs."""

import csv
import json
import math
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import click
import pyarrow as pa

from lakehouse_offload.cli.output import counted, print_line, print_table, printable
from lakehouse_offload.model.columns import child_fields, nested_type

_TABLE_ROWS = 100

format_option = click.option(
    "-f",
    "--format",
    "style",
    type=click.Choice(["table", "csv", "json"], case_sensitive=False),
    help=f"`table` (on a terminal) shows {_TABLE_ROWS} rows; `csv` (piped) and `json` give all.",
)


def print_rows(schema: pa.Schema, batches: Iterable[pa.RecordBatch], style: str | None) -> None:
    on_terminal = sys.stdout.isatty()
    style = style or ("table" if on_terminal else "csv")
    if style == "table":
        _print_table(schema, batches)
    elif style == "json":
        for row in _rows(batches):
            line = _json(dict(zip(schema.names, row, strict=True)), ascii_only=on_terminal)
            sys.stdout.write(line + "\n")
    else:
        shown = printable if on_terminal else str
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow(map(shown, schema.names))
        writer.writerows(
            ["" if value is None else shown(_text(value)) for value in row]
            for row in _rows(batches)
        )
    sys.stdout.flush()


def _print_table(schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
    first: list[pa.RecordBatch] = []
    total = 0
    for batch in batches:
        first.append(batch.slice(0, _TABLE_ROWS - total))
        if (total := total + batch.num_rows) > _TABLE_ROWS:
            break
    numeric = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
    right = [at for at, field in enumerate(schema) if any(test(field.type) for test in numeric)]
    cells = (["null" if value is None else _text(value) for value in row] for row in _rows(first))
    print_table(schema.names, cells, right)
    more = f"The first {_TABLE_ROWS} rows; --format csv gives all."
    print_line(more if total > _TABLE_ROWS else counted(total, "row"))


def _rows(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[Any, ...]]:
    for batch in batches:
        yield from zip(*map(_python_values, batch.columns), strict=True)


def _python_values(array: pa.Array) -> list[Any]:
    shown = _with_times_as_text(array.type)
    return list((array if shown == array.type else array.cast(shown)).to_pylist())


def _with_times_as_text(kind: pa.DataType) -> pa.DataType:
    """Python's own types hold neither nanoseconds nor every year that Arrow's do."""
    fields = child_fields(kind)
    shown = [field.with_type(_with_times_as_text(field.type)) for field in fields]
    if shown != list(fields):
        return nested_type(kind, shown)
    return pa.string() if pa.types.is_temporal(kind) and not pa.types.is_interval(kind) else kind


def _text(value: Any) -> str:
    if isinstance(value, bool | dict | list):
        return _json(value, ascii_only=False)
    return value.hex() if isinstance(value, bytes) else str(value)


def _json(value: Any, ascii_only: bool) -> str:
    return json.dumps(_finite(value), default=_text, ensure_ascii=ascii_only)


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become strings."""
    if isinstance(value, dict):
        return {key: _finite(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(inner) for inner in value]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value
