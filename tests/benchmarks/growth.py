"""Time and memory at scale factors 1 and 10: restriping, scanning, streaming and `limit=1`."""

from tests.benchmarks import lean, report
from tests.benchmarks.contest import new_process
from tests.benchmarks.lab import parts_of
from tests.benchmarks.meter import median
from tests.benchmarks.queries import ONE_PERCENT

_STEPS = ("restripe", "1% of rows", "stream all rows", "limit=1")


def run(lab, runs, scales=(1, 10)):
    found = {}
    for scale in scales:
        identifier = f"bench.growth_{scale}"
        stored = lab.describe(lab.append(identifier, parts_of(lab.tpch(scale=scale))))

        def measured(step, *arguments, times=1, stored=stored):
            costs = []
            for _ in range(times):
                lab.make_cold("unshaped")
                with new_process() as process:
                    where = (lab.cluster.directory, stored.catalog_properties, stored.identifier)
                    costs.append(
                        process.submit(lean.measure_step, *where, step, *arguments).result()
                    )
            return median(costs)

        if scale == scales[0]:
            rewrite = measured(lean.rewrite_plainly)
        found[scale] = [
            measured(lean.restripe),
            measured(lean.stream, ONE_PERCENT.where_text(), None, times=runs),
            measured(lean.stream, "true", None, times=runs),
            measured(lean.stream, "true", 1, times=runs),
        ]
    header = [
        "lineitem",
        *(f"SF{scale}: {unit}" for scale in scales for unit in ("wall s", "peak MB")),
    ]
    rows = [
        [
            step,
            *(
                cell
                for cost in costs
                for cell in (report.seconds(cost.wall), f"{cost.peak_memory / 1e6:.0f}")
            ),
        ]
        for step, *costs in zip(_STEPS, *found.values(), strict=True)
    ]
    plainly = f"{report.seconds(rewrite.wall)} s and {rewrite.peak_memory / 1e6:.0f} MB"
    note = f"Reading and rewriting SF{scales[0]} with pyiceberg takes {plainly}."
    return f"{report.table(header, rows)}\n{note}\n"
