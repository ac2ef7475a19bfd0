"""Splits a grouping in two: partial aggregates for storage, and the SQL that merges them."""

from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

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
from lakehouse_offload.model.columns import Column
from lakehouse_offload.scan.reduce.aggregation import Aggregation, Function, Measure, Step, StepKind

_OPERATORS: dict[str, StepKind] = {"+": "Add", "-": "Subtract", "*": "Multiply", "/": "Divide"}
_SYNONYMS = {"mean": "avg", "count_star": "count"}
_DOUBLE = SqlType("DOUBLE")
# Up to here, DuckDB turns a decimal into a double by one division.
_EXACT_IN_DOUBLE = 2**53
_MAX_STEPS = 256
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
        self._steps: dict[Step, int] = {}
        self._known_steps: dict[Expression, int] = {}
        self._measures: dict[Measure, int] = {}
        self._summed_steps: set[int] = set()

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
                grouping._column(field_at((key.name,), key.type))
            # Sums go first, since how an average is finished depends on them.
            for call in sorted(calls, key=lambda call: call["qname"]["path"][-1] != "sum"):
                grouping._add_call(call, reference, access.outputs)
        except _UnpushableError:
            return None
        if not (grouping.keys or calls):
            grouping._measure("Rows", 0, pa.int64())
        return grouping

    def reduction(self) -> Aggregation:
        return Aggregation(self.columns, len(self.keys), list(self._steps), list(self._measures))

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
            best = self._measure(function, self._operand(argument), _arrow_type(argument))
            return f"{name}({best})", kind
        if kind != _DOUBLE and not kind.range:
            raise _UnpushableError
        step = self._step(argument)
        if name == "sum":
            self._summed_steps.add(step)
            return self._sum(step, kind)
        # DuckDB rounds an average in one of two ways, and these are the cases of each.
        count = self._count(argument)
        if kind == _DOUBLE or not self.keys or step in self._summed_steps:
            return f"{self._sum(step, kind)[0]}::DOUBLE / {count}::DOUBLE", _DOUBLE
        total = self._sum(step, SqlType("HUGEINT"))[0]
        state = f"{{'count': {count}::UBIGINT, 'value': {total}}}"
        average = f"finalize(to_aggregate_state({state}, 'avg', ['{kind}']))"
        return f"CASE WHEN {count} > 0 THEN {average} END", _DOUBLE

    def _sum(self, step: int, kind: SqlType) -> tuple[str, SqlType]:
        if kind == _DOUBLE:
            return f"sum({self._measure('Sum', step, pa.float64())})", kind
        if kind.name == "DECIMAL":
            scaled = self._measure("Sum", step, _SUM, seen_as=pa.decimal128(38, kind.scale))
            return f"sum({scaled})", SqlType("DECIMAL", 38, kind.scale)
        return f"sum({self._measure('Sum', step, _SUM)}::HUGEINT)", SqlType("HUGEINT")

    def _count(self, argument: Expression | None) -> str:
        if argument is None or (isinstance(argument, Constant) and argument.value is not None):
            return f"sum({self._measure('Rows', 0, pa.int64())})"
        return f"sum({self._measure('Count', self._operand(argument), pa.int64())})"

    def _measure(
        self, function: Function, step: int, kind: pa.DataType, seen_as: pa.DataType | None = None
    ) -> str:
        """Return the name under which the merging SQL finds a measure."""
        number = self._measures.setdefault(Measure(function, step, kind), len(self._measures))
        kind = kind if seen_as is None else seen_as
        for partial in self.partials:
            if (partial.measure, partial.field.type) == (number, kind):
                return str(partial.field.name)
        name = f"{PRIVATE_PREFIX}{len(self.partials)}"
        self.partials.append(Partial(pa.field(name, kind), number))
        return name

    def _operand(self, expression: Expression) -> int:
        """Return a step for what is only counted or compared, so that it may be of any type."""
        if isinstance(expression, Field):
            return self._add(Step("Column", "Stored", self._column(expression)))
        return self._step(expression)

    def _step(self, expression: Expression) -> int:
        if expression not in self._known_steps:
            self._known_steps[expression] = self._new_step(expression)
        return self._known_steps[expression]

    def _new_step(self, expression: Expression) -> int:
        kind = expression.type
        match expression:
            case Field():
                return self._typed("Column", kind, self._column(expression))
            case Constant(int() | float() as value):
                return self._constant(value, kind)
            case Call("OPERATOR_CAST", (inner,)) if not expression.options.get("try_cast"):
                return self._cast(self._step(inner), inner.type, kind)
            case Call("-", (inner,)) if inner.type == kind and kind.name[0] != "U":
                return self._typed("Multiply", kind, self._step(inner), self._constant(-1, kind))
            case Call(name, (left, right)) if name in _OPERATORS and _is_aligned(expression):
                return self._typed(_OPERATORS[name], kind, self._step(left), self._step(right))
        raise _UnpushableError

    def _cast(self, step: int, source: SqlType, target: SqlType) -> int:
        if target == _DOUBLE and source.range:
            # Other values overflow here, and DuckDB then runs the whole aggregate itself.
            limit = 2**63 - 1 if source.name in INTEGERS else _EXACT_IN_DOUBLE
            step = self._add(Step("Convert", "Integer", step, step, -limit, limit))
            step = self._typed("Convert", target, step, step)
            divisor = 10**source.scale
            return (
                self._typed("Divide", target, step, self._constant(divisor, target))
                if source.scale
                else step
            )
        if source.range and target.range and target.scale > source.scale:
            factor = self._constant(10 ** (target.scale - source.scale), target)
            return self._typed("Multiply", target, step, factor)
        is_exact = source.range and target.range and target.scale == source.scale
        if is_exact or (source.name, target) == ("FLOAT", _DOUBLE):
            return self._typed("Convert", target, step, step)
        raise _UnpushableError

    def _constant(self, value: float, kind: SqlType) -> int:
        if kind.range:
            return self._add(Step("Constant", "Integer", lowest=int(value), highest=int(value)))
        # Steps are told apart by equality, which cannot see the sign of a zero.
        if kind.name not in FLOATS or str(value) == "-0.0":
            raise _UnpushableError
        return self._add(Step("Constant", "Double", real=float(value)))

    def _typed(self, operation: StepKind, kind: SqlType, left: int, right: int = 0) -> int:
        if kind.range:
            return self._add(Step(operation, "Integer", left, right, *kind.range))
        if kind.name not in FLOATS:
            raise _UnpushableError
        return self._add(Step(operation, "Double" if kind == _DOUBLE else "Float", left, right))

    def _add(self, step: Step) -> int:
        if len(self._steps) >= _MAX_STEPS:
            raise _UnpushableError
        return self._steps.setdefault(step, len(self._steps))

    def _column(self, field: Field) -> int:
        if not is_reducible(field):
            raise _UnpushableError
        column = self._table_columns[field.path[0]]
        if column not in self.columns:
            self.columns.append(column)
        return self.columns.index(column)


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


def _arrow_type(expression: Expression) -> pa.DataType:
    kind = expression.type
    if isinstance(expression, Field):
        return expression.arrow_type
    if kind.name == "DECIMAL":
        return pa.decimal128(kind.width, kind.scale)
    if kind.name not in INTEGERS | FLOATS:
        raise _UnpushableError
    return (INTEGERS | FLOATS)[kind.name]
