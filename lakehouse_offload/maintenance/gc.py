"""`gc`: finds, and on request removes, what this package left behind and nothing needs."""

import posixpath
import time
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from typing import Any

from lakehouse_offload.errors import UnreadableError
from lakehouse_offload.formats.tables import live_operations_of, operations_of
from lakehouse_offload.maintenance.arguments import require_duration
from lakehouse_offload.maintenance.plan import FOOTERS_AT_ONCE
from lakehouse_offload.placement.copies import Claim, CopyStore, copy_key
from lakehouse_offload.rows.set_aside import described, set_aside_of, unclaimed_in
from lakehouse_offload.rowstore.objects import RowObjects
from lakehouse_offload.settings import Settings
from lakehouse_offload.storage.files import StoredFile
from lakehouse_offload.writing.runs import RecordedRun, recorded_runs, step_of
from lakehouse_offload.writing.table import TableWriter

DEFAULT_GRACE = timedelta(days=1)


@dataclass(frozen=True)
class Leftover:
    kind: str
    """One of: file, upload, run record, copy, row objects."""
    location: str
    size_bytes: int
    is_kept: bool = False
    """True for row objects, which only `discard_rows` removes."""


@dataclass
class GcReport:
    table: str
    deleted: bool
    leftovers: list[Leftover] = field(default_factory=list)
    runs_spared: int = 0
    """Restripes that are running, or stopped within the grace period."""


Removal = tuple[Leftover, Callable[[], object]]
Opener = Callable[[str], StoredFile]


def gc(table: Any, *, delete: bool = False, grace: timedelta = DEFAULT_GRACE) -> GcReport:
    """List the table's leftovers that are older than `grace`, and with `delete` remove them.

    Leftovers are the files and open uploads of restripes that stopped before committing them,
    and copies that no retained snapshot needs. A file that was ever committed is not one. Row
    objects that no table of the same catalog or folder has are listed too, but never removed:
    their table may only have moved, or be hidden from the caller.

    A dataset or a table from a metadata file cannot tell what later commits need. Its leftovers
    are only the copies of files that have changed or are gone.
    """
    require_duration("grace", grace)
    cutoff = time.time() - grace.total_seconds()
    if not operations_of(table).has_commits:
        source = operations_of(table).source()
        stale = stale_copies(source.root, source.open, source.settings, cutoff, delete)
        return GcReport(source.name, delete, stale)
    operations = live_operations_of(table)
    earlier = operations.writer()
    runs = list(recorded_runs(earlier))
    stopped = {run.id: run for run in runs if not run.running and run.last_seen <= cutoff}
    settings = earlier.source.settings
    copies = CopyStore(settings) if settings.pool else None
    root = earlier.source.root
    claims = _claims_before(copies, root, cutoff) if copies else []
    report = GcReport(earlier.source.name, delete, runs_spared=len(runs) - len(stopped))
    rows = [*unclaimed_in(operations.catalog(), settings), *set_aside_of(operations)]
    report.leftovers += kept_rows(rows, cutoff)
    if not stopped and not claims:
        return report
    # Loaded after those runs stopped and those copies began, it shows all that they can need.
    writer = operations.writer()
    referenced = writer.referenced_names()
    removals = list(_left_by_runs(writer, stopped, referenced)) if stopped else []
    if copies:
        removals += _unneeded_copies(root, writer.source.open, copies, claims, referenced)
    report.leftovers += _carried_out(removals, delete)
    return report


def stale_copies(
    root: str, open_file: Opener, settings: Settings, cutoff: float, delete: bool
) -> list[Leftover]:
    """Return the copies made for the location `root` whose files have changed or are gone."""
    if settings.pool is None:
        return []
    copies = CopyStore(settings)
    claims = _claims_before(copies, root, cutoff)
    return _carried_out(list(_unneeded_copies(root, open_file, copies, claims, None)), delete)


def kept_rows(found: Iterable[RowObjects], cutoff: float) -> list[Leftover]:
    by_id = {rows.id: rows for rows in map(described, found) if rows.written_at <= cutoff}
    return [
        Leftover("row objects", f"{rows.table} ({rows.id})", rows.size_bytes, is_kept=True)
        for rows in by_id.values()
    ]


def _carried_out(removals: Sequence[Removal], delete: bool) -> list[Leftover]:
    if delete:
        for _, remove in removals:
            remove()
    return [leftover for leftover, _ in removals]


def _claims_before(copies: CopyStore, root: str, cutoff: float) -> list[Claim]:
    return [claim for claim in copies.claims(root) if claim.claimed_at <= cutoff]


def _unneeded_copies(
    root: str,
    open_file: Opener,
    copies: CopyStore,
    claims: Sequence[Claim],
    referenced: Set[str] | None,
) -> Iterator[Removal]:
    """Releasing a copy removes it unless another table has claimed it too."""

    def is_needed(claim: Claim) -> bool:
        if referenced is not None and posixpath.basename(claim.location) not in referenced:
            return False
        try:
            return copy_key(open_file(claim.location)) == claim.key
        except UnreadableError as error:
            return not isinstance(error.__cause__, FileNotFoundError)

    with ThreadPoolExecutor(FOOTERS_AT_ONCE) as pool:
        for claim, needed in zip(claims, pool.map(is_needed, claims), strict=True):
            if not needed:
                leftover = Leftover("copy", claim.location, sum(copies.part_sizes(claim.key)))
                yield leftover, partial(copies.release, root, claim.key)


def _left_by_runs(
    writer: TableWriter, runs: dict[str, RecordedRun], referenced: Set[str]
) -> Iterator[Removal]:
    store = writer.store

    def is_left(location: str) -> bool:
        run_id, step = step_of(location) or ("", 0)
        return (
            run_id in runs
            and step not in runs[run_id].committed_steps
            and posixpath.basename(location) not in referenced
        )

    for folder in writer.folders():
        for upload in store.list_uploads(folder):
            if is_left(upload.location):
                yield Leftover("upload", upload.location, 0), partial(store.abort_upload, upload)
        for file in store.list_files(folder):
            if is_left(file.location):
                yield (
                    Leftover("file", file.location, file.size),
                    partial(store.delete, file.location),
                )
    # Records go last: without one, a run's files could not be told from anyone else's.
    for run in runs.values():
        for location in run.locations:
            yield Leftover("run record", location, 0), partial(store.delete, location)
