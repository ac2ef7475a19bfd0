"""`restripe`: rewrites a table's files so that each row group lies in one RADOS object."""

import logging
import os
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from lakehouse_offload.errors import (
    ConflictError,
    InvalidInputError,
    OffloadError,
    OffloadWarning,
    UnsupportedError,
)
from lakehouse_offload.formats.tables import operations_of
from lakehouse_offload.maintenance.arguments import (
    ColumnNames,
    SortOrder,
    bloom_paths,
    require_duration,
    sort_keys,
)
from lakehouse_offload.maintenance.plan import (
    Goal,
    RewritePlan,
    plan_restripe,
    selected_tasks,
    small_file_bytes,
)
from lakehouse_offload.maintenance.rewrite import Rewrite, Rewritten
from lakehouse_offload.model.source import FileTask
from lakehouse_offload.placement.extent import COPY_REMEDY
from lakehouse_offload.writing.change import commit_attempts
from lakehouse_offload.writing.kept_layout import PROPERTY, KeptLayout
from lakehouse_offload.writing.runs import Run
from lakehouse_offload.writing.table import TableWriter

Progress = Callable[[int, int], None]
"""Called from any thread with the rows done so far, and the rows to do in all."""

DEFAULT_SETTLE = timedelta(minutes=10)
_MOST_CONFLICTS = 4
_DEFAULT_WORKERS = 4
_COMMIT_BYTES = 4 << 30

_log = logging.getLogger(__name__)


@dataclass
class RestripeReport:
    """What a restripe committed. A dry run gives what it would read, and writes nothing."""

    table: str
    files_rewritten: int = 0
    bytes_rewritten: int = 0
    files_written: int = 0
    bytes_written: int = 0
    files_skipped: int = 0
    """Files that were already as they should be."""
    files_refused: dict[str, int] = field(default_factory=dict)
    """How many files cannot be rewritten, by reason."""
    commits: int = 0
    files_postponed: int = 0
    """Files of Delta partitions that another engine is merging into."""


def restripe(
    table: Any,
    sort_by: SortOrder = None,
    *,
    where: Any = None,
    bloom_filters: ColumnNames = None,
    dry_run: bool = False,
    workers: int | None = None,
    commit_bytes: int = _COMMIT_BYTES,
    progress: Progress | None = None,
    settle: timedelta = DEFAULT_SETTLE,
) -> RestripeReport:
    """Rewrite the latest snapshot of an Iceberg or Delta table, and move `table` to the result.

    Rows do not change. Small files are merged and deletes applied; aligned files are skipped.
    The table keeps `sort_by` and `bloom_filters` for later writes, until given an empty list.

    Args:
        table: a pyiceberg `Table` or a `deltalake.DeltaTable`, ours or plain.
        sort_by: columns to sort each partition by, such as `["day", "id desc"]`.
        where: a filter as the table's scans take it. Only files that may match are rewritten.
        bloom_filters: columns that get a Bloom filter in each row group.
        dry_run: only report what would be rewritten.
        workers: how many files are written at once.
        commit_bytes: commit whenever this much has been rewritten.
        progress: called with the rows done and the rows to do.
        settle: leave a Delta partition alone for this long after another engine's MERGE.
    """
    job = Restripe(table, sort_by, where, bloom_filters, workers, commit_bytes, progress, settle)
    report = job.dry_run() if dry_run else job.run()
    if report.files_refused:
        warnings.warn(_refusal(report.table, report.files_refused), OffloadWarning, stacklevel=2)
    return report


@dataclass
class Restripe:
    """Plans and rewrites, and does so again after a conflict or to merge what came out small."""

    table: Any
    sort_by: SortOrder = None
    where: Any = None
    bloom_filters: ColumnNames = None
    workers: int | None = None
    commit_bytes: int = _COMMIT_BYTES
    progress: Progress | None = None
    settle: timedelta = DEFAULT_SETTLE
    spared: Collection[str] = ()
    """The locations of files that are not to be looked at."""
    _own_files: dict[str, int] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        for name, value in (("workers", self.workers), ("commit_bytes", self.commit_bytes)):
            if value is not None and value < 1:
                raise InvalidInputError(f"{name} is {value}; use 1 or more")
        require_duration("settle", self.settle)
        self._operations = operations_of(self.table)
        self._workers = self.workers or min(_DEFAULT_WORKERS, os.cpu_count() or 1)

    def dry_run(self) -> RestripeReport:
        plan = self._plan()
        report = _first_report(plan)
        inputs = [file for job in plan.jobs for file in job.inputs]
        report.files_rewritten = len(inputs)
        report.bytes_rewritten = sum(file.size_bytes for file in inputs)
        return report

    def run(self, writer: TableWriter | None = None) -> RestripeReport:
        """With a `writer` to start from, the table's handle is not moved unless files are."""
        plan = self._plan(writer)
        report = _first_report(plan)
        if writer and not plan.jobs:
            return report
        try:
            if self._keep_layout(plan):
                plan = self._plan()
            if plan.jobs:
                with Run(plan.writer) as run:
                    self._make_passes(run, plan, report)
        except BaseException:
            with suppress(OffloadError):
                self._operations.refresh()
            raise
        self._operations.refresh()
        return report

    def _make_passes(self, run: Run, plan: RewritePlan, report: RestripeReport) -> None:
        meter = _Meter(self.progress)
        conflicts = 0
        while plan.jobs:
            meter.expect(sum(file.row_count for job in plan.jobs for file in job.inputs))
            _log.info("%s: rewriting %d groups of files", report.table, len(plan.jobs))
            rewrite = Rewrite(plan, run, meter.advance)
            rewrite.carry_out(self._workers, self.commit_bytes)
            committed = [done for group in rewrite.commits for done in group]
            report.commits += len(rewrite.commits)
            self._count(report, committed)
            conflicts += rewrite.conflict is not None
            if conflicts == _MOST_CONFLICTS:
                raise ConflictError(
                    f"{rewrite.conflict}, {conflicts} times over; {report.files_rewritten} "
                    "files were restriped; run it again when the table is quieter"
                )
            if not rewrite.conflict and not self._is_unfinished(plan, committed):
                return
            plan = self._plan()
            report.files_refused = dict(plan.refused)

    def _keep_layout(self, plan: RewritePlan) -> bool:
        """Record the caller's sort keys and Bloom columns in the table. Tell if they were new."""
        writer, goal = plan.writer, plan.goal
        for _ in commit_attempts(writer.source.name):
            kept = writer.kept_layout
            wanted = KeptLayout(
                kept.sort_keys if self.sort_by is None else tuple(goal.sort_keys),
                kept.bloom_paths if self.bloom_filters is None else goal.bloom_paths,
            )
            if wanted == kept:
                return writer is not plan.writer
            with suppress(ConflictError):
                writer.set_property(PROPERTY, wanted.to_text(writer.source.columns))
                break
            writer = self._operations.writer()
        return True

    def _plan(self, writer: TableWriter | None = None) -> RewritePlan:
        writer = writer or self._operations.writer()
        name = writer.source.name
        if reason := writer.refusal():
            remedy = COPY_REMEDY.format(table=name)
            raise UnsupportedError(f"cannot restripe {name}: {reason}; {remedy}")
        where = None
        if self.where is not None:
            where = self._operations.parse_filter(writer.source, self.where)
        tasks = [t for t in selected_tasks(writer, where) if t.location not in self.spared]
        plan = self._choose(writer, tasks)
        if plan.jobs and self.settle:
            busy = writer.busy_partitions(time.time() - self.settle.total_seconds())
            jobs, plan.jobs = plan.jobs, []
            for job in jobs:
                if job.partition in busy and all(self._may_wait(f.task) for f in job.inputs):
                    plan.files_postponed += len(job.inputs)
                else:
                    plan.jobs.append(job)
        return plan

    def _may_wait(self, task: FileTask) -> bool:
        return True

    def _is_unfinished(self, plan: RewritePlan, committed: list[Rewritten]) -> bool:
        """Tell whether some partition now has two small files."""
        limit = small_file_bytes(plan.writer)
        written = (new for done in committed for new in done.files)
        small = plan.small_files_left + Counter(
            new.partition for new in written if new.file.size_bytes < limit
        )
        return not plan.goal.sort_keys and any(count > 1 for count in small.values())

    def _choose(self, writer: TableWriter, tasks: Sequence[FileTask]) -> RewritePlan:
        columns = writer.source.columns
        goal = Goal(sort_keys(columns, self.sort_by), bloom_paths(columns, self.bloom_filters))
        if not goal.sort_keys:
            # Where storage cuts our files on another grid, each pass would redo the last one's.
            small = small_file_bytes(writer)
            tasks = [t for t in tasks if self._own_files.get(t.location, 0) < small]
        return plan_restripe(writer, tasks, goal, self._workers)

    def _count(self, report: RestripeReport, committed: list[Rewritten]) -> None:
        """Files that one pass wrote and the next merged count as neither read nor written."""
        for done in committed:
            for file in done.job.inputs:
                if self._own_files.pop(file.task.location, None) is None:
                    report.files_rewritten += 1
                    report.bytes_rewritten += file.size_bytes
            self._own_files |= {new.file.location: new.file.size_bytes for new in done.files}
        report.files_written = len(self._own_files)
        report.bytes_written = sum(self._own_files.values())


class _Meter:
    def __init__(self, progress: Progress | None) -> None:
        self._progress = progress
        self._lock = threading.Lock()
        self._done = self._total = 0

    def expect(self, rows: int) -> None:
        self._total = self._done + rows
        self.advance(0)

    def advance(self, rows: int) -> None:
        with self._lock:
            self._done += rows
            if self._progress:
                self._progress(self._done, self._total)


def _first_report(plan: RewritePlan) -> RestripeReport:
    name = plan.writer.source.name
    if plan.refused and not plan.jobs and not (plan.files_left or plan.files_postponed):
        raise UnsupportedError(_refusal(name, plan.refused))
    report = RestripeReport(name, files_skipped=plan.files_left, files_refused=dict(plan.refused))
    report.files_postponed = plan.files_postponed
    return report


def _refusal(name: str, refused: dict[str, int]) -> str:
    reasons = "; ".join(f"{reason} ({count:,})" for reason, count in refused.items())
    return f"cannot restripe some files of {name}: {reasons}; {COPY_REMEDY.format(table=name)}"
