"""Predicates and expressions as the kernel takes them: `Expression` in scan.fbs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce

import pyarrow as pa

from lakehouse_offload import _native
from lakehouse_offload.model.columns import Column, Path
from lakehouse_offload.model.expression import (
    Apply,
    ColumnRef,
    Expression,
    LiteralValue,
    call,
    negation,
    struct_field,
)
from lakehouse_offload.model.predicate import (
    And,
    Compare,
    Holds,
    In,
    InBitmap,
    KeyIn,
    Matches,
    MayBeIn,
    Or,
    Passes,
    Predicate,
    StartsWith,
    Value,
)
from lakehouse_offload.model.values import is_bytes, to_array

_COMPARISONS = {"<": "Less", "<=": "LessOrEqual", ">": "Greater", ">=": "GreaterOrEqual"}

_Operand = tuple[int | _native.Expression, pa.DataType]
"""What a path stands for: the number of a column, or something computed; and its type."""
_Scope = Callable[[Path], _Operand]


def kernel_filter(
    predicate: Predicate, positions: Mapping[Path, int], types: Mapping[Path, pa.DataType]
) -> _native.Expression:
    """Each path that the predicate tests is a column of its own, at one of the `positions`."""
    return _predicate(predicate, lambda path: (positions[path], types[path]))


def kernel_expressions(
    expressions: Iterable[Expression], columns: Sequence[Column]
) -> list[_native.Expression]:
    """For a reduction, whose expressions read the scan's output `columns` and fields of those."""
    positions = {column.name: position for position, column in enumerate(columns)}

    def scope(path: Path) -> _Operand:
        position = positions[path[0]]
        whole: Expression = ColumnRef(columns[position].type, path[:1])
        if len(path) == 1:
            return position, whole.type
        return _operand(reduce(struct_field, path[1:], whole), scope)

    return [_computed(_operand(one, scope)) for one in expressions]


def _operand(expression: Expression, scope: _Scope) -> _Operand:
    kind = expression.type
    match expression:
        case ColumnRef(path=path):
            return scope(path)[0], kind
        case LiteralValue(value=value):
            return _native.Expression("Literal", values=ipc_bytes([to_array([value], kind)])), kind
        case Passes(predicate=predicate, paths=paths, arguments=arguments):
            operands = dict(zip(paths, (_operand(one, scope) for one in arguments), strict=True))
            return _predicate(predicate, operands.__getitem__), kind
    assert isinstance(expression, Apply)
    called = expression.function, pa.schema([("", kind)]).serialize().to_pybytes()
    inner = [_computed(_operand(one, scope)) for one in expression.arguments]
    return _native.Expression("Call", inner, call=called), kind


def _computed(operand: _Operand) -> _native.Expression:
    found, _ = operand
    return _native.Expression("Column", columns=[found]) if isinstance(found, int) else found


def _predicate(predicate: Predicate, scope: _Scope) -> _native.Expression:
    kind = type(predicate).__name__
    if isinstance(predicate, And | Or):
        return _native.Expression(kind, [_predicate(term, scope) for term in predicate.terms])
    if isinstance(predicate, InBitmap):
        value = ColumnRef(scope(predicate.path)[1], predicate.path)
        found = call("in_bitmap", pa.bool_(), value, predicate.first, predicate.bits)
        predicate = Holds(found, predicate.negated)
    if isinstance(predicate, Holds):
        condition = predicate.expression
        return _computed(_operand(negation(condition) if predicate.negated else condition, scope))
    paths = predicate.paths if isinstance(predicate, KeyIn) else (predicate.path,)
    operands = [scope(path) for path in paths]
    if isinstance(predicate, Compare):
        kind = _COMPARISONS[predicate.operator]
    values = None if kind == "IsNull" else ipc_bytes(_literals(predicate, operands[0][1]))
    columns = [found for found, _ in operands if isinstance(found, int)]
    if len(columns) == len(operands):
        return _native.Expression(kind, negated=predicate.negated, columns=columns, values=values)
    arguments = [_computed(operand) for operand in operands]
    return _native.Expression(kind, arguments, negated=predicate.negated, values=values)


def _literals(test: Predicate, operand_type: pa.DataType) -> list[pa.Array]:
    literals: Sequence[Value] = ()
    match test:
        case KeyIn(keys=keys):
            return [column.combine_chunks() for column in keys.columns]
        case MayBeIn(bits=bits):
            return [pa.array([bits], pa.large_binary())]
        case In(values=literals):
            pass
        case Compare(value=only) | StartsWith(prefix=only) | Matches(pattern=only):
            literals = [only]
    return [to_array(literals, _literal_type(operand_type))]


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
