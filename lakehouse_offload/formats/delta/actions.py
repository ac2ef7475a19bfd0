"""The text that the Delta log holds about a file: its path, partition values and statistics."""

import json
import math
import re
import time
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any
from urllib.parse import quote, unquote

import pyarrow as pa
from deltalake.transaction import AddAction

from lakehouse_offload.errors import InvalidInputError, UnsupportedError
from lakehouse_offload.model.predicate import Value
from lakehouse_offload.writing.change import NewFile
from lakehouse_offload.writing.files import WrittenFile, number_setting
from lakehouse_offload.writing.statistics import LeafStatistics, text_above

_INDEXED_COLUMNS = 32
_BOUND_CHARACTERS = 32
_EPOCH = datetime(1970, 1, 1)
_TICKS_PER_MS = {"ms": 1, "us": 10**3, "ns": 10**6}
_IN_CALENDAR = re.compile(r"(?!0000)\d{4}-")
_FLOAT_NAMES = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


def can_be_removed(log_path: str) -> bool:
    """deltalake encodes a removed path itself. Any other spelling would leave the file live."""
    return quote(unquote(log_path), safe="!$&'()+,/:;=@") == log_path


def add_action(
    new: NewFile, root: str, configuration: Mapping[str, str], changes_rows: bool
) -> AddAction:
    return AddAction(
        path=new.file.location.removeprefix(f"{root}/"),
        size=new.file.size_bytes,
        partition_values=new.partition.value,
        modification_time=time.time_ns() // 10**6,
        data_change=changes_rows,
        stats=_json(_statistics(new.file, configuration)),
    )


def partition_texts(values: pa.Array) -> list[str | None]:
    """Return partition values as the protocol spells them."""
    kind = values.type
    if pa.types.is_binary(kind) or pa.types.is_large_binary(kind):
        raise UnsupportedError("readers disagree on binary partition values; none can be written")
    if pa.types.is_decimal(kind):
        return [None if value is None else f"{value:f}" for value in values.to_pylist()]
    texts: list[str | None] = values.cast(pa.string()).to_pylist()
    if pa.types.is_floating(kind):
        return [text and _FLOAT_NAMES.get(text, text) for text in texts]
    if pa.types.is_temporal(kind) and not all(map(_IN_CALENDAR.match, filter(None, texts))):
        raise InvalidInputError("a Delta partition value must lie in the years 1 to 9999")
    if pa.types.is_timestamp(kind) and kind.tz:
        return [text and text.replace(" ", "T") for text in texts]
    return texts


def _statistics(file: WrittenFile, configuration: Mapping[str, str]) -> dict[str, Any]:
    statistics: dict[str, Any] = {"minValues": {}, "maxValues": {}, "nullCount": {}}
    for leaf in _indexed(file.leaves, configuration):
        lower, upper = _bounds(leaf)
        found = {"minValues": lower, "maxValues": upper, "nullCount": leaf.null_count}
        for kind, value in found.items():
            if value is not None:
                parent = statistics[kind]
                for column in leaf.lineage[:-1]:
                    parent = parent.setdefault(column.stored_names[0], {})
                parent[leaf.lineage[-1].stored_names[0]] = value
    return {"numRecords": file.row_count, **statistics}


def _indexed(
    leaves: Sequence[LeafStatistics], configuration: Mapping[str, str]
) -> list[LeafStatistics]:
    single = [leaf for leaf in leaves if not leaf.repeated]
    if listed := configuration.get("delta.dataSkippingStatsColumns"):
        names = tuple(f"{name.strip().replace('`', '').lower()}." for name in listed.split(","))
        return [
            leaf
            for leaf in single
            if "".join(f"{column.name.lower()}." for column in leaf.lineage).startswith(names)
        ]
    count = number_setting(configuration, "delta.dataSkippingNumIndexedCols", lowest=-1)
    return single if count == -1 else single[: _INDEXED_COLUMNS if count is None else count]


def _bounds(leaf: LeafStatistics) -> tuple[object, object]:
    """The log has no NaN counts, and readers order NaN differently: such files get no bounds."""
    kind = leaf.lineage[-1].type
    if leaf.lower is None or leaf.upper is None:
        return None, None
    if pa.types.is_floating(kind) and leaf.nan_count != 0:
        return None, None
    bounds = _bound(leaf.lower, kind, upper=False), _bound(leaf.upper, kind, upper=True)
    return (None, None) if None in bounds else bounds


def _bound(value: Value, kind: pa.DataType, upper: bool) -> object:
    if isinstance(value, bytes):
        if kind not in (pa.string(), pa.large_string()):
            return None
        text = value.decode()
        return text_above(text, _BOUND_CHARACTERS) if upper else text[:_BOUND_CHARACTERS]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if pa.types.is_decimal(kind):
        return Decimal(f"{value}e{-kind.scale}")
    try:
        if pa.types.is_date32(kind):
            return (_EPOCH + timedelta(days=value)).date().isoformat()
        if pa.types.is_timestamp(kind):
            whole_ms, rest = divmod(value, _TICKS_PER_MS[kind.unit])
            moment = _EPOCH + timedelta(milliseconds=whole_ms + bool(upper and rest))
            return moment.isoformat(timespec="milliseconds") + ("Z" if kind.tz else "")
    except OverflowError:  # Outside the years 1 to 9999.
        return None
    return value if pa.types.is_integer(kind) else None


def _json(value: object) -> str:
    """Like `json.dumps`, which cannot write a decimal with all its digits."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{json.dumps(k)}:{_json(v)}" for k, v in value.items()) + "}"
    return f"{value:f}" if isinstance(value, Decimal) else json.dumps(value)
