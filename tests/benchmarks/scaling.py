"""How one scan's work spreads over 1 to 16 OSDs."""

from tests.benchmarks import report
from tests.benchmarks.lab import open_lab
from tests.benchmarks.meter import median
from tests.benchmarks.queries import ONE_PERCENT
from tests.benchmarks.readers import READERS


def run(lab, runs):
    found = {}
    for osds in (1, 2, 4, 8, 16):
        with open_lab(
            lab.network, lab.scratch / f"osds-{osds}", lab.data_folder, osds, s3=False
        ) as other:
            read = READERS["always"](other.tpch_table(), ONE_PERCENT)
            read()
            found[osds] = median([other.measure(read)[1] for _ in range(runs)])
    rows = [
        [
            osds,
            *map(report.seconds, (cost.wall, cost.storage_cpu, cost.busiest_osd_cpu)),
            report.seconds(max(cost.busiest_osd_cpu, cost.client_cpu)),
        ]
        for osds, cost in found.items()
    ]
    header = ["OSDs", "Wall s", "Storage CPU s", "Busiest OSD's CPU s", "Modelled wall s"]
    return report.table(header, rows)
