"""Many scans, at once and in a row, abandoned and forked, leave nothing behind."""

import gc
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.operating import FEW, PATIENCE_SECONDS, CopiedTable, osds_of, wait_for, workers_of

MB = 1 << 20


def scan_threads():
    return [one for one in threading.enumerate() if one.name.startswith("lakehouse-offload")]


@pytest.mark.parametrize("mode", ["always", "never"])
def test_abandoned_readers_leak_no_threads_or_files(on_cephfs, mode):
    table = on_cephfs.offloaded(**{"offload.mode": mode})
    readers = [table.scan("x < 0.01").to_arrow_batch_reader() for _ in range(5)]
    assert all(len(next(reader)) for reader in readers)
    assert scan_threads()
    del readers
    wait_for(lambda: not scan_threads())
    gc.collect()
    assert not [file for file in psutil.Process().open_files() if on_cephfs.location in file.path]


@pytest.mark.parametrize("mode", ["always", "auto"])
def test_32_scans_at_once(own_cluster, copied, mode):
    with ThreadPoolExecutor(32) as threads:
        profiles = list(threads.map(lambda _: copied.scan(mode, timeout=60), range(32)))
    assert all(profile.row_groups_offloaded for profile in profiles)
    assert {reason for profile in profiles for reason in profile.reasons} <= {"the OSD was busy"}
    assert all(len(workers_of(osd)) <= 4 for osd in osds_of(own_cluster).values())


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forking_while_other_threads_scan(copied, on_cephfs, on_s3):
    tables = [lake.offloaded(**{"offload.mode": "always"}) for lake in (on_cephfs, on_s3)]
    wanted = [len(lake.expected.filter(FEW)) for lake in (on_cephfs, on_s3)]
    done = threading.Event()

    def scan_all():
        assert copied.scan("always").row_groups_offloaded >= copied.row_groups
        assert [len(table.scan("x < 0.01").to_arrow()) for table in tables] == wanted

    def keep_scanning():
        while not done.is_set():
            copied.scan("always")

    scan_all()
    children = [multiprocessing.get_context("fork").Process(target=scan_all) for _ in range(4)]
    with ThreadPoolExecutor(1) as thread:
        busy = thread.submit(keep_scanning)
        try:
            for child in children:
                child.start()
                child.join(PATIENCE_SECONDS)
                child.kill()
                assert child.exitcode == 0
        finally:
            done.set()
        busy.result()
    scan_all()


def test_a_thousand_scans_in_flat_memory(own_cluster, tmp_path):
    table = CopiedTable(tmp_path, own_cluster.properties, row_groups=4)
    osds, client = list(osds_of(own_cluster).values()), psutil.Process()

    def after(scans):
        for _ in range(scans):
            assert table.scan("always").row_groups_offloaded == 4
        wait_for(lambda: not scan_threads())
        gc.collect()
        processes = [client, *osds, *workers_of(*osds)]
        return {process: (process.memory_info().rss, process.num_fds()) for process in processes}

    before, later = after(200), after(1000)
    assert before.keys() <= later.keys()
    for process, (size, descriptors) in before.items():
        allowed = 2 * MB if process not in (client, *osds) else 16 * MB
        assert later[process][0] - size < allowed, process
        assert later[process][1] - descriptors < 16, process
