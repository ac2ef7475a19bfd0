"""COLUMN=VALUE arguments and JSON values, read as the column's type says."""

import datetime as dt
import json
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any

import pyarrow as pa

from lakehouse_offload.errors import InvalidInputError
from lakehouse_offload.model.columns import Column, find_column
from lakehouse_offload.rowstore.fields import family_of

_FLAGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_FORMS = {
    "number": "as a number, such as 12 or 3.5",
    "bool": "as true or false",
    "instant": "in ISO form, such as 2024-02-29 or 2024-02-29T13:45:00, "
    "with Z or an offset if it has a zone",
    "time64": "in ISO form, such as 13:45:00",
    "binary": "in hexadecimal, or as a UUID",
}


def parse_assignments(texts: Iterable[str], columns: Sequence[Column]) -> dict[str, Any]:
    values = {}
    for text in texts:
        name, separator, given = text.partition("=")
        if not separator:
            raise InvalidInputError(f"{text!r} is not COLUMN=VALUE")
        column = find_column(columns, (name.strip(),))
        if column.name in values:
            raise InvalidInputError(f"the column {column.name!r} is given twice")
        values[column.name] = from_json(given, column)
    return values


def from_json(value: Any, column: Column) -> Any:
    """Text is read as the column's type says, at any depth. Other values stay as they are."""
    try:
        return _from_text(value, column) if isinstance(value, str) else _from_json(value, column)
    except (ValueError, KeyError, ArithmeticError, RecursionError) as error:
        form = _FORMS.get(family_of(column.type), "as JSON")
        raise InvalidInputError(
            f"{value!r:.200} is no value for {column.name!r} ({column.type}); write it {form}"
        ) from error


def _from_text(text: str, column: Column) -> Any:
    family, kind = family_of(column.type), column.type
    if family == "text":
        return text
    text = text.strip()
    if text.lower() == "null":
        return None
    if column.children:
        return _from_json(json.loads(text, parse_float=Decimal), column)
    if family == "number":
        return Decimal(text)
    if family == "bool":
        return _FLAGS[text.lower()]
    if family == "binary":
        return text if kind == pa.uuid() else bytes.fromhex(text.lower().removeprefix("0x"))
    if pa.types.is_time(kind):
        return dt.time.fromisoformat(text)
    return pa.scalar(text).cast(kind)


def _from_json(value: Any, column: Column) -> Any:
    """What has the wrong shape is passed on, for the table's own checks to describe."""
    if isinstance(value, str) and not column.children:
        return _from_text(value, column)
    if isinstance(value, dict) and pa.types.is_struct(column.type):
        children = {child.name: child for child in column.children}
        return {n: _from_json(v, children[n]) if n in children else v for n, v in value.items()}
    if isinstance(value, dict | list) and pa.types.is_map(column.type):
        key, item = column.children
        pairs = value.items() if isinstance(value, dict) else value
        if all(isinstance(pair, list | tuple) for pair in pairs):
            return [(_from_json(k, key), _from_json(v, item)) for k, v in pairs]
    if isinstance(value, list) and family_of(column.type) == "list":
        return [_from_json(element, column.children[0]) for element in value]
    return value
