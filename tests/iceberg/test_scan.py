"""pyiceberg's scan API gives what plain pyiceberg gives."""

import pickle

import pyarrow as pa
import pytest
from pyiceberg import expressions as e
from pyiceberg import types as t
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.table import DataScan, StaticTable

import lakehouse_offload as lo
from tests.iceberg.samples import NAN


def rows(*ids):
    return pa.table(
        {
            "id": ids,
            "Name": [f"n{n % 3}" for n in ids],
            "blob": [bytes([n]) for n in ids],
            "point": [{"x": n / 2, "tag": f"t{n}"} for n in ids],
            "items": [[{"sku": f"s{n}", "count": n}] for n in ids],
            "notes": pa.array(
                [[("k", {"a": n, "b": "b"})] for n in ids],
                pa.map_(pa.string(), pa.struct({"a": pa.int64(), "b": pa.string()})),
            ),
        }
    )


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """Snapshots: append, append (tag v1), delete, append. The branch `dev` forks from the first."""
    folder = tmp_path_factory.mktemp("warehouse")
    with SqlCatalog("plain", uri="sqlite:///:memory:", warehouse=str(folder)) as catalog:
        catalog.create_namespace("db")
        properties = {"write.parquet.row-group-limit": 2}
        table = catalog.create_table("db.t", rows(0).schema, properties=properties)
        table.update_schema().update_column("id", doc="the key").commit()
        table.append(rows(0, 1, 2, 3, 4))
        table.append(rows(5, 6, 7))
        table.delete("id = 1")
        table.append(rows(8, 9))
        first, second = (snapshot.snapshot_id for snapshot in table.snapshots()[:2])
        table.manage_snapshots().create_branch(first, "dev").create_tag(second, "v1").commit()
        table.append(rows(20), branch="dev")
        table.update_schema().add_column("later", t.StringType()).commit()
        yield table


def snapshot(table, index):
    return table.snapshots()[index].snapshot_id


SCANS = {
    "all": lambda table: table.scan(),
    "filtered": lambda table: table.scan("id > 2 and point.x < 4.5", ("Name", "id")),
    "positional": lambda table: table.scan("ID < 7", ("name", "POINT.TAG"), False, None, {}, 3),
    "nothing": lambda table: table.scan("id > 99"),
    "nothing-after-reading": lambda table: table.scan("Name = 'n05'"),
    "nested": lambda table: table.scan(selected_fields=("point.tag", "items.sku", "notes.a")),
    "long-names": lambda table: table.scan(selected_fields=("items.element.count", "notes.value")),
    "limit": lambda table: table.scan(limit=3),
    "chained": lambda table: table.scan().filter("id > 2").select("id").filter(e.LessThan("id", 9)),
    "case": lambda table: table.scan("NAME = 'n1'").with_case_sensitive(False).update(limit=1),
    "time-travel": lambda table: table.scan("id < 3", snapshot_id=snapshot(table, 0)),
    "tag": lambda table: table.scan().use_ref("v1"),
    "branch": lambda table: table.scan("id != 2").use_ref("dev"),
}


@pytest.mark.parametrize("name", SCANS)
def test_rows_order_and_schemas(plain, name):
    theirs, ours = SCANS[name](plain), SCANS[name](lo.offload(plain))
    assert isinstance(ours, DataScan)
    assert ours.to_arrow().schema == theirs.to_arrow().schema
    assert ours.to_arrow().equals(theirs.to_arrow(), check_metadata=True)
    streamed = ours.to_arrow_batch_reader().read_all()
    assert streamed.equals(theirs.to_arrow_batch_reader().read_all(), check_metadata=True)
    assert ours.count() == len(streamed)


def test_dictionary_columns(plain):
    names = ("Name", "blob", "id", "absent")
    theirs, ours = plain.scan("id > 2"), lo.offload(plain).scan("id > 2")
    for read in (
        lambda scan: scan.to_arrow(dictionary_columns=names),
        lambda scan: scan.to_arrow_batch_reader(dictionary_columns=names).read_all(),
    ):
        assert read(ours).schema == read(theirs).schema
        assert read(ours).to_pylist() == read(theirs).to_pylist()


@pytest.mark.parametrize(
    "read",
    [
        lambda table: table.scan("id >= 8").to_pandas()["id"].tolist(),
        lambda table: table.scan("id >= 8").to_polars()["id"].to_list(),
        lambda table: [
            n for (n,) in table.scan("id >= 8").to_duckdb("t").sql("select id from t").fetchall()
        ],
        lambda table: (
            table.incremental_append_scan(row_filter="id >= 8").to_pandas()["id"].tolist()
        ),
    ],
    ids=["pandas", "polars", "duckdb", "incremental"],
)
def test_other_outputs_are_offloaded(offload, plain, read):
    assert read(offload(plain)) == [8, 9]


def test_the_lazy_polars_frame_keeps_polars_rules(offload, create):
    import polars as pl

    frame = offload(create(id=[0, 1, 2], x=[1.0, NAN, 5.0])).to_polars()
    assert frame.filter(pl.col("x") > 2).select("id").collect()["id"].to_list() == [1, 2]


@pytest.mark.parametrize(
    ("narrow", "expected"),
    [
        (lambda scan, at: scan, [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]),
        (lambda scan, at: scan.from_snapshot_id_exclusive(at(0)), [5, 6, 7, 8, 9]),
        (lambda scan, at: scan.from_snapshot_id_inclusive(at(1)).filter("id != 6"), [5, 7, 8, 9]),
        (lambda scan, at: scan.to_snapshot_id_inclusive(at(0)).select("id"), [0, 1, 2, 3, 4]),
        (
            lambda scan, at: scan.from_snapshot_id_exclusive(at(0)).to_snapshot_id_inclusive(at(4)),
            [20],
        ),
    ],
)
def test_incremental_append_scans(plain, narrow, expected):
    theirs, ours = (
        narrow(table.incremental_append_scan(), lambda index: snapshot(plain, index)).to_arrow()
        for table in (plain, lo.offload(plain))
    )
    assert ours["id"].to_pylist() == expected
    assert ours.equals(theirs.sort_by("id"))


@pytest.mark.parametrize(
    ("scan", "theirs", "message"),
    [
        (lambda table: table.scan("nam = 'a'"), ValueError, "unknown column 'nam'.*'Name'"),
        (lambda table: table.scan(selected_fields=("point.z",)), ValueError, "'point.z'"),
        (lambda table: table.scan("items.count = 1"), ValueError, "inside a list"),
        (lambda table: table.scan("id = 'a'"), ValueError, "'id' of type long with 'a'"),
        (lambda table: table.scan("Name = 1"), TypeError, "'Name' of type string with 1"),
        (lambda table: table.scan("point = 1"), TypeError, "'point'"),
        (lambda table: table.scan("id like '1%'"), ValueError, "LIKE needs text"),
        (lambda table: table.scan("Name like '%a'"), ValueError, "only at the end"),
        (lambda table: table.scan().filter("id >"), ValueError, "malformed filter"),
        (lambda table: table.scan(["id > 1"]), TypeError, "not list"),
        (lambda table: table.scan(limit=-1), ValueError, "limit is -1"),
        (lambda table: table.scan(snapshot_id=7), ValueError, "Snapshot not found: 7"),
        (lambda table: table.scan().use_ref("deb"), ValueError, "ref=deb; did you mean 'dev'"),
        (lambda table: table.scan().use_ref("v1").use_ref("dev"), ValueError, "override"),
        (
            lambda table: table.incremental_append_scan(from_snapshot_id_exclusive=7),
            ValueError,
            "7 is not a parent ancestor",
        ),
        (
            lambda table: table.incremental_append_scan(to_snapshot_id_inclusive=7),
            ValueError,
            "not found: 7",
        ),
    ],
)
def test_bad_input_is_our_error_and_pyicebergs(plain, scan, theirs, message):
    with pytest.raises(lo.OffloadError, match=message) as caught:
        scan(lo.offload(plain)).to_arrow_batch_reader()
    assert isinstance(caught.value, theirs)


def test_a_scan_keeps_its_snapshot_while_its_table_moves_on(create):
    table = lo.offload(create(id=[1]))
    scan = table.scan()
    table.append(pa.table({"id": [2]}))
    assert (scan.count(), scan.filter("id > 0").count(), table.scan().count()) == (1, 1, 2)


def test_a_table_without_snapshots(catalog):
    table = catalog.create_table("db.t", rows(0).schema)
    for scan in (table.scan("id > 1"), table.incremental_append_scan()):
        assert scan.to_arrow().column_names == rows(0).column_names
        assert len(scan.to_arrow()) == scan.count() == 0


def test_a_static_table_stays_one_and_pickles(plain):
    static = StaticTable.from_metadata(plain.metadata_location)
    table = pickle.loads(pickle.dumps(lo.offload(static, {"offload.mode": "never"})))
    assert isinstance(table, StaticTable)
    assert type(static) is StaticTable
    assert table.offload_settings.mode == "never"
    assert pickle.loads(pickle.dumps(table.scan("id > 7"))).count() == 2
