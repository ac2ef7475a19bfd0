"""Runs one query: has DuckDB plan it, sets up a read for each table in it, and runs it on those."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass

import pyarrow as pa

from lakehouse_offload.engines.duckdb.database import Database, UnrecognisedError, reused_database
from lakehouse_offload.engines.duckdb.join_filters import JoinFilters
from lakehouse_offload.engines.duckdb.plan import QueryPlan
from lakehouse_offload.engines.duckdb.reads import TableRead
from lakehouse_offload.engines.duckdb.streams import Stream
from lakehouse_offload.engines.duckdb.syntax import Syntax
from lakehouse_offload.engines.duckdb.tables import Table
from lakehouse_offload.errors import OffloadError, OutOfRangeError
from lakehouse_offload.model.predicate import any_of
from lakehouse_offload.model.source import pinned


@dataclass(frozen=True)
class Outcome:
    rows: pa.Table
    reads: list[TableRead]
    obstacle: str = ""
    """Why DuckDB ran the query as it was written, if it did."""


@dataclass
class Query:
    text: str
    tables: Mapping[str, Table]
    only_explain: bool = False
    """Read no rows. The outcome's rows are then DuckDB's account of its own part."""
    join_filters: bool = True

    def __post_init__(self) -> None:
        self._reads: list[TableRead] = []
        self._prefix = "EXPLAIN " if self.only_explain else ""

    def run(self) -> Outcome:
        try:
            try:
                return self._run_in_parts(may_group=True)
            except OutOfRangeError:
                if not any(read.grouping for read in self._reads):
                    raise
                # Whether that is an error, and in what words, is for DuckDB to say.
                return self._run_in_parts(may_group=False)
        except UnrecognisedError as obstacle:
            return self._run_as_written(str(obstacle))

    def _run_in_parts(self, may_group: bool) -> Outcome:
        with reused_database() as database, ExitStack() as cleanup:
            try:
                syntax = Syntax(database, self.text, self.tables)
                stand_ins = {name: database.stand_in(t.schema) for name, t in syntax.tables.items()}
                cleanup.enter_context(database.transaction())
                reads, plan = self._plan(database, syntax, stand_ins, may_group)
                text = syntax.rewritten(
                    {r.reference: r.grouping.merges for r in reads.values() if r.grouping}
                )
            except RecursionError:
                raise UnrecognisedError("it nests too deeply") from None
            self._reads = list(reads.values())
            self._pin(syntax.tables)
            if self.join_filters:
                JoinFilters(reads, plan.joins).apply(only_predict=self.only_explain)
            streams = {read.reference.stream_name: Stream(read) for read in self._reads}
            for stream in streams.values():
                cleanup.callback(stream.close)
            try:
                return Outcome(database.run_rewritten(self._prefix + text, streams), self._reads)
            except OffloadError as error:
                failures = (stream.failure for stream in streams.values() if stream.failure)
                failure = next(failures, error)
            raise failure

    def _plan(
        self, database: Database, syntax: Syntax, stand_ins: Mapping[str, str], may_group: bool
    ) -> tuple[dict[int, TableRead], QueryPlan]:
        schemas = {one.mark: syntax.tables[one.table].schema for one in syntax.references}
        plan = QueryPlan(database.plan(syntax.marked(stand_ins)), schemas, database.time_zone)
        reads = {}
        for reference in syntax.references:
            accesses = [access for access in plan.accesses if access.mark == reference.mark]
            table = syntax.tables[reference.table]
            reads[reference.mark] = TableRead(reference, table, accesses, may_group)
        return reads, plan

    def _pin(self, names: Iterable[str]) -> None:
        """Make all reads of a table see the same pending rows."""
        for name in names:
            if source := self.tables[name].source:
                reads = [read for read in self._reads if read.reference.table == name]
                columns = {column.name for read in reads for column in read.columns}
                source = pinned(source, any_of(read.predicate for read in reads), columns)
                for read in reads:
                    read.source = source

    def _run_as_written(self, obstacle: str) -> Outcome:
        database = Database()
        try:
            datasets = {name: table.dataset for name, table in self.tables.items()}
            return Outcome(
                database.run_as_written(self._prefix + self.text, datasets), [], obstacle
            )
        finally:
            database.close()
