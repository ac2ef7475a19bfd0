"""The kernel's functions of text, JSON, lists and maps. `model.expression` has the rules.

Positions in text count code points. A call that makes text also fails past 32 MiB for one batch.
"""

from collections.abc import Sequence
from typing import Literal

import pyarrow as pa

from lakehouse_offload.model.expression import Apply, Expression, call

END = 2**62
"""A position beyond any text."""

JsonPath = Sequence[str | int]
"""The keys of objects, and positions in arrays, from 0."""


def change_case(
    case: Literal["lower", "upper"], text: Expression, exceptions: str = "", replacements: str = ""
) -> Apply:
    """It fails for a letter that becomes several, or whose case Unicode settled only recently.

    Each of the `exceptions` becomes the replacement at its position, and fails if there is none.
    """
    return call(case, pa.string(), text, exceptions, replacements)


def length(text: Expression, in_bytes: bool = False) -> Apply:
    return call("byte_length" if in_bytes else "length", pa.int64(), text)


def text_slice(text: Expression, start: int, end: int = END) -> Apply:
    """As Python's slices."""
    return call("slice", pa.string(), text, start, end)


def trim(text: Expression, leading: str, trailing: str) -> Apply:
    """Remove any of these characters from each end."""
    return call("trim", pa.string(), text, leading, trailing)


def position(text: Expression, part: str) -> Apply:
    """Count from 1, and give 0 if the part does not occur."""
    return call("position", pa.int64(), text, part)


def split_part(text: Expression, separator: str, index: int) -> Apply:
    """As Python's `text.split(separator)[index]`, and null where that has no such part."""
    return call("split_part", pa.string(), text, separator, index)


def replace(text: Expression, old: str, new: str) -> Apply:
    return call("replace", pa.string(), text, old, new)


def extract(text: Expression, pattern: str, group: int) -> Apply:
    """Give a group of the first match of a pattern like those of `Matches`, or else null."""
    return call("extract", pa.string(), text, pattern, group)


def concat(*parts: Expression | str) -> Apply:
    """Join strings and the digits of integers."""
    return call("concat", pa.string(), *parts)


def parse(text: Expression, kind: pa.DataType) -> Apply:
    """Read an int64 or a finite double that is written plainly.

    Text with nothing of a number in it gives null, and all other text fails.
    """
    return call("parse", kind, text)


def rounded(real: Expression, mode: Literal["down", "up", "half_away", "half_even"]) -> Apply:
    return call("round", pa.float64(), real, mode)


def json_valid(document: Expression) -> Apply:
    """It fails where only some readers take a document, as for NaN or a trailing comma."""
    return call("json_valid", pa.bool_(), document)


def json_at(
    form: Literal["exists", "source", "value", "text"], document: Expression, path: JsonPath
) -> Apply:
    """Give what lies at a path, or null. It fails unless the document is valid.

    `source` is the JSON as written, and `value` as libraries write it, failing where they differ:
    for arrays, objects, escapes and exponents. `text` takes a string's quotes and escapes off,
    and gives null for JSON's null.
    """
    return call(f"json_{form}", pa.bool_() if form == "exists" else pa.string(), document, *path)


def size(collection: Expression) -> Apply:
    """Count the entries of a list or a map."""
    return call("size", pa.int64(), collection)


def find(collection: Expression, wanted: Expression) -> Apply:
    """Give the first position of a list's element or a map's key, from 1, or else 0."""
    return call("find", pa.int64(), collection, wanted)


def element(collection: Expression, at: Expression | int) -> Apply:
    """Give a list's element or a map's value, or null. Positions count from 1, or back from -1."""
    kind = collection.type
    inner = kind.item_type if isinstance(kind, pa.MapType) else kind.value_type
    return call("element", inner, collection, at)
