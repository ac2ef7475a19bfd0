"""DuckDB's bound expressions, in terms of a table's columns. Every cast in them is explicit."""

import codecs
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from lakehouse_offload.engines.duckdb.shapes import UNKNOWN, Node, fits, keys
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
INSTANT = "TIMESTAMP WITH TIME ZONE"
INSTANT_NS = "TIMESTAMPTZ_NS"
TEXTS = ("VARCHAR", "JSON")
_ARROW_TYPES = {name: kind for kind, name in reversed(_NAMES.items())} | {
    INSTANT: pa.timestamp("us", "UTC"),
    INSTANT_NS: pa.timestamp("ns", "UTC"),
    "HUGEINT": pa.decimal128(38, 0),
    "JSON": pa.string(),
    "UUID": pa.binary(16),
}
_KNOWN = {*_NAMES.values(), INSTANT, INSTANT_NS, "DECIMAL", "HUGEINT", "UUID"}
_PLAIN = {"alias": {""}, "extension_info": type(None)}
_DECIMAL = keys("", type={"DECIMAL_TYPE_INFO"}, width=int, scale=int, **_PLAIN)
_UNCOLLATED = keys("", type={"STRING_TYPE_INFO"}, collation={""}, **_PLAIN)
_JSON = keys("", type={"GENERIC_TYPE_INFO"}, alias={"JSON"}, extension_info=type(None))
_LIST = keys("", type={"LIST_TYPE_INFO"}, child_type=keys("type_info", id=str), **_PLAIN)
_INTERVAL = keys("", months=int, days=int, micros=int)
# The options that a call may have. One with others is not known by its name.
_ARITHMETIC: Any = ({}, keys("check_overflow return_type arguments"))
_OPTIONS = {
    "COMPARE_BETWEEN": keys("", lower_inclusive=bool, upper_inclusive=bool),
    "OPERATOR_CAST": keys("is_default_cast", try_cast=bool),
    **dict.fromkeys("+-*/", _ARITHMETIC),
}


class UnpushableError(Exception):
    """Part of a query has no exact translation. The message names that part."""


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
    return Field(path, kind, type_of_column(kind))


def type_of(node: Node) -> SqlType:
    name, details = node["id"], node["type_info"]
    if name == "DECIMAL":
        is_plain = fits(details, _DECIMAL)
        return SqlType(name, details["width"], details["scale"]) if is_plain else OTHER
    if name == "VARCHAR" and fits(details, _JSON):
        return SqlType("JSON")
    is_plain = details is None or fits(details, _UNCOLLATED)
    return SqlType(name) if name in _KNOWN and is_plain else OTHER


def arrow_type(kind: SqlType) -> pa.DataType:
    """Return the type in which the kernel computes values."""
    if kind.name == "DECIMAL":
        return pa.decimal128(kind.width, kind.scale)
    if kind == OTHER:
        raise UnpushableError("storage computes no value of its type")
    return _ARROW_TYPES[kind.name]


def name_of_call(node: Node) -> str:
    """Return `Call.name` for an expression. It is empty if the call's options are unknown."""
    name: str = node["type"]
    if name == node["expression_class"] == "BOUND_FUNCTION":
        name = node["qname"]["path"][-1]
    return name if fits(node.get("function_data", {}), _OPTIONS.get(name, {})) else ""


def read(node: Node, inputs: Sequence[Expression]) -> Expression:
    """Return an operator's expression, given what each column of its input stands for."""
    kind = node["expression_class"]
    if kind == "BOUND_CONSTANT":
        return _constant(node["value"])
    if kind == UNKNOWN:
        # Such as a lambda, whose body numbers its inputs in a way of its own.
        return Call("", tuple(inputs), OTHER)
    result = SqlType("BOOLEAN") if kind == "BOUND_CONJUNCTION" else type_of(node["return_type"])
    if kind == "BOUND_REF":
        found = inputs[node["index"]]
        if found.type == result:
            return found
        # DuckDB reads coarser instants as microseconds.
        is_instant = isinstance(found, Field) and pa.types.is_timestamp(found.arrow_type)
        if is_instant and (found.type, result.name) == (OTHER, INSTANT):
            return Call("OPERATOR_CAST", (found,), result, {"try_cast": False})
        return Call("", (found,), OTHER)
    if kind == "BOUND_CASE":
        checks = (check[key] for check in node["case_checks"] for key in ("when_expr", "then_expr"))
        operands = [*checks, node["else_expr"]]
    else:
        operands = node["children"]
    name, arguments = name_of_call(node), tuple(read(inner, inputs) for inner in operands)
    if name == "struct_extract" and (member := _member(*arguments)) and member.type == result:
        return member
    return Call(name, arguments, result, node.get("function_data", {}))


def column_names(expressions: Iterable[Expression]) -> set[str]:
    """Return the top-level columns that expressions read."""
    return {path[0] for path in field_paths(expressions)}


def field_paths(expressions: Iterable[Expression]) -> set[Path]:
    paths, seen, pending = set(), set(), list(expressions)
    while pending:
        expression = pending.pop()
        if isinstance(expression, Field):
            paths.add(expression.path)
        elif isinstance(expression, Call) and expression not in seen:
            seen.add(expression)
            pending += expression.arguments
    return paths


def _member(struct: Expression, key: Expression) -> Field | None:
    if not (isinstance(struct, Field) and pa.types.is_struct(struct.arrow_type)):
        return None
    if not (isinstance(key, Constant) and isinstance(key.value, bytes)):
        return None
    found = [one for one in struct.arrow_type if one.name.encode().lower() == key.value.lower()]
    return field_at((*struct.path, found[0].name), found[0].type) if len(found) == 1 else None


def type_of_column(kind: pa.DataType) -> SqlType:
    if isinstance(kind, pa.BaseExtensionType):
        return SqlType(
            {"arrow.uuid": "UUID", "arrow.json": "JSON"}.get(kind.extension_name, "OTHER")
        )
    kind = storage_type(kind)
    if pa.types.is_decimal128(kind):
        return SqlType("DECIMAL", kind.precision, kind.scale)
    if pa.types.is_timestamp(kind) and kind.tz and kind.unit in ("us", "ns"):
        return SqlType(INSTANT if kind.unit == "us" else INSTANT_NS)
    if pa.types.is_fixed_size_binary(kind):
        return SqlType("BLOB")
    return OTHER if pa.types.is_nested(kind) else SqlType(_NAMES.get(kind, OTHER.name))


def _constant(node: Node) -> Expression:
    has_type = fits(node.get("type"), keys("type_info", id=str))
    kind = type_of(node["type"]) if has_type else OTHER
    if fits(node, keys("type", is_null=lambda flag: flag is True)):
        return Constant(None, kind)
    if has_type and fits(node, keys("type value", is_null=lambda flag: flag is False)):
        value, details = node["value"], node["type"]["type_info"]
        if node["type"]["id"] == "INTERVAL" and fits(value, _INTERVAL):
            return Call("interval", (), OTHER, value)
        if fits(details, _LIST) and fits(value, keys("", children=[keys("is_null value")])):
            members = (one | {"type": details["child_type"]} for one in value["children"])
            return Call("list_value", tuple(map(_constant, members)), OTHER)
        if fits(value, keys("", upper=int, lower=int)):
            value = (value["upper"] << 64) + value["lower"]
        match kind.name, value:
            case "UUID", int():
                # DuckDB flips the first bit, so that signed order is the order of the bytes.
                return Constant((value + 2**127).to_bytes(16, "big"), kind)
            case "BLOB", str():
                return Constant(codecs.decode(value, "unicode_escape").encode("latin-1"), kind)
            case (("VARCHAR" | "JSON"), str()):
                return Constant(value.encode(), kind)
            case (("FLOAT" | "DOUBLE"), int() | float()):
                return Constant(float(value), kind)
            case name, int() if name not in ("BLOB", "OTHER", *TEXTS):
                return Constant(int(value), kind)
    return Call("", (), OTHER)
