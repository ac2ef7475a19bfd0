"""Which snapshots, branches and tags of an Iceberg table stay.

The rules are those of Iceberg's Java library, but for one: a snapshot's age counts from when
another took its place. Until then readers and writers were still starting from it.
"""

from itertools import pairwise

from pyiceberg.table import TableProperties
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.table.refs import MAIN_BRANCH, SnapshotRefType

from lakehouse_offload.formats.expiry import Retention
from lakehouse_offload.writing.files import number_setting

_MAX_REF_AGE = "history.expire.max-ref-age-ms"


def expired(metadata: TableMetadata, retention: Retention) -> tuple[list[int], list[str]]:
    """Return the ids of the snapshots to drop, and the names of the branches and tags."""
    properties, now_ms = metadata.properties, retention.now_ms
    age_ms = retention.age_ms
    if age_ms is None:
        age_ms = number_setting(properties, TableProperties.MAX_SNAPSHOT_AGE_MS, lowest=0)
    if age_ms is None:
        age_ms = TableProperties.MAX_SNAPSHOT_AGE_MS_DEFAULT
    fewest = number_setting(properties, TableProperties.MIN_SNAPSHOTS_TO_KEEP) or 1
    by_id = {snapshot.snapshot_id: snapshot for snapshot in metadata.snapshots}
    kept, refs = {metadata.current_snapshot_id}, []
    on_branches: set[int] = set()
    for name, ref in metadata.refs.items():
        if (snapshot := by_id.get(ref.snapshot_id)) is None:
            continue
        ref_age_ms = ref.max_ref_age_ms or number_setting(properties, _MAX_REF_AGE)
        if name != MAIN_BRANCH and ref_age_ms and now_ms - snapshot.timestamp_ms > ref_age_ms:
            refs.append(name)
            continue
        kept.add(ref.snapshot_id)
        if ref.snapshot_ref_type != SnapshotRefType.BRANCH:
            continue
        line = {}
        while snapshot and snapshot.snapshot_id not in line:
            line[snapshot.snapshot_id] = snapshot.timestamp_ms
            snapshot = by_id.get(snapshot.parent_snapshot_id or 0)
        on_branches.update(line)
        cutoff_ms = now_ms - (ref.max_snapshot_age_ms or age_ms)
        recent = next((n for n, made in enumerate(line.values()) if made <= cutoff_ms), len(line))
        kept.update(list(line)[: max(recent + 1, ref.min_snapshots_to_keep or fewest)])
    cutoff_ms = now_ms - age_ms
    # Snapshots on no branch are staged for a later commit, or were rolled back.
    kept.update(n for n in by_id.keys() - on_branches if by_id[n].timestamp_ms > cutoff_ms)
    # A rollback, or the publishing of a branch, puts an old snapshot in the current one's place.
    main = metadata.refs.get(MAIN_BRANCH)
    main_cutoff_ms = now_ms - ((main and main.max_snapshot_age_ms) or age_ms)
    kept.update(
        entry.snapshot_id
        for entry, following in pairwise(metadata.snapshot_log)
        if following.timestamp_ms
        > (main_cutoff_ms if entry.snapshot_id in on_branches else cutoff_ms)
    )
    # Clocks differ between writers, so "later" goes by time and by sequence number.
    for held in retention.held:
        first = by_id.get(held)
        kept.update(
            n
            for n, one in by_id.items()
            if first is None
            or one.timestamp_ms >= first.timestamp_ms
            or (one.sequence_number or 0) > (first.sequence_number or 0)
        )
    return [n for n in by_id if n not in kept], refs
