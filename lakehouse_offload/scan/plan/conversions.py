"""Chooses how the values that a file stores become those of the type being read."""

import base64
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.resources import files

import pyarrow as pa
from pyarrow import types

from lakehouse_offload import _native
from lakehouse_offload.errors import InvalidInputError
from lakehouse_offload.model.columns import child_fields, is_list, nested_type
from lakehouse_offload.model.values import VARIABLE_BYTES, is_bytes, storage_type
from lakehouse_offload.settings import suggestion

_UNITS = ("s", "ms", "us", "ns")
_EARLIEST = -(2**63)


def is_promotion(stored: pa.DataType, target: pa.DataType) -> bool:
    """Tell whether converting keeps every value, or else fails, so that bounds still hold."""
    if types.is_null(stored) or stored == target:
        return True
    if types.is_integer(stored):
        if types.is_floating(target):
            return bool(stored.bit_width < target.bit_width)
        return bool(types.is_integer(target) or types.is_decimal(target))
    if types.is_floating(stored) and types.is_floating(target):
        return bool(stored.bit_width < target.bit_width)
    if types.is_decimal(stored) and types.is_decimal(target):
        return bool(stored.scale <= target.scale)
    if types.is_date(stored):
        return bool(types.is_date(target) or types.is_timestamp(target))
    if any(is_(stored) and is_(target) for is_ in (types.is_timestamp, types.is_time)):
        return _UNITS.index(stored.unit) <= _UNITS.index(target.unit)
    return stored in VARIABLE_BYTES and target in VARIABLE_BYTES


def table_conversion(stored: pa.DataType, target: pa.DataType) -> str | None:
    """Return the `SourceKind` that reads a table's primitive column, or None if none may."""
    if (
        is_promotion(stored, target)
        or (is_bytes(stored) and is_bytes(target))
        or (types.is_integer(stored) and types.is_temporal(target))
        # A table's timestamps are microseconds: Spark, pyiceberg and deltalake all cut finer ones.
        or (types.is_timestamp(stored) and types.is_timestamp(target) and target.unit == "us")
    ):
        return "Leaf"
    if types.is_integer(stored) and types.is_floating(target):
        return "Exact"
    families = (types.is_floating, types.is_decimal, types.is_timestamp, types.is_time)
    return "Exact" if any(is_(stored) and is_(target) for is_ in families) else None


def nest_alike(stored: pa.DataType, target: pa.DataType) -> bool:
    return any(is_(stored) and is_(target) for is_ in (is_list, types.is_struct, types.is_map))


def leaf_types(kind: pa.DataType) -> list[pa.DataType]:
    """Return the primitive types within a type, in the order of Parquet's leaves."""
    kind = storage_type(kind)
    children = child_fields(kind) or [kind.field(i) for i in range(kind.num_fields)]
    return [leaf for child in children for leaf in leaf_types(child.type)] or [kind]


def with_leaves(kind: pa.DataType, leaves: Iterator[pa.DataType]) -> pa.DataType:
    """Return a type of the same shape around other primitive types."""
    children = [child.with_type(with_leaves(child.type, leaves)) for child in child_fields(kind)]
    return nested_type(kind, children) if children else next(leaves)


def pyarrow_leaf_types(schema: pa.Schema, footer: _native.Footer) -> list[pa.DataType]:
    """Return the type in which pyarrow reads each leaf of a file.

    Parquet has neither durations nor named time zones, so they come from the writer's Arrow schema.
    """
    stored = hints = leaf_types(pa.struct(schema))
    if entry := footer.entry("ARROW:schema"):
        # Tools that rewrite a file can leave an entry that no longer fits it.
        with suppress(ValueError, OSError):
            written = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(entry)))
            if len(leaves := leaf_types(pa.struct(written))) == len(stored):
                hints = leaves
    return list(map(_refined, stored, hints))


def _refined(stored: pa.DataType, hint: pa.DataType) -> pa.DataType:
    if types.is_duration(hint) and stored == pa.int64():
        return hint
    if types.is_timestamp(hint) and types.is_timestamp(stored) and hint.tz and stored.tz:
        return pa.timestamp(stored.unit, hint.tz)
    return stored


def legacy_zone(footer: _native.Footer, assumed: str | None) -> pa.Scalar:
    """Return the time zone of the Spark that wrote a file, as `rebase` in the kernel takes it."""
    name = footer.entry("org.apache.spark.timeZone") or assumed or ""
    numbers = None
    if name in legacy_zones():
        offset, *corrections = map(int, legacy_zones()[name].split())
        numbers = [offset, _EARLIEST, *corrections]
    elif fixed := re.fullmatch(r"GMT([+-])(\d\d?):?(\d\d)?", name):
        sign, hours, minutes = fixed.groups("0")
        numbers = [int(sign + hours) * 3600 + int(sign + minutes) * 60]
    elif re.fullmatch(r"Z|(UTC?)?[+-][\d:]+", name):
        # Java's old classes do not know these spellings, and take them for GMT.
        numbers = [0]
    elif name == assumed:
        known = suggestion(name, legacy_zones())
        raise InvalidInputError(f"offload.spark.time-zone is {name!r}, which is no zone{known}")
    return pa.scalar(numbers, pa.list_(pa.int64()))


@cache
def legacy_zones() -> dict[str, str]:
    """Spark has its own table, from which the time zone database has since drifted."""
    lines = files(__package__).joinpath("legacy_zones.txt").read_text("ascii").splitlines()
    rows = (line.split(":") for line in lines if not line.startswith("#"))
    return {name: numbers for numbers, names in rows for name in names.split()}
