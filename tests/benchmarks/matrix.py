"""Every query with every reader, on both links."""

import csv
from dataclasses import astuple, fields

from tests.benchmarks import report
from tests.benchmarks.contest import contest
from tests.benchmarks.meter import Measurement, median, spread
from tests.benchmarks.network import LINKS
from tests.benchmarks.queries import MATRIX
from tests.benchmarks.readers import MODES, PEERS

_READERS = [*PEERS, *MODES]
_CHARTED_LINK = "1 Gbit/s"


def run(lab, runs):
    found = {}
    for query in MATRIX:
        print(f"  {query.name}", flush=True)
        found[query.name] = contest(lab, query, _READERS, LINKS, runs, either_layout=True)
    _write_all(found, report.DOCS / "benchmark.csv")
    _draw(found, report.DOCS / "benchmark.svg")
    header = ["Query", *_READERS, "auto / pyiceberg", "auto / best peer", "auto / best mode"]
    tables = (
        f"Wall seconds, {link}; the last three columns are speed-ups:\n\n"
        + report.table(header, [_row(name, costs, link) for name, costs in found.items()])
        for link in LINKS
    )
    return "\n".join([*tables, f"![Wall time at {_CHARTED_LINK}](benchmark.svg)\n"])


def _row(name, costs, link):
    walls = {reader: median(costs[link, reader]).wall for reader in _READERS}
    rivals = (["pyiceberg"], PEERS, ["always", "never"])
    speed_ups = (min(walls[reader] for reader in rival) / walls["auto"] for rival in rivals)
    return [name, *map(report.seconds, walls.values()), *map(report.times, speed_ups)]


def _write_all(found, path):
    with path.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(
            [
                "query",
                "link",
                "reader",
                *(field.name for field in fields(Measurement)),
                "wall_spread",
            ]
        )
        for name, costs in found.items():
            for (link, reader), runs in costs.items():
                figures = (*astuple(median(runs)), spread(runs))
                writer.writerow([name, link, reader, *(round(figure, 4) for figure in figures)])


def _draw(found, path):
    import matplotlib

    matplotlib.use("svg")
    from matplotlib import pyplot

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fixed"})
    figure, axes = pyplot.subplots(figsize=(8, 0.45 * len(found) + 1.2), layout="constrained")
    series = {
        "pyiceberg": (["pyiceberg"], "#999999"),
        "fastest peer": (PEERS, "#e69f00"),
        "lakehouse-offload": (["auto"], "#0072b2"),
    }
    for slot, (label, (readers, colour)) in enumerate(series.items()):
        walls = [
            min(median(costs[_CHARTED_LINK, one]).wall for one in readers)
            for costs in found.values()
        ]
        places = [row + (slot - 1) * 0.28 for row in range(len(found))]
        axes.bar_label(
            axes.barh(places, walls, 0.26, label=label, color=colour),
            fmt="%.2f",
            fontsize=7,
            padding=2,
        )
    axes.set_yticks(range(len(found)), list(found))
    axes.invert_yaxis()
    axes.set_xlabel(f"Wall seconds at {_CHARTED_LINK} (less is better)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
