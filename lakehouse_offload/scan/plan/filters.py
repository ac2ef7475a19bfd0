"""Predicates as the kernel takes them: `Filter` in scan.fbs."""

from collections.abc import Mapping, Sequence

import pyarrow as pa

from lakehouse_offload import _native
from lakehouse_offload.model.columns import Path
from lakehouse_offload.model.predicate import (
    And,
    Compare,
    In,
    IsNull,
    KeyIn,
    Matches,
    MayBeIn,
    Or,
    Predicate,
    StartsWith,
    Value,
)
from lakehouse_offload.model.values import is_bytes, to_array

_COMPARISONS = {"<": "Less", "<=": "LessOrEqual", ">": "Greater", ">=": "GreaterOrEqual"}


def kernel_filter(
    predicate: Predicate, positions: Mapping[Path, int], types: Mapping[Path, pa.DataType]
) -> _native.Filter:
    kind = type(predicate).__name__
    if isinstance(predicate, And | Or):
        return _native.Filter(
            kind, terms=[kernel_filter(term, positions, types) for term in predicate.terms]
        )
    if isinstance(predicate, KeyIn):
        paths = predicate.paths
        values = ipc_bytes([column.combine_chunks() for column in predicate.keys.columns])
    elif isinstance(predicate, MayBeIn):
        paths, values = (
            (predicate.path,),
            ipc_bytes([pa.array([predicate.bits], pa.large_binary())]),
        )
    else:
        paths = (predicate.path,)
        literals: Sequence[Value] = ()
        match predicate:
            case Compare(operator=operator, value=value):
                kind, literals = _COMPARISONS[operator], [value]
            case In(values=literals):
                pass
            case StartsWith(prefix=text) | Matches(pattern=text):
                literals = [text]
        literal_type = _literal_type(types[predicate.path])
        values = (
            b"" if isinstance(predicate, IsNull) else ipc_bytes([to_array(literals, literal_type)])
        )
    columns = [positions[path] for path in paths]
    return _native.Filter(kind, negated=predicate.negated, columns=columns, values=values)


def ipc_bytes(arrays: Sequence[pa.Array]) -> bytes:
    """Return an Arrow IPC stream of one batch."""
    batch = pa.record_batch(list(arrays), names=[""] * len(arrays))
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return bytes(sink.getvalue())


def _literal_type(column: pa.DataType) -> pa.DataType:
    if is_bytes(column):
        return pa.large_binary()
    # A column of the null type is never tested, but its filter must still be well-formed.
    return pa.float64() if pa.types.is_floating(column) or pa.types.is_null(column) else column
