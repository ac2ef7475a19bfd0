"""What is sent to workers: it pickles, has no secret, covers each row once, and survives a fork."""

import multiprocessing
import pickle
import sys

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pytest
from pyarrow import fs

import lakehouse_offload as lo
from lakehouse_offload.engines import portable
from lakehouse_offload.engines.shipping import portable_scan
from lakehouse_offload.scan.plan.serialising import decode_file_scans
from lakehouse_offload.storage.address import StoreAddress
from tests.delta.builder import TableBuilder
from tests.engines.tables import AWKWARD, aligned_table, parquet_table
from tests.lakes import LAKES, incompressible, numbered
from tests.sides import assert_same_rows

KEYS = {"AWS_ACCESS_KEY_ID": "s3.access-key-id", "AWS_SECRET_ACCESS_KEY": "s3.secret-access-key"}


def shipped(table, columns=None, filter=None, task_bytes=1 << 20):
    scan = portable_scan(lo.to_dataset(table), columns, filter, task_bytes)
    return [pickle.loads(pickle.dumps(part.task())) for part in scan.parts()]


def rows_of(parts):
    return pa.concat_tables(part.to_table() for part in parts)


@pytest.fixture(autouse=True)
def forget_clients():
    portable._file_io.cache_clear()
    portable._access.cache_clear()


@pytest.fixture(params=[*LAKES, "parquet"])
def on_s3(request, tmp_path, s3_prefix, cluster):
    kind = "iceberg" if request.param == "iceberg" else "delta"
    lake, table = aligned_table(kind, tmp_path, s3_prefix, cluster, numbered(0, 50))
    if request.param == "parquet":
        (file,) = lake.files()
        return lo.open_parquet(file, {**cluster.properties, "offload.mode": "always"})
    return table


def test_tasks_carry_no_keys_and_workers_use_their_own(on_s3, cluster, monkeypatch):
    frame = lo.to_dask(on_s3)
    assert len(frame.compute(scheduler="sync")) == 50, "this process has the table's own keys"
    for sent in (frame.expr, dict(frame.optimize().dask), shipped(on_s3)):
        assert not any(cluster.properties[k].encode() in pickle.dumps(sent) for k in KEYS.values())
    with pytest.raises(lo.UnreadableError, match=r"no credentials for http://127.*every worker"):
        rows_of(shipped(on_s3))
    for variable, key in KEYS.items():
        monkeypatch.setenv(variable, cluster.properties[key])
    with lo.profile() as profile:
        assert_same_rows(rows_of(shipped(on_s3)), numbered(0, 50))
    assert profile.row_groups_offloaded == 1


@pytest.mark.parametrize(("endpoint", "key"), [("http://127.0.0.1:1/", "own"), ("other", "aws")])
def test_a_workers_catalog_gives_keys_for_its_own_gateway(endpoint, key, tmp_path, monkeypatch):
    (tmp_path / ".pyiceberg.yaml").write_text(
        f"catalog:\n  prod:\n    s3.endpoint: {endpoint}\n    s3.access-key-id: own\n"
    )
    monkeypatch.setenv("PYICEBERG_HOME", str(tmp_path))
    for variable in KEYS:
        monkeypatch.setenv(variable, "aws")
    address = StoreAddress.of_iceberg({"s3.endpoint": "http://me:secret@127.0.0.1:1"}, "prod")
    assert b"secret" not in pickle.dumps(address)
    assert address.properties()["s3.access-key-id"] == key


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("kind", LAKES)
def test_a_forked_child_connects_again(kind, tmp_path, ceph_location, cluster, monkeypatch):
    for variable, key in KEYS.items():
        monkeypatch.setenv(variable, cluster.properties[key])
    parts = shipped(aligned_table(kind, tmp_path, ceph_location, cluster, numbered(0, 50))[1])

    def offloads():
        with lo.profile() as profile:
            return len(rows_of(parts)) == 50 and profile.row_groups_offloaded == 1

    assert offloads()
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(not offloads()))
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
    assert offloads()


@pytest.mark.parametrize("task_bytes", [2_000, 30_000, 10**9])
def test_shares_cover_each_live_row_once(task_bytes, tmp_path, side):
    rows = incompressible(5000)
    built = TableBuilder(tmp_path, rows.schema)
    built.append(rows, row_group_size=700)
    built.delete(0, [0, 699, 700, 4999])
    table = side.place(lo.DeltaTable(built.path, properties=side.properties))
    parts = shipped(table, task_bytes=task_bytes)
    assert (len(parts) == 1) == (task_bytes == 10**9)
    with side.reading():
        assert rows_of(parts) == rows.filter(~pc.field("id").isin([0, 699, 700, 4999]))
    assert sum(part.count() for part in parts) == 4996


def test_shares_agree_when_only_some_workers_use_a_copy(tmp_path, cluster):
    rows = incompressible(900_000)
    always = {**cluster.properties, "offload.mode": "always"}
    copied = parquet_table(rows, tmp_path, always, row_group_size=310_000)
    lo.copy_to_pool(copied)
    plain = lo.open_parquet(copied.source.root, {"offload.mode": "never"})
    in_osds, in_client = (shipped(table, ["id"], task_bytes=4 << 20) for table in (copied, plain))
    assert len(in_osds) > 1
    assert rows_of([in_client[0], *in_osds[1:]]) == rows.select(["id"])


def test_small_files_share_a_task_and_a_filter_prunes_them(tmp_path):
    ds.write_dataset(
        numbered(0, 40, parts=20),
        tmp_path,
        format="parquet",
        partitioning=["part"],
        partitioning_flavor="hive",
    )
    table = lo.open_parquet(tmp_path)
    assert [len(decode_file_scans(part.file_scans)) for part in shipped(table)] == [16, 4]
    (part,) = shipped(table.filter(pc.field("id") + 0 > 5), ["id"], pc.field("part") == "p3")
    assert len(decode_file_scans(part.file_scans)) == 1
    assert rows_of([part]).to_pydict() == {"id": [23]}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"columns": ["idd"]}, "did you mean 'id'"),
        ({"columns": "id"}, "list of distinct names"),
        ({"columns": ["id", "id"]}, "list of distinct names"),
        ({"columns": ["point.a"]}, "whole columns"),
        ({"filter": "id > 1"}, "pyarrow expression"),
        ({"filter": pc.field("S") == "a"}, "did you mean 's'"),
        ({"task_bytes": 0}, "whole number of bytes"),
        ({"task_bytes": "64MiB"}, "whole number of bytes"),
    ],
)
def test_bad_arguments(arguments, message, tmp_path):
    with pytest.raises(lo.InvalidInputError, match=message):
        lo.to_dask(parquet_table(AWKWARD, tmp_path), **arguments)


def test_a_callers_own_filesystem_cannot_be_sent(tmp_path):
    table = lo.offload(LAKES["delta"](tmp_path).create(numbered(0, 5)))
    own = fs.SubTreeFileSystem(f"{tmp_path}/t", fs.LocalFileSystem())
    with pytest.raises(lo.UnsupportedError, match="`filesystem` of your own"):
        lo.to_dask(table.to_pyarrow_dataset(filesystem=own))


@pytest.mark.parametrize(
    ("module", "extra"), [("polars", "polars"), ("dask", "dask"), ("pyspark", "spark")]
)
def test_a_missing_engine_names_its_extra(module, extra, tmp_path, monkeypatch):
    table = parquet_table(AWKWARD, tmp_path)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(lo.OffloadError, match=rf"pip install 'lakehouse-offload\[{extra}\]'"):
        getattr(lo, f"to_{extra}")(table)
