"""Prints rows: as a table for people, or as CSV or JSON lines for programs."""

import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from decimal import Decimal
from itertools import chain, count
from typing import Any

import click
import pyarrow as pa
import pyarrow.compute as pc

from lakehouse_offload.cli.options import Command
from lakehouse_offload.cli.output import (
    counted,
    fitting_columns,
    print_line,
    print_table,
    printable,
)
from lakehouse_offload.model.columns import child_fields, nested_type

_TABLE_ROWS = 100
_SLICE_ROWS = 8192


def format_option(command: Command) -> Command:
    text = f"`table` (on a terminal) shows {_TABLE_ROWS} rows; `csv` (piped) and `json` give all."
    styles = click.Choice(["table", "csv", "json"], case_sensitive=False)
    short = click.option("--json", "style", flag_value="json", help="Short for --format json.")
    return click.option("-f", "--format", "style", type=styles, help=text)(short(command))


def print_rows(schema: pa.Schema, batches: Iterable[pa.RecordBatch], style: str | None) -> None:
    on_terminal = sys.stdout.isatty()
    style = style or ("table" if on_terminal else "csv")
    if style == "table":
        _print_table(schema, batches)
    elif style == "json":
        sys.stdout.writelines(json_lines(schema, batches, ascii_only=on_terminal))
    else:
        sys.stdout.writelines(csv_lines(schema, batches, printable if on_terminal else None))
    sys.stdout.flush()


def json_lines(
    schema: pa.Schema, batches: Iterable[pa.RecordBatch], ascii_only: bool = False
) -> Iterator[str]:
    names = distinct_names(schema.names)
    for row in python_rows(batches):
        yield _json(dict(zip(names, row, strict=True)), ascii_only) + "\n"


def csv_lines(
    schema: pa.Schema, batches: Iterable[pa.RecordBatch], shown: Callable[[str], str] | None = None
) -> Iterator[str]:
    """Null is an empty field, and an empty string is `""`, as in PostgreSQL and DuckDB."""
    header = pa.record_batch([[name] for name in schema.names], names=schema.names)
    for batch in _slices(chain([header], batches)) if schema.names else ():
        fields = (_csv_fields(array, shown) for array in batch.columns)
        lines = pc.binary_join_element_wise(*fields, ",", null_handling="replace")
        yield "\n".join(lines.to_pylist()) + "\n"


def _csv_fields(array: pa.Array, shown: Callable[[str], str] | None) -> pa.Array:
    kind = array.type
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind) or pa.types.is_date(kind):
        return _cast(array, pa.string())
    if shown or kind != pa.string():
        texts = (None if value is None else value_text(value) for value in _python_values(array))
        array = pa.array([text and shown(text) if shown else text for text in texts], pa.string())
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(array, '"', '""'), '"', "")
    return pc.if_else(pc.match_substring_regex(array, '^$|[",\r\n]'), quoted, array)


def distinct_names(names: Sequence[str]) -> list[str]:
    """Number each name that a query gives twice, since JSON and Parquet would lose a column."""
    found: list[str] = []
    for name in names:
        numbered = (f"{name}_{number}" for number in count(1))
        free = (one for one in numbered if one not in found and one not in names)
        found.append(next(free) if name in found else name)
    return found


def _print_table(schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
    first: list[pa.RecordBatch] = []
    total = 0
    for batch in batches:
        first.append(batch.slice(0, _TABLE_ROWS - total))
        if (total := total + batch.num_rows) > _TABLE_ROWS:
            break
    numeric = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
    right = [at for at, field in enumerate(schema) if any(test(field.type) for test in numeric)]
    cells = [["null" if v is None else value_text(v) for v in row] for row in python_rows(first)]
    kept = fitting_columns(schema.names, cells)
    print_table(schema.names[:kept], (row[:kept] for row in cells), right)
    more = f"The first {_TABLE_ROWS} rows; --format csv gives all."
    print_line(more if total > _TABLE_ROWS else counted(total, "row"))
    if left_out := schema.names[kept:]:
        print_line(f"{counted(len(left_out), 'column')} did not fit: {', '.join(left_out)}")


def _slices(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        yield from (batch.slice(at, _SLICE_ROWS) for at in range(0, len(batch), _SLICE_ROWS))


def python_rows(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[Any, ...]]:
    """Dates and times come as text."""
    for batch in _slices(batches):
        yield from zip(*map(_python_values, batch.columns), strict=True)


def _python_values(array: pa.Array) -> list[Any]:
    shown = _with_times_as_text(array.type)
    return list((array if shown == array.type else _cast(array, shown)).to_pylist())


def _cast(array: pa.Array, shown: pa.DataType) -> pa.Array:
    """DuckDB stores the infinities of dates and timestamps as the ends of their integers."""
    texts = array.cast(shown)
    if pa.types.is_timestamp(array.type) or array.type == pa.date32():
        bits = array.type.bit_width
        ticks, end = array.view(pa.int32() if bits == 32 else pa.int64()), 2 ** (bits - 1) - 1
        for value, text in ((end, "infinity"), (-end, "-infinity")):
            texts = pc.if_else(pc.equal(ticks, value), text, texts)
    return texts


def _with_times_as_text(kind: pa.DataType) -> pa.DataType:
    """Python's own types hold neither nanoseconds nor every year that Arrow's do."""
    fields = child_fields(kind)
    shown = [field.with_type(_with_times_as_text(field.type)) for field in fields]
    if shown != list(fields):
        return nested_type(kind, shown)
    return pa.string() if pa.types.is_temporal(kind) and not pa.types.is_interval(kind) else kind


def value_text(value: Any) -> str:
    if isinstance(value, bool | dict | list):
        return _json(value, ascii_only=False)
    if isinstance(value, Decimal):
        return f"{value:f}"
    return value.hex() if isinstance(value, bytes) else str(value)


def _json(value: Any, ascii_only: bool) -> str:
    return json.dumps(_finite(value), default=value_text, ensure_ascii=ascii_only)


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become strings."""
    if isinstance(value, dict):
        return {key: _finite(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(inner) for inner in value]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value
