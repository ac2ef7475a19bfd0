"""Splits a grouping in two: partial aggregates for storage, and the SQL that merges them."""

from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from lakehouse_offload.engines.duckdb.conditions import read_condition
from lakehouse_offload.engines.duckdb.database import Node
from lakehouse_offload.engines.duckdb.expressions import (
    FLOATS,
    INTEGERS,
    OTHER,
    Call,
    Constant,
    Expression,
    Field,
    SqlType,
    column_names,
    field_at,
    read,
    type_of,
)
from lakehouse_offload.engines.duckdb.plan import Access
from lakehouse_offload.engines.duckdb.syntax import PRIVATE_PREFIX, Reference
from lakehouse_offload.filters.truth import translate
from lakehouse_offload.model import expression as kernel
from lakehouse_offload.model.columns import Column
from lakehouse_offload.model.predicate import passes, paths_of
from lakehouse_offload.model.values import storage_type
from lakehouse_offload.scan.reduce.aggregation import Aggregation, Function, Measure

_OPERATORS = ("+", "-", "*", "/")
_SYNONYMS = {"mean": "avg", "count_star": "count"}
_DOUBLE = SqlType("DOUBLE")
# DuckDB's plans share expressions, which written out in full could be of any size.
_MAX_PARTS = 1024
_SUM = pa.decimal128(38, 0)


class _UnpushableError(Exception):
    pass


@dataclass(frozen=True)
class Partial:
    """A column that the merging SQL reads: one of the measures, under a name and a type."""

    field: pa.Field
    measure: int


class Grouping:
    """Storage groups by plain columns. DuckDB groups the result again, by what the query says."""

    def __init__(self, table_columns: Sequence[Column], key_names: set[str]) -> None:
        self._table_columns = {column.name: column for column in table_columns}
        self.keys = [column for column in table_columns if column.name in key_names]
        self.columns = list(self.keys)
        self.partials: list[Partial] = []
        self.merges: dict[int, str] = {}
        """The SQL that takes the place of each marked call."""
        self._keys: list[kernel.Expression] = []
        self._measures: dict[Measure, int] = {}
        self._summed: set[kernel.Expression] = set()
        self._part_count = 0

    @staticmethod
    def of(reference: Reference, access: Access, columns: Sequence[Column]) -> "Grouping | None":
        """Return None unless the access feeds its block's grouping, all of which can be split."""
        node = access.consumer
        if reference.block is None or node is None:
            return None
        if node["type"] == "LOGICAL_AGGREGATE_AND_GROUP_BY":
            keys, calls = [read(one, access.outputs) for one in node["groups"]], node["expressions"]
        elif node.get("distinct_type") == "DISTINCT" and not reference.calls:
            keys, calls = access.outputs, []
        else:
            return None
        grouping = Grouping(columns, column_names(keys))
        try:
            for key in grouping.keys:
                grouping._keys.append(grouping._translated(field_at((key.name,), key.type)))
            # Sums go first, since how an average is finished depends on them.
            for call in sorted(calls, key=lambda call: call["qname"]["path"][-1] != "sum"):
                grouping._add_call(call, reference, access.outputs)
        except _UnpushableError:
            return None
        if not (grouping.keys or calls):
            grouping._measure("Rows", None, pa.int64())
        return grouping

    def reduction(self) -> Aggregation:
        return Aggregation(self.columns, self._keys, list(self._measures))

    def _add_call(self, node: Node, reference: Reference, inputs: Sequence[Expression]) -> None:
        match node["filter"] and read(node["filter"], inputs):
            case Call("COMPARE_GREATERTHAN", (Call("random"), Constant(float(number)))):
                mark = int(number)
            case _:
                raise _UnpushableError
        names = node["qname"]["path"][-1], reference.calls.get(mark, {}).get("function_name", "")
        name, written = (_SYNONYMS.get(name, str(name)) for name in names)
        arguments = [read(one, inputs) for one in node["children"]]
        if name != written or len(arguments) > 1:
            raise _UnpushableError
        merge, result = self._merge(name, arguments[0] if arguments else None)
        if result != type_of(node["return_type"]) or self.merges.setdefault(mark, merge) != merge:
            raise _UnpushableError

    def _merge(self, name: str, argument: Expression | None) -> tuple[str, SqlType]:
        if name == "count" or argument is None:
            return f"coalesce({self._count(argument)}, 0)::BIGINT", SqlType("BIGINT")
        kind = argument.type
        if name in ("min", "max"):
            function: Function = "Min" if name == "min" else "Max"
            if kind.name == "HUGEINT":
                raise _UnpushableError
            value = self._translated(argument)
            stored = argument.arrow_type if isinstance(argument, Field) else value.type
            best = self._measure(function, value, stored)
            return f"{name}({best})", kind
        if kind != _DOUBLE and not kind.range:
            raise _UnpushableError
        value = self._translated(argument)
        if name == "sum":
            self._summed.add(value)
            return self._sum(value, kind)
        # DuckDB rounds an average in one of two ways, and these are the cases of each.
        count = self._count(argument)
        if kind == _DOUBLE or not self.keys or value in self._summed:
            return f"{self._sum(value, kind)[0]}::DOUBLE / {count}::DOUBLE", _DOUBLE
        total = self._sum(value, SqlType("HUGEINT"))[0]
        state = f"{{'count': {count}::UBIGINT, 'value': {total}}}"
        average = f"finalize(to_aggregate_state({state}, 'avg', ['{kind}']))"
        return f"CASE WHEN {count} > 0 THEN {average} END", _DOUBLE

    def _sum(self, value: kernel.Expression, kind: SqlType) -> tuple[str, SqlType]:
        if kind == _DOUBLE:
            return f"sum({self._measure('Sum', value, pa.float64())})", kind
        if kind.name == "DECIMAL":
            scaled = self._measure("Sum", value, _SUM, seen_as=pa.decimal128(38, kind.scale))
            return f"sum({scaled})", SqlType("DECIMAL", 38, kind.scale)
        return f"sum({self._measure('Sum', value, _SUM)}::HUGEINT)", SqlType("HUGEINT")

    def _count(self, argument: Expression | None) -> str:
        if argument is None or (isinstance(argument, Constant) and argument.value is not None):
            return f"sum({self._measure('Rows', None, pa.int64())})"
        return f"sum({self._measure('Count', self._translated(argument), pa.int64())})"

    def _measure(
        self,
        function: Function,
        value: kernel.Expression | None,
        kind: pa.DataType,
        seen_as: pa.DataType | None = None,
    ) -> str:
        """Return the name under which the merging SQL finds a measure."""
        number = self._measures.setdefault(Measure(function, value, kind), len(self._measures))
        kind = kind if seen_as is None else seen_as
        for partial in self.partials:
            if (partial.measure, partial.field.type) == (number, kind):
                return str(partial.field.name)
        name = f"{PRIVATE_PREFIX}{len(self.partials)}"
        self.partials.append(Partial(pa.field(name, kind), number))
        return name

    def _translated(self, expression: Expression) -> kernel.Expression:
        """Where the result overflows, DuckDB runs the whole aggregate itself."""
        self._part_count += 1
        if self._part_count > _MAX_PARTS:
            raise _UnpushableError
        if isinstance(expression, Field) and is_reducible(expression):
            if (column := self._table_columns[expression.path[0]]) not in self.columns:
                self.columns.append(column)
            return kernel.ColumnRef(storage_type(column.type), expression.path)
        kind = _number_type(expression.type)
        match expression:
            case Constant(None):
                return kernel.LiteralValue(kind, None)
            case Call("CASE_EXPR", (*checks, otherwise)) if _are_of(
                expression.type, [*checks[1::2], otherwise]
            ):
                branches = zip(
                    map(self._condition, checks[::2]),
                    map(self._translated, checks[1::2]),
                    strict=True,
                )
                return kernel.case(list(branches), self._translated(otherwise))
            case Call("OPERATOR_COALESCE", arguments) if _are_of(expression.type, arguments):
                return kernel.coalesce(*map(self._translated, arguments))
            case Constant(int() | float() as value) if (
                isinstance(value, float) or abs(value) < 10**38
            ):
                return kernel.LiteralValue(kind, value)
            case Call("OPERATOR_CAST", (inner,)) if _is_exact_cast(expression):
                return kernel.cast(self._translated(inner), kind)
            case Call("-", (inner,)) if inner.type == expression.type and inner.type.name[0] != "U":
                return kernel.arithmetic(
                    "*", self._translated(inner), kernel.LiteralValue(kind, -1), kind
                )
            case Call(name, (left, right)) if name in _OPERATORS and _is_aligned(expression):
                return kernel.arithmetic(
                    name, self._translated(left), self._translated(right), kind
                )
        raise _UnpushableError

    def _condition(self, condition: Expression) -> kernel.Expression:
        """Return what is true in just the rows in which the condition is."""
        truth = translate(condition, read_condition)
        if not truth.exact:
            raise _UnpushableError
        columns = {path: self._table_columns[path[0]] for path in paths_of(truth.true)}
        fields = {path: field_at(path, column.type) for path, column in columns.items()}
        return passes(truth.true, {path: self._translated(one) for path, one in fields.items()})


def is_reducible(expression: Expression) -> bool:
    """Tell whether this is a top-level column that storage can group and sort by."""
    return (
        isinstance(expression, Field)
        and len(expression.path) == 1
        and expression.type != OTHER
        and not pa.types.is_dictionary(expression.arrow_type)
    )


def _is_aligned(call: Call) -> bool:
    """Tell whether an operator is plain arithmetic on unscaled values."""
    kind, (left, right) = call.type, (one.type for one in call.arguments)
    if kind.name in FLOATS:
        return kind == left == right
    if call.name == "/" or not (kind.range and left.range and right.range):
        return False
    if call.name == "*":
        return kind.scale == left.scale + right.scale
    return kind.scale == left.scale == right.scale


def _are_of(kind: SqlType, expressions: Sequence[Expression]) -> bool:
    return all(expression.type == kind for expression in expressions)


def _is_exact_cast(call: Call) -> bool:
    source, target = call.arguments[0].type, call.type
    if call.options.get("try_cast"):
        return False
    if target == _DOUBLE:
        return bool(source.range) or source.name == "FLOAT"
    return bool(source.range and target.range) and target.scale >= source.scale


def _number_type(kind: SqlType) -> pa.DataType:
    if kind.name == "DECIMAL":
        return pa.decimal128(kind.width, kind.scale)
    if kind.name == "HUGEINT":
        return _SUM
    if kind.name not in INTEGERS | FLOATS:
        raise _UnpushableError
    return (INTEGERS | FLOATS)[kind.name]
