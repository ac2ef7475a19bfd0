"""Objects are damaged, and pools fill up."""

import gc
import os
from contextlib import contextmanager

import pytest

import lakehouse_offload as lo
from lakehouse_offload.ceph.connection import connect
from lakehouse_offload.formats.tables import source_of
from lakehouse_offload.scan.plan.routing import route_of
from tests.lakes import LAKES, numbered
from tests.operating import FEW, osd_map, same_rows, wait_for

DAMAGE = {
    "truncated": lambda objects, name: objects.trunc(name, 3000),
    "corrupted": lambda objects, name: objects.write(name, b"\x55" * 4, 3000),
    "deleted": lambda objects, name: objects.remove_object(name),
}


@contextmanager
def damaged(table, location, damage):
    """Damage the object of a file's second row group, and put it right afterwards."""
    source = source_of(table)
    route = route_of(source.open(location), source.settings)
    target = route.locate(route.parquet.row_groups[1]).object
    with connect(source.settings).ioctx(target.pool, target.namespace) as objects:
        stored = objects.read(target.name, 4 << 20)
        DAMAGE[damage](objects, target.name)
        try:
            yield
        finally:
            objects.write_full(target.name, stored)


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_copy_is_passed_over(copied, damage):
    with damaged(copied.open(), str(copied.path), damage):
        reasons = copied.scan().reasons
        assert sum(count for reason, count in reasons.items() if "the object" in reason) == 1
        assert copied.open().to_table() == copied.rows
        with pytest.raises(lo.NotOffloadableError, match=r"row group 1 of .*rows\.parquet"):
            copied.scan("always")


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("store", ["on_cephfs", "on_s3"])
def test_a_damaged_file_is_an_error(own_cluster, request, store, damage):
    lake = request.getfixturevalue(store)
    (location,) = lake.files()
    with damaged(lake.offloaded(), location, damage):
        forget_cached(own_cluster, store)
        for mode in ("auto", "always"):
            with pytest.raises(lo.OffloadError, match=os.path.basename(location)):
                lake.offloaded_rows("x < 0.01", **{"offload.mode": mode})
    forget_cached(own_cluster, store)
    assert same_rows(lake.offloaded_rows("x < 0.01"), lake.expected.filter(FEW))


def forget_cached(cluster, store):
    if store == "on_cephfs":
        gc.collect()  # An error's traceback holds the file open.
        cluster.remount()


@contextmanager
def full(cluster):
    def set_ratios(nearly, backfill, wholly):
        for name, ratio in (("nearfull", nearly), ("backfillfull", backfill), ("full", wholly)):
            cluster.ceph("osd", f"set-{name}-ratio", ratio)

    def pools_are_full():
        return {"full" in pool["flags_names"].split(",") for pool in osd_map(cluster)["pools"]}

    set_ratios("0.00001", "0.00001", "0.00001")
    try:
        wait_for(lambda: pools_are_full() == {True})
        yield
    finally:
        set_ratios("0.85", "0.9", "0.95")
        wait_for(lambda: pools_are_full() == {False})


def test_a_full_pool(victim, mount, copied, tmp_path_factory):
    lakes, opened = [], []
    for kind, make in LAKES.items():
        lakes.append(lake := make(tmp_path_factory.mktemp(kind), f"{mount}/full-{kind}", victim))
        lake.create(numbered(0, 100))
        opened.append(rows := lo.enable_rows(lake.offloaded(), ["id"], objects=2))
        rows.delete({"id": 0})
    before = [(lake.version(), lake.stored_files()) for lake in lakes]

    with full(victim):
        for lake, rows in zip(lakes, opened, strict=True):
            for work in (
                lambda: lo.restripe(rows.table),  # noqa: B023
                lambda: lo.copy_to_pool(rows.table),  # noqa: B023
                lambda: rows.upsert(numbered(100, 2000)),  # noqa: B023
                rows.flush,
            ):
                with pytest.raises(lo.OffloadError, match=r"is full|No space left"):
                    work()
            assert lake.offloaded_rows().num_rows == 99
        assert copied.scan("always").row_groups_offloaded == copied.row_groups
    assert [(lake.version(), lake.stored_files()) for lake in lakes] == before

    for lake, rows in zip(lakes, opened, strict=True):
        assert lo.copy_to_pool(rows.table).files_copied == 1
        rows.flush()
        lo.restripe(rows.table)
        assert lake.ids() == list(range(1, 100))
