"""A Dask DataFrame gives what pandas gives in memory, here and on a cluster of processes."""

import datetime as dt
import math
import os
from decimal import Decimal

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow.compute as pc
import pytest
from distributed import Client, LocalCluster

import lakehouse_offload as lo
from tests.engines.tables import AWKWARD, aligned_table, parquet_table, table_with_pending_rows
from tests.lakes import LAKES, incompressible, numbered, of_every_type

NOON = dt.datetime(2020, 1, 3, 12)
SCOPE = {"np": np, "pd": pd, "dt": dt, "nan": math.nan, "Decimal": Decimal, "NOON": NOON}

PUSHED = [
    *("t.x > 0.5", "~(t.x > 0.5)", "t.x != 1", "t.x == 0", "t.x.isna()", "t.x.notnull()"),
    *("t.f == 0.1", "t.f <= 0.1", "t.f > np.float64(0.1)", "0.5 < t.x", "t.x.between(0, 1)"),
    *("t.i > 1.5", "t.i != 1", "t.i.isin([1, 10])", "~t.i.isin([1, 10])", "t.big > 2**53"),
    *("t.s == 'a'", "t.s != 'a'", "t.s > 'a'", "t.s.isin(['a', 'é'])", "t.s.str.startswith('a')"),
    *("t.price > Decimal('1.234')", "t.price <= 1", "t.day < NOON", "t.b", "~t.b"),
    *("t.ntz > NOON", "t.ntz != '2020-01-01'", "t.ts <= '2020-01-03 12:00'", "t.ntz.isna()"),
    *("(t.i > 2) | (t.s == 'a')", "~((t.i > 2) | (t.x > 0.5))", "(t.i > 2) & (t.x * 2 < 1)"),
    *("(t.i > 2) & (t.day >= '2020-01-04')", "t.day.isin([pd.Timestamp('2020-01-02')])"),
]
KEPT_BY_PANDAS = [
    *("t.x == nan", "t.x != nan", "t.x.isin([0.0, nan])", "t.x > t.f", "t.i.isin([1, None])"),
    *("t.big > float(2**53)", "~((t.i > 1) & (t.x * 2 > 1))", "t.s.isin([1])", "t.ts == NOON"),
    *("(t.id > 2) & (t.id > t.id.mean())", "(t.id > 2) & (t.id.cumsum() > 9)", "t.point.isna()"),
    *("(t.id > 2) & t.id.isin(t.i)", "(t.id > 2) & (t.index > 3)"),
]


@pytest.fixture(autouse=True)
def in_this_process():
    with dask.config.set(scheduler="sync"):
        yield


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    return lo.to_dask(parquet_table(AWKWARD, tmp_path_factory.mktemp("dask")))


@pytest.fixture(scope="module")
def workers(cluster, tmp_path_factory):
    """Two processes, whose own configuration holds the gateway's keys."""
    keys = {
        name: cluster.storage_options[name] for name in cluster.storage_options if "KEY" in name
    }
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    folder = str(tmp_path_factory.mktemp("workers"))
    scheduler = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(
            n_workers=2, local_directory=folder, scheduler_kwargs=scheduler, **options
        ) as local,
        Client(local, set_as_default=False) as client,
    ):
        client.run(lambda: os.environ.update(keys))
        yield client


def selected(text, frame):
    return frame[eval(text, SCOPE, {"t": frame})]


@pytest.mark.parametrize("condition", PUSHED + KEPT_BY_PANDAS)
def test_filters_keep_their_meaning(condition, awkward):
    expected = selected(condition, awkward.compute())
    with lo.profile() as profile:
        found = selected(condition, awkward)["id"].compute()
    assert list(found) == list(expected["id"])
    assert profile.rows < len(AWKWARD) or condition in KEPT_BY_PANDAS


@pytest.mark.parametrize(
    ("query", "rows_read"),
    [
        (lambda t: t[t.id > 2][["id", "s"]], 5),
        (lambda t: (u := t[t.id > 2])[u.id != 4].s, 4),
        (lambda t: (u := t[t.id != 2])[u.id != 4].s, 6),
        (lambda t: (u := t[["id", "i"]])[u.id > 5], 2),
        (lambda t: (u := t.assign(y=t.id * 2))[u.id > 5].y, None),
        (lambda t: t[t.id > 100][["id"]], 0),
        (lambda t: t.assign(y=t[t.id > 5].i)[["id", "y"]], 8),
        (lambda t: t[t.id > 5].id + t[t.id > 2].id, 8),
        (lambda t: t[t.id > 5].id - t.id.max(), 8),
    ],
)
def test_queries(query, rows_read, awkward):
    expected = query(awkward.compute())
    with lo.profile() as profile:
        found = query(awkward).compute()
    assert found.reset_index(drop=True).equals(expected.reset_index(drop=True))
    assert rows_read in (profile.rows, None)


def test_only_the_needed_columns_are_read(tmp_path):
    frame = lo.to_dask(parquet_table(incompressible(9000), tmp_path, row_group_size=9000))

    def bytes_for(query):
        with lo.profile() as profile:
            query()
        return sum(decision.stored_bytes for decision in profile.decisions)

    whole, ids, xs = map(bytes_for, (frame.compute, frame.id.sum().compute, frame.x.compute))
    assert 0 < ids < whole == ids + xs
    assert bytes_for(lambda: len(frame)) == 0
    assert bytes_for(lambda: len(frame[frame.id > 10])) <= ids
    assert (len(frame), len(frame[frame.id > 10])) == (9000, 8989)


@pytest.mark.parametrize("kind", LAKES)
def test_every_type_keeps_one_dtype_and_its_values(kind, tmp_path):
    frame = lo.to_dask(LAKES[kind](tmp_path).create(of_every_type()))
    found = frame.sort_values("id").compute()
    assert dict(found.dtypes) == dict(frame.dtypes)
    assert found["small"].tolist() == [-(2**31), 2**31 - 1, pd.NA]
    assert found["wide"].iloc[1] == Decimal("9" * 28)
    assert found["point"].iloc[1] == {"x": 2.0, "name": "b"}


def test_an_empty_table_has_its_columns(tmp_path):
    frame = lo.to_dask(LAKES["iceberg"](tmp_path).create(numbered(0, 1)[:0]), ["text", "id"])
    assert (list(frame.compute().columns), len(frame)) == (["text", "id"], 0)


def profiled_on(client, frame):
    """Compute a frame on the workers, and return it with each worker's profile."""

    def start(dask_worker):
        dask_worker.profiling = lo.profile()
        dask_worker.recorded = dask_worker.profiling.__enter__()

    def finish(dask_worker):
        dask_worker.profiling.__exit__(None, None, None)
        return dask_worker.recorded

    client.run(start)
    found = client.compute(frame, sync=True)
    return found, list(client.run(finish).values())


@pytest.mark.parametrize("kind", LAKES)
def test_workers_offload_shares_of_a_pinned_file(kind, workers, tmp_path, ceph_location, cluster):
    rows = incompressible(1_200_000)
    lake, table = aligned_table(kind, tmp_path, ceph_location, cluster, rows)
    frame = lo.to_dask(table, task_bytes=4 << 20)
    assert len(lake.files()) == 1 < frame.npartitions
    lake.append(incompressible(5000))
    found, profiles = profiled_on(workers, frame[frame.x < 0.001])
    assert list(found["id"]) == rows.filter(pc.field("x") < 0.001)["id"].to_pylist()
    groups = [decision for profile in profiles for decision in profile.decisions]
    assert len({group.row_group for group in groups}) == len(groups) > 1
    assert {group.side for group in groups} == {"offloaded"}
    assert sum(profile.rows for profile in profiles) == len(found)


@pytest.mark.parametrize("kind", LAKES)
def test_workers_see_the_rows_that_were_pending(kind, workers, tmp_path, cephfs_dir, cluster):
    table, rows, texts = table_with_pending_rows(kind, tmp_path, cephfs_dir, cluster)
    frame = lo.to_dask(table)
    rows.delete({"id": 5})
    rows.flush()
    found, _ = profiled_on(workers, frame)
    assert sorted(zip(found["id"], found["text"], strict=True)) == sorted(texts.items())


def test_a_join_shuffles_between_workers(workers, tmp_path, cephfs_dir, cluster):
    _, table = aligned_table("delta", tmp_path, cephfs_dir, cluster, numbered(0, 300))
    low, high = (lo.to_dask(table).repartition(npartitions=3) for _ in range(2))
    joined = dd.merge(low[low.id < 200], high[high.id >= 150], on="id", broadcast=False)
    found, profiles = profiled_on(workers, joined)
    assert sorted(found["id"]) == list(range(150, 200))
    assert sum(profile.row_groups_offloaded for profile in profiles) == 2
