"""What `maintain` writes under steady appends, what it costs when idle, and how fast it merges."""

import json
import shutil
import tempfile
import time
from datetime import timedelta
from pathlib import Path
from statistics import median

import deltalake
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.typedef import Record

import lakehouse_offload as lo
from tests.benchmarks import report
from tests.benchmarks.contest import new_process
from tests.lakes import LAKES, DeltaLake

_SMALL_FILE_ROWS = 2000


def run(lab, runs, appends=(40, 400), listed=20_000, small=1000):
    lab.network.shape("unshaped")
    folder = Path(lab.cluster.cephfs) / "upkeep"
    with tempfile.TemporaryDirectory() as scratch:
        return measured(lab.cluster, folder, scratch, runs, appends, listed, small)


def measured(cluster, folder, scratch, runs, appends, listed, small):
    def new_lake(kind, name):
        return LAKES[kind](tempfile.mkdtemp(dir=scratch), f"{folder}/{kind}-{name}", cluster)

    # Both formats merge by the same rule, and pyiceberg's own appends slow down with each snapshot.
    series = [(kind, appends[0]) for kind in LAKES] + [("delta", n) for n in appends[1:]]
    ingest = [[f"{kind}, {n} appends", *_ingest(new_lake(kind, n), n)] for kind, n in series]
    header = ["Table", "Written by maintain / live", "Offloadable", "Stored / live after expire"]
    idle = [
        [kind, *_idle(LAKES[kind](tempfile.mkdtemp(dir=scratch)), listed, runs)] for kind in LAKES
    ]
    idle_header = [f"{listed:,} files", "Idle maintain s", "Host's planning s", "Ratio"]
    merges = _merges(folder / "small", small, runs)
    merge_header = [f"Merging {small:,} files", "Wall s", "Peak MB"]
    shutil.rmtree(folder)
    tables = (header, ingest), (idle_header, idle), (merge_header, merges)
    return "\n".join(report.table(*table) for table in tables)


def _rows(number, count=_SMALL_FILE_ROWS):
    ids = pa.array(range(number * count, (number + 1) * count), pa.int64())
    return pa.table({"id": ids, "x": pc.random(count, initializer=number)})


def _ingest(lake, appends):
    # With Spark's interval, loading a Delta table does not take most of this section's time.
    table, written = lake.create(_rows(0), properties={"delta.checkpointInterval": "10"}), 0
    for number in range(1, appends + 1):
        written += lo.maintain(table).bytes_written
        if number < appends:
            lake.append(_rows(number))
    found = lo.status(table)
    lo.expire(table, timedelta(), delete=True)
    stored = sum(path.stat().st_size for path in lake.stored_files())
    ratios = (report.times(size / found.live_bytes) for size in (written, stored))
    return next(ratios), f"{found.offloadable_share:.0%}", next(ratios)


def _idle(lake, count, runs):
    """A local table whose listed files do not exist, which also proves that none is read."""
    table = lake.create(_rows(0).slice(0, 0))
    names, size = [f"offload-{number}.parquet" for number in range(count)], 64 << 20
    if isinstance(lake, DeltaLake):
        ends = {"id": 0, "x": 0}
        stats = json.dumps({"numRecords": 9, "minValues": ends, "maxValues": ends})
        add = {"partitionValues": {}, "size": size, "modificationTime": 0, "dataChange": True}
        lines = (json.dumps({"add": {"path": name, "stats": stats, **add}}) for name in names)
        Path(f"{lake.location}/_delta_log/{1:020}.json").write_text("\n".join(lines))
        lake.open().create_checkpoint()
    else:
        with table.transaction() as change, change.update_snapshot().fast_append() as append:
            for name in names:
                file = DataFile.from_args(
                    content=DataFileContent.DATA,
                    file_path=f"{lake.location}/data/{name}",
                    file_format=FileFormat.PARQUET,
                    partition=Record(),
                    record_count=9,
                    file_size_in_bytes=size,
                )
                file.spec_id = 0
                append.append_data_file(file)
    where = type(lake), Path(lake.location).parent
    ours, theirs = (
        median(_apart(job, *where)[0] for _ in range(runs)) for job in (_maintain, _plan)
    )
    return report.seconds(ours), report.seconds(theirs), report.times(ours / theirs)


def _merges(folder, count, runs):
    (original := folder / "original" / "t").mkdir(parents=True)
    for number in range(count):
        pq.write_table(_rows(number), original / f"{number}.parquet")
    deltalake.convert_to_deltalake(original)
    rows = []
    for name, job in (("maintain", _maintain), ("deltalake's optimize.compact", _compact)):
        costs = []
        for _ in range(runs):
            shutil.rmtree(original / "_delta_log")
            for path in original.glob("*-*.parquet"):
                path.unlink()
            deltalake.convert_to_deltalake(original)
            costs.append(_apart(job, DeltaLake, original.parent))
            assert len(DeltaLake(original.parent).files()) <= 1 + count // 1000
        seconds, peak = map(median, zip(*costs, strict=True))
        rows.append([name, report.seconds(seconds), report.megabytes(peak)])
    return rows


def _apart(job, kind, folder):
    """Run in a new process, so that nothing is cached."""
    with new_process() as process:
        return process.submit(_timed, job, kind, folder).result()


def _timed(job, kind, folder):
    lake, _ = kind(folder), lo.maintain
    started = time.perf_counter()
    job(lake)
    seconds = time.perf_counter() - started
    peak_kib = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    return seconds, int(peak_kib) * 1024


def _maintain(lake):
    lo.maintain(lake.open())


def _compact(lake):
    lake.open().optimize.compact()


def _plan(lake):
    table = lake.open()
    return table.to_pyarrow_dataset() if isinstance(lake, DeltaLake) else table.scan().plan_files()
