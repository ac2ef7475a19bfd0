"""Computed columns: the values of expressions, in place of the columns that they are made from."""

from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from lakehouse_offload import _native
from lakehouse_offload.model.columns import Column
from lakehouse_offload.model.expression import Expression
from lakehouse_offload.scan.plan.filters import kernel_expressions
from lakehouse_offload.scan.reduce.reduction import Reduction


@dataclass
class Computation(Reduction):
    """It has a row for each matching row of `columns`, in their order."""

    columns: Sequence[Column]
    names: Sequence[str]
    expressions: Sequence[Expression]

    def __post_init__(self) -> None:
        self.schema = pa.schema(
            zip(self.names, (one.type for one in self.expressions), strict=True)
        )
        self.kernel = _native.Reduction.compute(
            kernel_expressions(self.expressions, self.columns), self.schema.serialize().to_pybytes()
        )
