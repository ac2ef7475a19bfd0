"""Up to the limits in docs/deployment.md things work; past them, they fall back or are refused."""

import random
from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from pyiceberg.expressions import And, EqualTo, GreaterThan, In, Or

import lakehouse_offload as lo
from tests.lakes import LAKES, IcebergLake, numbered
from tests.operating import run_command

pytestmark = pytest.mark.filterwarnings("ignore::lakehouse_offload.OffloadWarning")

ALWAYS = {"offload.mode": "always"}
SEVENS = range(0, 700_000, 7)
IN_LIST = f"id in ({', '.join(map(str, SEVENS))})"
OR_CHAIN = " or ".join(f"(id > {n - 1} and id < {n + 1})" for n in SEVENS[:2000])
EXPRESSIONS = [(pc.field("id") > n - 1) & (pc.field("id") < n + 1) for n in SEVENS[:2000]]


@pytest.fixture(scope="module")
def tables(own_cluster, tmp_path_factory):
    opened = {}
    for kind, make in LAKES.items():
        lake = make(tmp_path_factory.mktemp(kind), cluster=own_cluster)
        lake.create(numbered(0, 14_000))
        lo.copy_to_pool(opened.setdefault(kind, lake.offloaded(**ALWAYS)))
    return opened


READS = {
    "iceberg in": lambda iceberg, delta: iceberg.scan(In("id", SEVENS)).to_arrow(),
    "iceberg in, as text": lambda iceberg, delta: iceberg.scan(IN_LIST).to_arrow(),
    "iceberg or": lambda iceberg, delta: iceberg.scan(
        reduce(Or, (EqualTo("id", n) for n in SEVENS[:2000]))
    ).to_arrow(),
    "iceberg or, as text": lambda iceberg, delta: iceberg.scan(OR_CHAIN).to_arrow(),
    "delta in": lambda iceberg, delta: delta.to_pyarrow_table(filters=[("id", "in", SEVENS)]),
    "delta in, as text": lambda iceberg, delta: pa.table(delta.scan(predicate=IN_LIST)),
    "delta or, as text": lambda iceberg, delta: pa.table(delta.scan(predicate=OR_CHAIN)),
    "dataset or": lambda iceberg, delta: lo.to_dataset(delta).to_table(
        filter=reduce(lambda left, right: left | right, EXPRESSIONS)
    ),
    "sql in": lambda iceberg, delta: lo.sql(f"select id from t where {IN_LIST}", t=iceberg),
    "sql or": lambda iceberg, delta: lo.sql(f"select id from t where {OR_CHAIN}", t=delta),
}


@pytest.mark.parametrize("read", READS)
def test_100_000_values_and_2_000_ors(tables, read):
    with lo.profile() as profile:
        rows = READS[read](**tables)
    assert sorted(rows["id"].to_pylist()) == list(range(0, 14_000, 7))
    assert (profile.row_groups_offloaded, profile.rows) == (1, 2000)


def test_a_filter_too_large_for_a_request_runs_in_the_client(tables):
    # Within the column's bounds, so that statistics drop none of them.
    wanted = ["row 000", *(f"row 001{n:01000}" for n in range(17_000))]
    table = lo.offload(tables["iceberg"], {"offload.mode": "auto"})
    with lo.profile() as profile:
        assert len(table.scan(In("text", wanted)).to_arrow()) == 14
    assert "the filter is too large" in " ".join(profile.reasons)


@pytest.mark.parametrize(("depth", "is_refused"), [(98, False), (102, True), (5000, True)])
def test_a_deep_filter(tables, depth, is_refused):
    condition = EqualTo("id", 7)
    for level in range(depth // 2):
        condition = And(Or(condition, EqualTo("text", f"row {level}x")), GreaterThan("id", 1))
    if is_refused:
        with pytest.raises(lo.UnsupportedError, match="100"):
            tables["iceberg"].scan(condition).to_arrow()
    else:
        assert tables["iceberg"].scan(condition).to_arrow()["id"].to_pylist() == [7]


@pytest.mark.parametrize("depth", [60, 70])
def test_a_deep_schema(own_cluster, tmp_path, depth):
    value = reduce(lambda inner, _: {"in": inner}, range(depth), 1)
    rows = pa.table({"deep": [value]})
    pq.write_table(rows, path := tmp_path / "deep.parquet", store_schema=False)

    def read():
        lo.copy_to_pool(dataset := lo.open_parquet(path, {**own_cluster.properties, **ALWAYS}))
        return dataset.to_table()

    if depth > 64:
        with pytest.raises(lo.UnsupportedError, match="64"):
            read()
    else:
        assert read() == rows


def test_a_20_mb_cell(own_cluster, tmp_path):
    cells = [b"before", random.Random(1).randbytes(20_000_000), b"after"]
    lake = IcebergLake(tmp_path, "s3://lake/cell", own_cluster)
    lo.restripe(lake.create(pa.table({"id": [0, 1, 2], "cell": cells})))
    assert lake.offloaded_rows().sort_by("id")["cell"].to_pylist() == cells
    lo.copy_to_pool(lake.offloaded())
    assert lake.offloaded_rows("id = 1", **ALWAYS)["cell"].to_pylist() == cells[1:2]


@pytest.mark.parametrize("command", ["scan", "sql"])
def test_names_and_values_stay_text(tmp_path, command):
    odd = "[bold]\x1b[2J'\"; drop table t; --"
    pq.write_table(pa.table({odd: [odd]}), path := tmp_path / "odd.parquet")
    argument = path if command == "scan" else f"select * from '{path}'"
    done = run_command(command, argument, "--format", "table")
    assert done.stdout.count(odd.replace("\x1b", "\\x1b")) == 2
