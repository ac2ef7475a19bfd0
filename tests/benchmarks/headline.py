"""One percent of lineitem, all columns, beside the host libraries on the same files."""

import pyarrow.parquet as pq

from tests.benchmarks import report
from tests.benchmarks.contest import contest
from tests.benchmarks.meter import median, spread
from tests.benchmarks.queries import ONE_PERCENT

_HOSTS = {"auto": "pyiceberg", "auto, Delta": "deltalake"}
_STORES = {"cephfs": "CephFS", "s3": "RGW"}


def run(lab, runs):
    costs, ratios = [], []
    for store, label in _STORES.items():
        found = contest(lab, ONE_PERCENT, [*_HOSTS.values(), *_HOSTS], ["unshaped"], runs, store)
        for ours, host in _HOSTS.items():
            for name, shown in ((host, host), (ours, f"{host}, offloaded")):
                measured = found["unshaped", name]
                costs.append(
                    [f"{label}: {shown}", *report.cost_cells(median(measured), spread(measured))]
                )
            plain, offloaded = (median(found["unshaped", name]) for name in (host, ours))
            ratios.append(
                [
                    f"{label}: {host}",
                    report.times(plain.client_cpu / offloaded.client_cpu),
                    report.times(plain.bytes / offloaded.bytes),
                    f"{offloaded.total_cpu / plain.total_cpu:.2f}",
                ]
            )
    return "\n".join(
        [
            report.table(["Reader", *report.COST_HEADER], costs),
            report.table(
                ["Offloaded against", "Less client CPU", "Fewer bytes", "Share of all CPU"], ratios
            ),
            f"Padding is {_padding(lab.tpch_table()):.1%} of the restriped files.\n",
        ]
    )


def _padding(stored):
    gaps = 0
    for path in stored.files:
        metadata = pq.read_metadata(path)
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        chunks = [group.column(at) for group in groups for at in range(group.num_columns)]
        last = chunks[-1]
        end = (last.dictionary_page_offset or last.data_page_offset) + last.total_compressed_size
        gaps += end - sum(chunk.total_compressed_size for chunk in chunks)
    return gaps / stored.size_bytes
