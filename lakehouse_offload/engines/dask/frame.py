"""A portable scan as a Dask DataFrame, which takes in the selections that follow it.

This module and `filters.py` alone touch Dask's expression classes, which are not public.
"""

import uuid
from functools import cached_property
from typing import Any, ClassVar

import dask.dataframe as dd
import pandas as pd
import pyarrow as pa
from dask.dataframe.dask_expr import _expr as nodes
from dask.dataframe.dask_expr._collection import new_collection
from dask.dataframe.dask_expr._reductions import Len
from dask.dataframe.dask_expr.io.io import BlockwiseIO
from dask.task_spec import Task

from lakehouse_offload.engines.dask.filters import necessary_predicate
from lakehouse_offload.engines.portable import PortableScan, WorkerTask
from lakehouse_offload.model.predicate import TRUE, Predicate, all_of, conjuncts


def dask_frame(scan: PortableScan) -> dd.DataFrame:
    frame: dd.DataFrame = new_collection(ReadOffloaded(_Parts(scan), list(scan.names)))
    return frame


class _Parts:
    """What all the rewritten forms of one read share."""

    def __init__(self, scan: PortableScan) -> None:
        self.parts = scan.parts()
        self.testable = scan.testable
        self.empty = _to_pandas(scan.output_schema.empty_table())
        self._name = scan.table_name
        self._token = uuid.uuid4().hex

    def __dask_tokenize__(self) -> str:
        return self._token

    def __repr__(self) -> str:
        return self._name


class ReadOffloaded(nodes.PartitionsFiltered, BlockwiseIO):  # type: ignore[misc]
    """Leaves out rows that the filter above it would drop. That filter stays, and decides."""

    _parameters: ClassVar = ["planned", "columns", "predicate", "_partitions"]
    _defaults: ClassVar = {"predicate": TRUE, "_partitions": None}
    _absorb_projections = True

    @property
    def columns(self) -> list[str]:
        return list(self.operand("columns"))

    @cached_property
    def _meta(self) -> pd.DataFrame:
        return self.planned.empty[self.columns]

    def _divisions(self) -> tuple[None, ...]:
        return (None,) * (len(self.planned.parts) + 1)

    def _filtered_task(self, name: Any, index: int) -> Task:
        task = self.planned.parts[index].task(self.predicate, self.columns)
        return Task(name, _read, task, _data_producer=True)

    def _filter_passthrough_available(self, parent: Any, dependents: Any) -> bool:
        return self._untested(parent, dependents) != TRUE

    def _simplify_up(self, parent: Any, dependents: Any) -> Any:
        if isinstance(parent, nodes.Filter) and (new := self._untested(parent, dependents)) != TRUE:
            narrowed = self.substitute_parameters({"predicate": all_of([self.predicate, new])})
            return parent.substitute(self, narrowed)
        if isinstance(parent, Len) and self.columns:
            return Len(self.substitute_parameters({"columns": []}))
        if isinstance(parent, nodes.Index):
            needed = nodes.determine_column_projection(self, parent, dependents)
            needed = needed if isinstance(needed, list) else [needed]
            kept = [name for name in self.columns if name in needed]
            return nodes.Index(self.substitute_parameters({"columns": kept}))
        return super()._simplify_up(parent, dependents)

    def _untested(self, parent: Any, dependents: Any) -> Predicate:
        """Return what storage could test of a filter, and does not yet."""
        # Leaving rows out renumbers the index, on which other users of this read may align.
        if parent.frame._name != self._name or not nodes.is_filter_pushdown_available(
            self, parent, dependents, allow_reduction=False
        ):
            return TRUE
        wanted = necessary_predicate(self.planned.testable, self, parent.predicate)
        known = conjuncts(self.predicate)
        # Merging may absorb a term, so what counts is whether the whole changes.
        merged = conjuncts(all_of([*known, *(t for t in conjuncts(wanted) if t not in known)]))
        return all_of(term for term in merged if term not in known)


def _read(task: WorkerTask) -> pd.DataFrame:
    if not task.names:
        return pd.DataFrame(index=pd.RangeIndex(task.count()))
    return _to_pandas(task.to_table())


def _to_pandas(rows: pa.Table) -> pd.DataFrame:
    return rows.to_pandas(types_mapper=_dtype, date_as_object=False, ignore_metadata=True)


def _dtype(kind: pa.DataType) -> Any:
    """Choose dtypes that do not depend on whether a partition holds a null."""
    types = pa.types
    if types.is_integer(kind):
        prefix = "UInt" if types.is_unsigned_integer(kind) else "Int"
        return pd.api.types.pandas_dtype(f"{prefix}{kind.bit_width}")
    if types.is_boolean(kind):
        return pd.BooleanDtype()
    if types.is_decimal(kind) or types.is_dictionary(kind):
        return pd.ArrowDtype(kind)
    return None
