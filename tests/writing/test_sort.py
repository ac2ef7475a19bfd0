"""The external sort gives what a stable sort in memory gives."""

import random

import pyarrow as pa
import pytest

from lakehouse_offload.writing.sort import SortKey, sorted_batches


def sample(count):
    pick = random.Random(7).choice
    return pa.table(
        {
            "position": range(count),
            "few": [pick([1, 2, None]) for _ in range(count)],
            "x": [pick([float("nan"), None, -1.5, 0.0, 7.0, float("inf")]) for _ in range(count)],
            "s": [pick([None, {"t": None}, {"t": f"é{n % 997}"}]) for n in range(count)],
        }
    )


@pytest.mark.parametrize(
    ("count", "run_bytes"),
    [(3000, 1 << 30), (15_000, 300_000), (75, 40)],
    ids=["in memory", "one merge", "merges of merges"],
)
@pytest.mark.parametrize(
    "keys",
    [
        [("few", "ascending")],
        [("x", "descending"), ("few", "ascending")],
        [("s.t", "ascending"), ("x", "ascending")],
        [("position", "descending")],
    ],
    ids=str,
)
def test_order_is_that_of_a_stable_sort(keys, count, run_bytes):
    rows = sample(count)
    sort_keys = [SortKey(tuple(name.split(".")), way == "descending") for name, way in keys]
    batches = sorted_batches(rows.to_batches(count // 75), sort_keys, run_bytes)
    assert pa.Table.from_batches(batches)["position"] == rows.flatten().sort_by(keys)["position"]


def test_no_rows():
    assert list(sorted_batches(sample(5).slice(0, 0).to_batches(), [SortKey(("x",))])) == []


def test_memory_stays_far_below_the_input():
    def batches():
        for _ in range(100):
            yield pa.record_batch({"x": pa.compute.random(50_000)})

    before = pa.total_allocated_bytes()
    rows = peak = 0
    for batch in sorted_batches(batches(), [SortKey(("x",))], run_bytes=4 << 20):
        rows += batch.num_rows
        peak = max(peak, pa.total_allocated_bytes() - before)
    assert rows == 5_000_000
    assert peak < 10 << 20
