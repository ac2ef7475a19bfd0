"""Each sample runs as a user would run it: with no arguments, and on a real cluster."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

SAMPLES = Path(__file__).parent.parent / "samples"

# Lines that a sample must print, wherever it runs.
EXPECTED = {
    "iceberg_scan": ["57 of 200000 orders are open and above 999"],
    "delta_scan": ["57 orders are open and above 999", "3 files were never opened"],
    "sql_query": ["BR: 204 orders, 811 items", "JP: 194 orders, 771 items", "largest: 80980"],
    "row_updates": [
        "order 7 is refunded, and order 8 is None",
        "pending: 2 refunded orders, of which other engines see 0",
        "flushed: other engines see 2",
    ],
    "postgres_mirror": [
        "killed the mirror; starting it again",
        "the mirror equals the source: True",
        "and so does what other engines read: True",
    ],
    "polars_query": [
        "BR: 204 orders, 811 items",
        "DE: 201 orders, 809 items",
        "IN: 195 orders, 799 items",
        "JP: 194 orders, 771 items",
    ],
    "dask_queries": [
        "join: 401 large orders from JP",
        "union: 4441 orders are large or returned",
        "difference: 1974 are only large",
        "group-by: open 518, paid 494, returned 492, shipped 500",
        "sort: the largest are [180983, 80980, 161960]",
    ],
    "training_loop": ["epoch 3: loss 0.01", "weights: 2.0, -3.0, 0.5"],
}


def run(name, folder, *arguments):
    command = [sys.executable, SAMPLES / f"{name}.py", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def offloaded_by(name, folder, *arguments):
    """Check a sample's output, and return how many row groups it scanned in OSDs."""
    ended = run(name, folder, *arguments)
    assert ended.returncode == 0, ended.stderr
    assert "OffloadWarning" not in ended.stderr
    assert set(EXPECTED[name]) <= set(ended.stdout.splitlines()), ended.stdout
    assert not list(folder.iterdir()), "it left files behind"
    return int(re.search(r"^row groups: (\d+) in OSDs", ended.stdout, re.MULTILINE)[1])


@pytest.mark.parametrize("name", sorted(EXPECTED.keys() - {"row_updates", "postgres_mirror"}))
def test_without_ceph(name, tmp_path):
    assert offloaded_by(name, tmp_path) == 0


def test_row_updates_say_that_they_need_ceph(tmp_path):
    ended = run("row_updates", tmp_path)
    assert ended.returncode == 1
    assert ended.stderr.startswith("Row objects need Ceph")


@pytest.mark.parametrize("name", EXPECTED)
def test_on_a_cluster(name, tmp_path, cephfs_root):
    assert offloaded_by(name, tmp_path, cephfs_root.parent) > 0


def test_a_folder_that_is_no_cluster(tmp_path):
    ended = run("iceberg_scan", tmp_path, tmp_path)
    assert ended.returncode == 2
    assert "lakehouse-offload cluster up" in ended.stderr


def test_every_sample_is_run_and_listed():
    names = {path.stem for path in SAMPLES.glob("*.py")} - {"playground"}
    assert names == set(EXPECTED)
    assert all(f"({name}.py)" in (SAMPLES / "README.md").read_text() for name in names)
