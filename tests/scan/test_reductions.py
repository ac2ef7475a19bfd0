"""Partial aggregates and top-N stay bounded, and whole, across cursors and lost OSDs."""

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import lakehouse_offload as lo
from lakehouse_offload.ceph.scan_call import call_scan
from lakehouse_offload.model.expression import ColumnRef, arithmetic
from lakehouse_offload.scan.reduce.aggregation import Aggregation, Measure
from lakehouse_offload.scan.reduce.top import Top, TopKey
from lakehouse_offload.scan.run import osds, row_groups
from lakehouse_offload.scan.run.executor import Scan

ROW_COUNT = 300_000
KEY = ColumnRef(pa.int64(), ("key",))
KEYS = pa.array(range(ROW_COUNT))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One row group, small enough for one object, in which each key appears twice."""
    folder = tmp_path_factory.mktemp("groups")
    rows = pa.table({"key": pa.concat_arrays([KEYS[: ROW_COUNT // 2]] * 2)})
    pq.write_table(rows, folder / "t.parquet", compression="zstd")
    return folder


def counted_groups(table):
    """Return the batches of a count by key, having checked them."""
    columns = table.source.columns
    count = Aggregation(columns, [KEY], [Measure("Rows", None, pa.int64())])
    batches = list(Scan(table.source, columns, reduction=count).batches())
    partials = pa.Table.from_batches(batches).rename_columns(["key", "rows"])
    merged = partials.group_by("key").aggregate([("rows", "sum")])
    assert merged["rows_sum"].to_pylist() == [2] * (ROW_COUNT // 2)
    return batches


def test_too_many_groups_come_in_several_partial_results(side, folder, monkeypatch):
    monkeypatch.setattr(row_groups, "_REPLY_BYTES", 1)
    table = side.place(lo.open_parquet(folder, side.properties))
    with side.reading():
        batches = counted_groups(table)
    assert len(batches) > 1
    assert max(map(len, batches)) < ROW_COUNT // 2


def test_the_client_goes_on_from_where_an_osd_stopped(cluster, folder, monkeypatch):
    table = lo.open_parquet(folder, cluster.properties)
    lo.copy_to_pool(table)
    answers = []

    def only_once(*arguments):
        if answers:
            raise lo.NotOffloadableError("cut off")
        answers.append(call_scan(*arguments))
        return answers[0]

    monkeypatch.setattr(row_groups, "_REPLY_BYTES", 1)
    monkeypatch.setattr(osds, "call_scan", only_once)
    with pytest.warns(lo.OffloadWarning, match="cut off"):
        counted_groups(table)
    assert 0 < answers[0].next_row < ROW_COUNT


def test_a_sum_that_leaves_its_range_is_an_error(side, folder):
    source = side.place(lo.open_parquet(folder, side.properties)).source
    square = arithmetic("*", KEY, KEY, pa.int32())
    squares = Aggregation(source.columns, [], [Measure("Sum", square, pa.decimal128(38, 0))])
    with pytest.raises(lo.OutOfRangeError):
        Scan(source, source.columns, reduction=squares).to_table()


def test_the_cutoff_tightens_so_that_later_row_groups_return_few_rows(side, tmp_path):
    values = pc.random(40_000, initializer=1)
    for start in range(0, len(values), 1000):
        pq.write_table(pa.table({"x": values[start : start + 1000]}), tmp_path / f"{start}.parquet")
    source = side.place(lo.open_parquet(tmp_path, side.properties)).source
    top = Top(source.columns, [TopKey("x", descending=False, nulls_first=False)], 10)
    with side.reading():
        found = Scan(source, source.columns, reduction=top).to_table()["x"]
    assert found.sort()[:10].to_pylist() == values.sort()[:10].to_pylist()
    assert len(found) < 100
