"""DuckDB's casts and functions of numbers, text, JSON, lists and maps, in the kernel's terms."""

import re
from collections.abc import Callable
from functools import reduce
from typing import Any, Literal

import pyarrow as pa

from lakehouse_offload import _native
from lakehouse_offload.engines.duckdb import patterns
from lakehouse_offload.engines.duckdb.expressions import (
    FLOATS,
    INTEGERS,
    OTHER,
    TEXTS,
    Call,
    Constant,
    Expression,
    arrow_type,
    type_of_column,
)
from lakehouse_offload.filters.computed import is_null
from lakehouse_offload.model import expression as kernel
from lakehouse_offload.model import functions
from lakehouse_offload.model.functions import END, JsonPath
from lakehouse_offload.model.predicate import In, passes
from lakehouse_offload.model.values import storage_type

Values = Callable[[Expression], kernel.Expression]
"""Translates an argument, or raises `UnpushableError`."""

# Unicode's space separators, which are all that `trim` removes.
_SPACES = " \xa0\u1680\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
_JSON_FORMS: dict[str, Literal["text", "value", "exists"]] = {
    "->>": "text",
    "json_extract_string": "text",
    "json_extract_path_text": "text",
    "json_extract": "value",
    "json_extract_path": "value",
    "json_exists": "exists",
}
# In a pointer, a number is a key or a position, whichever the document has.
_JSON_POINTER = re.compile(rb"(/[A-Za-z_][\w.-]*)+")
_JSON_STEP = re.compile(r'\.([^.\["*\\\0][^.\[\\\0]*)|\."([^"\\\0]+)"|\[(0|[1-9][0-9]{0,8})\]')
_REPEATED_GROUP = re.compile(r"\)[*+{]")
_SIZES = ("length", "len", "array_length", "cardinality", "char_length", "character_length")
_SEARCHES = ("contains", "list_contains", "list_has", "array_contains", "array_has", "map_contains")
_HAS_ANY = ("list_has_any", "array_has_any", "&&")
_HAS_ALL = ("list_has_all", "array_has_all", "@>")
_ELEMENTS = ("array_extract", "list_extract", "list_element")
_SPLITS = ("string_split", "str_split", "split", "string_to_array")
_MAX_POSITION = 2**31


def of_cast(call: Call, value: Values) -> kernel.Expression | None:
    if call.name != "OPERATOR_CAST":
        return None
    (inner,), target = call.arguments, call.type
    if target == OTHER:
        return None
    source, kind = inner.type, arrow_type(target)
    if (source.range and target.range and target.scale >= source.scale) or (
        target.name == "DOUBLE" and (source.range or source.name == "FLOAT")
    ):
        return kernel.cast(value(inner), kind)
    if source.name in INTEGERS and target.name == "VARCHAR":
        return functions.concat(value(inner))
    if (source.name, target.name) == ("JSON", "VARCHAR"):
        return value(inner)
    if source.name == "BOOLEAN" and target.name in INTEGERS:
        return kernel.to_integer(value(inner), kind)
    if source.name == "DOUBLE" and target.name in INTEGERS:
        nearest = kernel.to_integer(functions.rounded(value(inner), "half_even"), kind)
        # DuckDB checks the range before it rounds, so this must fail where the floor does.
        floor = kernel.to_integer(functions.rounded(value(inner), "down"), kind)
        return kernel.case([(is_null(floor), floor)], nearest)
    text = value(inner) if source.name == "VARCHAR" else _json(inner, "text", value)
    if text is None or source.name not in TEXTS:
        return None
    parsed: kernel.Expression
    if target.name == "BOOLEAN":
        words = [(passes(In((), (word,)), {(): text}), word) for word in (b"true", b"false")]
        branches = [(is_word, kernel.literal(word == b"true")) for is_word, word in words]
        parsed = kernel.case(branches, kernel.LiteralValue(kind, None))
    elif target.name == "DOUBLE" or (target.name in INTEGERS and target.name[0] != "U"):
        parsed = functions.parse(text, kind if target.name == "DOUBLE" else pa.int64())
        parsed = parsed if parsed.type == kind else kernel.cast(parsed, kind)
        if call.options["try_cast"] and source.name == "VARCHAR":
            return parsed
    else:
        return None
    unread = kernel.fail_if(kernel.LiteralValue(kind, None), is_null(text, negated=True))
    return kernel.coalesce(parsed, unread)


def of_numbers(call: Call, value: Values) -> kernel.Expression | None:
    result, arguments = call.type, call.arguments
    if not (result.range or result.name in FLOATS):
        return None
    kind = arrow_type(result)
    match call.name, arguments:
        case (("+" | "-" | "*" | "/" | "//" | "%"), (left, right)) if _is_aligned(call):
            return kernel.arithmetic(call.name, value(left), value(right), kind)
        case "-", (only,) if only.type == result and result.name[0] != "U":
            return kernel.arithmetic("*", value(only), kernel.LiteralValue(kind, -1), kind)
        case "abs", (only,) if only.type == result:
            number, zero = value(only), kernel.LiteralValue(kind, 0)
            negated = kernel.arithmetic("-", zero, number, kind)
            return kernel.case([(kernel.comparison("<=", number, zero), negated)], number)
        case (("floor" | "ceil" | "ceiling" | "round"), (only,)) if only.type.name == "DOUBLE":
            if call.name == "round":
                return functions.rounded(value(only), "half_away")
            return functions.rounded(value(only), "down" if call.name == "floor" else "up")
        case "round", (only, Constant(int(digits))) if only.type.name == "DOUBLE":
            if 0 <= digits <= 15:
                unit = kernel.literal(10.0**digits)
                scaled = kernel.arithmetic("*", value(only), unit, kind)
                nearest = kernel.arithmetic("/", functions.rounded(scaled, "half_away"), unit, kind)
                spread = kernel.arithmetic("-", scaled, scaled, kind)
                is_finite = kernel.comparison("=", spread, kernel.literal(0.0))
                return kernel.case([(is_finite, nearest)], value(only))
        case (("least" | "greatest"), (_, _) | (_, _, _)) if {result} == {
            a.type for a in arguments
        }:
            operator: Literal["<", ">"] = "<" if call.name == "least" else ">"
            return reduce(
                lambda best, other: kernel.case(
                    [(kernel.comparison(operator, other, best), other)],
                    kernel.coalesce(best, other),
                ),
                map(value, arguments),
            )
    return None


def of_text(call: Call, value: Values) -> kernel.Expression | None:
    match call.name, call.arguments:
        case name, (Call(inner, (text, Constant(bytes(separator)))), Constant(int(at))) if (
            name in _ELEMENTS and inner in _SPLITS and separator and 0 < abs(at) < _MAX_POSITION
        ) and text.type.name == "VARCHAR":
            return functions.split_part(value(text), separator.decode(), at - (at > 0))
        case (("||" | "concat"), parts) if {one.type.name for one in (call, *parts)} == {"VARCHAR"}:
            if call.name == "||":
                return functions.concat(*map(value, parts))
            empty = kernel.literal("")
            return functions.concat(*(kernel.coalesce(value(one), empty) for one in parts))
        case name, (text, *others) if text.type.name in TEXTS:
            constants = [one.value if isinstance(one, Constant) else None for one in others]
            given = [one.decode() if isinstance(one, bytes) else one for one in constants]
            if not any(isinstance(one, int) and abs(one) >= _MAX_POSITION for one in given):
                return _of_text(name, lambda: value(text), given)
    return None


def _of_text(
    name: str, text: Callable[[], kernel.Expression], constants: list[Any]
) -> kernel.Expression | None:
    match name, constants:
        case (("lower" | "lcase"), []):
            return functions.change_case("lower", text(), "İ", "i")
        case (("upper" | "ucase"), []):
            return functions.change_case("upper", text(), "ß", "ẞ")
        case _, [] if name in _SIZES or name == "strlen":
            return functions.length(text(), in_bytes=name == "strlen")
        case (("substr" | "substring"), [int(start)]):
            return functions.text_slice(text(), start - (start > 0))
        case (("substr" | "substring"), [int(start), int(count)]) if count > 0:
            end = start + count - (start >= 0)
            return functions.text_slice(
                text(), start - (start > 0), END if start < 0 <= end else end
            )
        case (("array_slice" | "list_slice"), [int(first), int(last)]) if first > 0 and last > 0:
            return functions.text_slice(text(), first - 1, last)
        case "array_extract", [int(at)] if at > 0:
            return functions.text_slice(text(), at - 1, at)
        case "left", [int(count)]:
            return functions.text_slice(text(), 0, count)
        case "right", [int(count)] if count:
            return functions.text_slice(text(), -count)
        case (("trim" | "ltrim" | "rtrim"), [] | [str()]):
            removed = str(constants[0]) if constants else _SPACES
            return functions.trim(text(), removed * (name != "rtrim"), removed * (name != "ltrim"))
        case (("position" | "strpos" | "instr"), [str(part)]):
            return functions.position(text(), part)
        case "replace", [str(old), str(new)] if old:
            return functions.replace(text(), old, new)
        case "regexp_extract", [str(pattern)]:
            return _of_text(name, text, [pattern, 0])
        case "regexp_extract", [str(pattern), int(group)] if 0 <= group <= 9:
            # The two libraries repeat a group that matches nothing in different ways.
            known = None if _REPEATED_GROUP.search(pattern) else patterns.from_re2(pattern)
            if known and _native.takes_pattern(known.encode()):
                found = functions.extract(text(), known, group)
                return kernel.coalesce(found, functions.text_slice(text(), 0, 0))
    return None


def of_json(call: Call, value: Values) -> kernel.Expression | None:
    if call.name == "json_valid" and call.arguments[0].type.name in TEXTS:
        return functions.json_valid(value(call.arguments[0]))
    return _json(call, _JSON_FORMS[call.name], value) if call.name in _JSON_FORMS else None


def _json(
    call: Expression, form: Literal["text", "value", "exists"], value: Values
) -> kernel.Expression | None:
    """Follow `a -> 'b' ->> 'c'` as one path. A cast to JSON only checks what the kernel checks."""
    path: JsonPath = ()
    found = call
    while isinstance(found, Call) and _JSON_FORMS.get(found.name) and len(found.arguments) == 2:
        if found is not call and (found.type.name != "JSON" or form == "exists"):
            break
        if (steps := _json_steps(found.arguments[1])) is None:
            return None
        path, found = (*steps, *path), found.arguments[0]
    match found:
        case Call("OPERATOR_CAST", (inner,), options={"try_cast": False}):
            found = inner if inner.type.name == "VARCHAR" else found
    is_known = found is not call and found.type.name in TEXTS
    return functions.json_at(form, value(found), path) if is_known else None


def _json_steps(path: Expression) -> JsonPath | None:
    match path:
        case Constant(int(index)) if path.type.name in INTEGERS and 0 <= index < _MAX_POSITION:
            return [index]
        case Constant(bytes(text)) if text.startswith(b"$"):
            rest = text[1:].decode()
            if not _JSON_STEP.sub("", rest):
                return [key or quoted or int(at) for key, quoted, at in _JSON_STEP.findall(rest)]
        case Constant(bytes(text)) if _JSON_POINTER.fullmatch(text):
            return text.decode().split("/")[1:]
        case Constant(bytes(text)) if re.fullmatch(rb'[^/"\\\0][^"\\\0]*', text):
            return [text.decode()]
    return None


def of_nested(call: Call, value: Values) -> kernel.Expression | None:
    if not call.arguments or call.arguments[0].type != OTHER:
        return None
    match call.name, call.arguments:
        case name, (Call("map_extract" | "element_at", pair), Constant(1)) if name in _ELEMENTS:
            return of_nested(Call("map_extract_value", pair, call.type), value)
        case name, (Call("map_keys", (inner,)), wanted) if name in _SEARCHES:
            return of_nested(Call("map_contains", (inner, wanted), call.type), value)
        case "struct_extract", (struct, Constant(bytes(name))):
            outer = value(struct)
            names = outer.type.names if isinstance(outer.type, pa.StructType) else []
            found = [one for one in names if one.encode().lower() == name.lower()]
            return kernel.struct_field(outer, found[0]) if len(found) == 1 else None
        case name, (collection,) if name in _SIZES and _key_type(found_in := value(collection)):
            return kernel.cast(functions.size(found_in), arrow_type(call.type))
        case name, (collection, at) if name in _ELEMENTS and at.type.name == "BIGINT":
            is_list = isinstance(value(collection).type, pa.ListType | pa.LargeListType)
            return functions.element(value(collection), value(at)) if is_list else None
        case name, (collection, Call("list_value", wanted)) if name in (*_HAS_ANY, *_HAS_ALL):
            tests = [
                of_nested(Call("contains", (collection, one), call.type), value) for one in wanted
            ]
            is_listed = all(isinstance(one, Constant) and one.value is not None for one in wanted)
            if is_listed and tests and (known := [test for test in tests if test]) == tests:
                decisive = (lambda test: test) if name in _HAS_ANY else kernel.negation
                return kernel.case([(decisive(test), test) for test in known[1:]], known[0])
        case name, (collection, wanted) if name in (*_SEARCHES, "map_extract_value"):
            key = _key_type(searched := value(collection))
            if (
                key
                and type_of_column(key) == wanted.type
                and wanted.type.name in (*INTEGERS, "VARCHAR")
            ):
                place = functions.find(searched, value(wanted))
                if name == "map_extract_value":
                    return functions.element(searched, place)
                is_found = kernel.comparison(">", place, kernel.literal(0))
                if isinstance(wanted, Constant) and wanted.value is not None:
                    return is_found
                # DuckDB knows that an empty collection holds not even a null.
                is_empty = kernel.comparison("=", functions.size(searched), kernel.literal(0))
                return kernel.case([(is_empty, kernel.literal(False))], is_found)
    return None


FAMILIES = (of_cast, of_numbers, of_text, of_json, of_nested)


def _key_type(collection: kernel.Expression) -> pa.DataType | None:
    """Return the type of what a map or a list is searched for."""
    kind = collection.type
    if isinstance(kind, pa.MapType):
        return storage_type(kind.key_type)
    return (
        storage_type(kind.value_type) if isinstance(kind, pa.ListType | pa.LargeListType) else None
    )


def _is_aligned(call: Call) -> bool:
    """Tell whether an operator is plain arithmetic on unscaled values."""
    kind, (left, right) = call.type, (one.type for one in call.arguments)
    if call.name in ("//", "%"):
        return kind == left == right and kind.name in INTEGERS
    if kind.name in FLOATS:
        return kind == left == right
    if call.name == "/" or not (kind.range and left.range and right.range):
        return False
    if call.name == "*":
        return kind.scale == left.scale + right.scale
    return kind.scale == left.scale == right.scale
