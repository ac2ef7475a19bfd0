"""Each partition is met once, with all its rows in their order."""

import pyarrow as pa

from lakehouse_offload.writing.partitions import Partition, by_partition


def test_rows_are_grouped_across_batches():
    floats = [0.0, -0.0, float("nan"), None]
    keys = [(floats[n % 4], ["a", None, ""][n % 3]) for n in range(100)]
    rows = pa.table({"n": range(100), "x": [x for x, _ in keys], "s": [s for _, s in keys]})
    found = [
        (partition.key, pa.Table.from_batches(batches)["n"].to_pylist())
        for partition, batches in by_partition(
            rows.to_batches(7),
            lambda batch: [batch["x"], batch["s"]],
            lambda arrays: [
                Partition(repr(key)) for key in zip(*(a.to_pylist() for a in arrays), strict=True)
            ],
        )
    ]
    assert sorted(found) == sorted((repr(keys[n]), list(range(n, 100, 12))) for n in range(12))
