"""Takes a pyarrow Expression apart, which pyarrow has no interface for.

This module alone depends on how an Expression is pickled: as an Arrow IPC file whose schema's
metadata lists the nodes in prefix order, and whose only row holds literals and options.
"""

import ctypes
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from lakehouse_offload.model.columns import Path


@dataclass(frozen=True, eq=False)
class Field:
    expression: pc.Expression
    path: Path


@dataclass(frozen=True, eq=False)
class Constant:
    expression: pc.Expression
    value: pa.Scalar


@dataclass(frozen=True, eq=False)
class FunctionCall:
    expression: pc.Expression
    function: str
    arguments: tuple["Node", ...] = field(repr=False)
    options: pa.StructScalar | None


Node = Field | Constant | FunctionCall


def nodes_of(expression: pc.Expression) -> list[Node] | None:
    """Return all nodes, each after its arguments. None if a column is named by its position."""
    try:
        stored = pa.ipc.open_file(expression.__reduce__()[1][0])
    except pa.ArrowNotImplementedError:
        return None
    row = stored.get_batch(0)
    entries = iter(_metadata_entries(stored.schema))
    nodes: list[Node] = []
    open_calls: list[list[Node]] = [[]]
    options = None
    for key, value in entries:
        node: Node
        if key == "call":
            open_calls.append([])
            continue
        if key == "options":
            options = row.column(int(value))[0]
            continue
        if key == "end":
            arguments = tuple(open_calls.pop())
            rebuilt = call(value, [argument.expression for argument in arguments], options)
            node, options = FunctionCall(rebuilt, value, arguments, options), None
        elif key == "literal":
            scalar = row.column(int(value))[0]
            node = Constant(pc.scalar(scalar), scalar)
        elif key == "field_ref":
            node = Field(pc.field(value), (value,))
        elif key == "nested_field_ref":
            path = tuple(next(entries)[1] for _ in range(int(value)))
            node = Field(pc.field(*path), path)
        else:
            return None
        nodes.append(node)
        open_calls[-1].append(node)
    return nodes


def call(
    function: str, arguments: Sequence[pc.Expression], options: pa.StructScalar | None = None
) -> pc.Expression:
    if options is None:
        return pc.Expression._call(function, list(arguments))
    row = pa.record_batch([pa.repeat(options, 1)], names=[""])
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, row.schema) as writer:
        writer.write(row)
    return pc.Expression._call(
        function, list(arguments), pc.FunctionOptions.deserialize(sink.getvalue())
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _metadata_entries(schema: pa.Schema) -> list[tuple[str, str]]:
    """Read metadata through Arrow's C interface: `Schema.metadata` drops repeated keys."""
    capsule = schema.__arrow_c_schema__()
    # An ArrowSchema starts with three pointers: format, name and metadata.
    start = (ctypes.c_void_p * 3).from_address(_capsule_pointer(capsule, b"arrow_schema"))[2]
    assert start is not None
    (count,) = struct.unpack("i", ctypes.string_at(start, 4))
    position, texts = start + 4, []
    for _ in range(2 * count):
        (size,) = struct.unpack("i", ctypes.string_at(position, 4))
        texts.append(ctypes.string_at(position + 4, size).decode())
        position += 4 + size
    return list(zip(texts[::2], texts[1::2], strict=True))
