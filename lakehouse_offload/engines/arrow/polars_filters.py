"""Restores Polars' meaning to the comparisons that it pushes to a Dataset.

Polars orders NaN above all numbers and equal to itself, yet it pushes pyarrow's plain comparisons,
which NaN fails, and does not check the rows again.
"""

import pyarrow as pa
import pyarrow.compute as pc

from lakehouse_offload.engines.arrow.expression_tree import (
    Call,
    Constant,
    Field,
    Node,
    call,
    nodes_of,
)
from lakehouse_offload.engines.arrow.filters import COMPARISONS
from lakehouse_offload.filters.operands import MIRRORED, Comparison
from lakehouse_offload.model.columns import columns_by_name, find_column


def with_nan_last(expression: pc.Expression, schema: pa.Schema) -> pc.Expression:
    """Return the expression that pyarrow evaluates as Polars would evaluate the given one."""
    nodes = nodes_of(expression)
    if nodes is None:
        return expression
    columns = columns_by_name(schema)
    rewritten: dict[Node, pc.Expression] = {}
    floating: set[Node] = set()
    for node in nodes:
        rewritten[node] = node.expression
        if isinstance(node, Field):
            if pa.types.is_floating(find_column(columns, node.path).type):
                floating.add(node)
        elif isinstance(node, Constant):
            if pa.types.is_floating(node.value.type):
                floating.add(node)
        else:
            plain = call(node.function, [rewritten[term] for term in node.arguments], node.options)
            if node.function in COMPARISONS and floating.intersection(node.arguments):
                plain = _compared(node, plain)
            rewritten[node] = plain
    return rewritten[nodes[-1]]


def _compared(node: Call, plain: pc.Expression) -> pc.Expression:
    left, right = node.arguments
    operator: Comparison = COMPARISONS[node.function]
    if isinstance(left, Constant):
        left, operator, right = right, MIRRORED[operator], left
    left_is_nan = left.expression.is_nan()
    if isinstance(right, Constant):
        if not right.value.is_valid:
            return plain
        if right.value.as_py() == right.value.as_py():
            return plain | left_is_nan if ">" in operator else plain
        right_is_nan = pc.scalar(True)
    else:
        right_is_nan = right.expression.is_nan()
    # Where either side is NaN, being NaN is the only thing to compare.
    by_nan = {
        "=": left_is_nan & right_is_nan,
        "!=": ~left_is_nan | ~right_is_nan,
        "<": ~left_is_nan & right_is_nan,
        "<=": ~left_is_nan | right_is_nan,
        ">": left_is_nan & ~right_is_nan,
        ">=": left_is_nan | ~right_is_nan,
    }[operator]
    known = left.expression.is_valid() & right.expression.is_valid()
    chosen = call("if_else", [left_is_nan | right_is_nan, by_nan, plain])
    return call("if_else", [known, chosen, pc.scalar(pa.scalar(None, pa.bool_()))])
