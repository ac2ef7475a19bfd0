"""DuckDB's bound expressions, in terms of a table's columns. Every cast in them is explicit."""

import codecs
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from lakehouse_offload.engines.duckdb.database import Node
from lakehouse_offload.model.columns import Path
from lakehouse_offload.model.predicate import Value
from lakehouse_offload.model.values import storage_type

INTEGERS = {
    "TINYINT": pa.int8(),
    "SMALLINT": pa.int16(),
    "INTEGER": pa.int32(),
    "BIGINT": pa.int64(),
    "UTINYINT": pa.uint8(),
    "USMALLINT": pa.uint16(),
    "UINTEGER": pa.uint32(),
    "UBIGINT": pa.uint64(),
}
FLOATS = {"FLOAT": pa.float32(), "DOUBLE": pa.float64()}
# The Arrow types that DuckDB reads without changing a value's units or its order.
_NAMES: dict[pa.DataType, str] = {
    **{kind: name for name, kind in (INTEGERS | FLOATS).items()},
    **dict.fromkeys((pa.string(), pa.large_string(), pa.string_view()), "VARCHAR"),
    **dict.fromkeys((pa.binary(), pa.large_binary(), pa.binary_view()), "BLOB"),
    pa.bool_(): "BOOLEAN",
    pa.date32(): "DATE",
    pa.time64("us"): "TIME",
    pa.timestamp("s"): "TIMESTAMP_S",
    pa.timestamp("ms"): "TIMESTAMP_MS",
    pa.timestamp("us"): "TIMESTAMP",
    pa.timestamp("ns"): "TIMESTAMP_NS",
}
_INSTANT = "TIMESTAMP WITH TIME ZONE"
_TRANSPARENT = ("BOUND_FUNCTION", "BOUND_OPERATOR", "BOUND_CONJUNCTION", "BOUND_CASE")
_KNOWN = {*_NAMES.values(), _INSTANT, "DECIMAL", "HUGEINT", "UUID"}


@dataclass(frozen=True)
class SqlType:
    name: str
    width: int = 0
    scale: int = 0

    @property
    def range(self) -> tuple[int, int] | None:
        """The least and greatest unscaled value of an integer or decimal type."""
        if self.name == "DECIMAL":
            return 1 - 10**self.width, 10**self.width - 1
        if self.name not in INTEGERS and self.name != "HUGEINT":
            return None
        bits = INTEGERS[self.name].bit_width if self.name in INTEGERS else 128
        return (0, 2**bits - 1) if self.name[0] == "U" else (-(2**bits) // 2, 2**bits // 2 - 1)

    def __str__(self) -> str:
        return f"DECIMAL({self.width}, {self.scale})" if self.name == "DECIMAL" else self.name


OTHER = SqlType("OTHER")
"""Any type whose values storage does not compare, such as a string with a collation."""


@dataclass(frozen=True, eq=False)
class Field:
    path: Path
    arrow_type: pa.DataType
    type: SqlType


@dataclass(frozen=True, eq=False)
class Constant:
    value: Value | None
    """As `model.values` has them."""
    type: SqlType


@dataclass(frozen=True, eq=False)
class Call:
    name: str
    """A function's name, or the kind of an operator, such as COMPARE_IN."""
    arguments: tuple["Expression", ...]
    type: SqlType
    options: Mapping[str, Any] = field(default_factory=dict)


Expression = Field | Constant | Call


def field_at(path: Path, kind: pa.DataType) -> Field:
    return Field(path, kind, _type_of_column(kind))


def type_of(node: Node) -> SqlType:
    details = node.get("type_info") or {}
    if node["id"] not in _KNOWN or details.get("collation") or details.get("alias"):
        return OTHER
    return SqlType(node["id"], details.get("width", 0), details.get("scale", 0))


def read(node: Node, inputs: Sequence[Expression]) -> Expression:
    """Return an operator's expression, given what each column of its input stands for."""
    kind = node["expression_class"]
    if kind == "BOUND_CONSTANT":
        return _constant(node["value"])
    result = type_of(node["return_type"]) if "return_type" in node else SqlType("BOOLEAN")
    if kind == "BOUND_REF":
        found = inputs[node["index"]]
        return found if found.type == result else Call("", (found,), OTHER)
    if kind not in _TRANSPARENT:
        # Such as a lambda, whose body numbers its inputs in a way of its own.
        return Call("", tuple(inputs), OTHER)
    name = node["qname"]["path"][-1] if node["type"] == "BOUND_FUNCTION" else node["type"]
    arguments = tuple(read(inner, inputs) for inner in _operands(node))
    if name == "struct_extract" and (member := _member(*arguments)) and member.type == result:
        return member
    return Call(name, arguments, result, node.get("function_data") or {})


def column_names(expressions: Iterable[Expression]) -> set[str]:
    """Return the top-level columns that expressions read."""
    names, seen, pending = set(), set(), list(expressions)
    while pending:
        expression = pending.pop()
        if isinstance(expression, Field):
            names.add(expression.path[0])
        elif isinstance(expression, Call) and expression not in seen:
            seen.add(expression)
            pending += expression.arguments
    return names


def _operands(holder: Node | list[Any]) -> Iterator[Node]:
    """Yield the expressions directly inside another, but not those among a function's options."""
    inner = (
        holder
        if isinstance(holder, list)
        else (v for k, v in holder.items() if k != "function_data")
    )
    for value in inner:
        if isinstance(value, dict) and "expression_class" in value:
            yield value
        elif isinstance(value, dict | list):
            yield from _operands(value)


def _member(struct: Expression, key: Expression) -> Field | None:
    if not (isinstance(struct, Field) and pa.types.is_struct(struct.arrow_type)):
        return None
    if not (isinstance(key, Constant) and isinstance(key.value, bytes)):
        return None
    found = [one for one in struct.arrow_type if one.name.encode().lower() == key.value.lower()]
    return field_at((*struct.path, found[0].name), found[0].type) if len(found) == 1 else None


def _type_of_column(kind: pa.DataType) -> SqlType:
    if isinstance(kind, pa.BaseExtensionType):
        return SqlType("UUID") if isinstance(kind, pa.UuidType) else OTHER
    kind = storage_type(kind)
    if pa.types.is_decimal128(kind):
        return SqlType("DECIMAL", kind.precision, kind.scale)
    if pa.types.is_timestamp(kind) and kind.tz and kind.unit == "us":
        return SqlType(_INSTANT)
    if pa.types.is_fixed_size_binary(kind):
        return SqlType("BLOB")
    return OTHER if pa.types.is_nested(kind) else SqlType(_NAMES.get(kind, OTHER.name))


def _constant(node: Node) -> Expression:
    kind = type_of(node["type"])
    if node["is_null"]:
        return Constant(None, kind)
    if kind == OTHER:
        return Call("", (), OTHER)
    value = node["value"]
    if isinstance(value, dict):
        value = (value["upper"] << 64) + value["lower"]
    if kind.name == "UUID":
        # DuckDB flips the first bit, so that signed order is the order of the bytes.
        value = (value + 2**127).to_bytes(16, "big")
    elif kind.name == "BLOB":
        value = codecs.decode(value, "unicode_escape").encode("latin-1")
    elif kind.name == "VARCHAR":
        value = value.encode()
    else:
        value = float(value) if kind.name in FLOATS else int(value)
    return Constant(value, kind)
