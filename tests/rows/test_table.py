"""Reading, changing and flushing rows, and what each kind of reader then sees."""

import pickle
import uuid

import deltalake
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import lakehouse_offload as lo
from lakehouse_offload.formats.tables import source_of
from lakehouse_offload.model.source import pinned
from lakehouse_offload.scan.plan.open_file import OpenFile
from lakehouse_offload.scan.run.executor import Scan
from tests.lakes import LAKES, DeltaLake, IcebergLake, is_aligned, numbered
from tests.rows.helpers import by_id, current, raw_objects


def change_some(rows):
    """Return the table that results."""
    wanted = by_id(numbered(0, 30))
    rows.update({"id": 1}, {"text": "first"})
    rows.update({"id": 1}, {"part": "p0"})
    rows.delete({"id": 4})
    rows.upsert(pa.table({"id": [7, 99], "part": ["p2", "new"], "text": ["seven", None]}))
    del wanted[4]
    return wanted | {
        1: {"id": 1, "part": "p0", "text": "first"},
        7: {"id": 7, "part": "p2", "text": "seven"},
        99: {"id": 99, "part": "new", "text": None},
    }


def test_changes_are_seen_at_once_and_committed_by_a_flush(lake, rows):
    version, files = lake.version(), lake.files()
    wanted = change_some(rows)
    assert [rows.get({"id": n}) for n in (1, 2, 4, 99, 100)] == list(
        map(wanted.get, (1, 2, 4, 99, 100))
    )
    assert current(lake) == wanted
    assert (lake.version(), by_id(lake.rows())) == (version, by_id(numbered(0, 30)))
    assert lo.status(rows.table).rows.pending_rows == 4

    report = rows.flush()
    assert (
        report.rows_written,
        report.rows_deleted,
        report.files_rewritten + report.delete_files_written,
    ) == (3, 1, 1)
    assert by_id(lake.rows()) == current(lake) == wanted
    assert len(set(files) - set(lake.files())) == isinstance(lake, DeltaLake)
    assert all(map(is_aligned, set(lake.files()) - set(files)))
    assert lo.status(rows.table).rows.pending_rows == 0
    assert rows.get({"id": 1}) == wanted[1]
    version = lake.version()
    assert rows.flush().rows_written == 0
    assert lake.version() == version == lake.version(rows.table)


@pytest.mark.parametrize(
    ("condition", "ids"),
    [
        ("part = 'p1' and id < 12", [10]),
        ("part = 'p0' and id < 5", [0, 1, 3]),
        ("text is null", [99]),
        ("text = 'row 919'", []),
        ("id in (4, 7, 8)", [7, 8]),
        ("part = 'new' or text = 'seven'", [7, 99]),
    ],
)
def test_a_pending_key_masks_its_row_whatever_the_filter(lake, rows, condition, ids):
    change_some(rows)
    for mode, offloaded in [("auto", 3), ("never", 0)]:
        with lo.profile() as profile:
            found = lake.offloaded_rows(condition, **{"offload.mode": mode})
        assert sorted(found["id"].to_pylist()) == ids
        assert (profile.row_objects_offloaded, profile.row_objects_local) == (
            offloaded,
            3 - offloaded,
        )


def test_filters_and_projections_run_in_the_osds(lake, rows):
    texts = [uuid.uuid4().hex * 8 for _ in range(2000)]
    rows.upsert(pa.table({"id": range(100, 2100), "part": ["p0"] * 2000, "text": texts}))
    dataset = lo.to_dataset(rows.table)

    def received(**options):
        with lo.profile() as profile:
            dataset.to_table(**options)
        return profile.bytes_received

    assert received(filter=pc.field("id") == 500) < received() / 3
    assert received(columns=["part"]) < received() / 3


def test_every_reader_sees_pending_rows(lake, rows):
    import duckdb
    import polars as pl

    dataset = lo.to_dataset(rows.table)
    wanted = change_some(rows)
    ids = sorted(wanted)
    with lo.profile() as profile:
        assert dataset.count_rows() == 30
        answer = lo.sql("select count(*) n, max(id) top, sum(id) total from t", t=rows.table)
    assert answer.to_pylist() == [{"n": 30, "top": 99, "total": sum(ids)}]
    assert profile.files_answered == 0
    top = lo.sql("select id from t order by id desc limit 2", t=rows.table)
    assert top["id"].to_pylist() == [99, 29]
    assert by_id(pa.concat_tables(f.to_table() for f in dataset.get_fragments())) == wanted
    assert [n for (n,) in duckdb.sql("select id from dataset order by id").fetchall()] == ids
    assert sorted(pl.scan_pyarrow_dataset(dataset).collect()["id"]) == ids
    source = source_of(rows.table)
    assert Scan(source, source.columns, limit=30).to_table().num_rows == 30
    if isinstance(lake, IcebergLake):
        scan = rows.table.scan()
        assert (scan.count(), by_id(scan.to_arrow_batch_reader().read_all())) == (30, wanted)
        assert scan.to_arrow().schema == lake.rows().schema
    else:
        assert rows.table.count() == 30
        only = rows.table.to_pyarrow_table(partitions=[("part", "=", "p0")])
        assert sorted(by_id(only)) == [n for n in ids if wanted[n]["part"] == "p0"]


def test_a_pinned_source_stays_as_it_was(tmp_path, cluster):
    lake = DeltaLake(tmp_path, cluster=cluster)
    rows = lo.enable_rows(lake.create(numbered(0, 30)), "id")
    wanted = change_some(rows)
    source = pickle.loads(pickle.dumps(pinned(source_of(rows.table))))
    rows.delete({"id": 99})
    rows.flush()
    assert by_id(Scan(source, source.columns).to_table()) == wanted


def test_a_named_snapshot_has_committed_rows_only(lake, rows):
    change_some(rows)
    if isinstance(lake, IcebergLake):
        named = rows.table.scan(snapshot_id=rows.table.current_snapshot().snapshot_id)
    else:
        named = lo.DeltaTable(lake.location, lake.version(), properties=lake.properties)
    read = named.to_arrow if isinstance(lake, IcebergLake) else named.to_pyarrow_table
    assert by_id(read()) == by_id(numbered(0, 30))
    lo.open_rows(lake.offloaded()).flush()
    assert by_id(read()) == by_id(numbered(0, 30))


def test_handles_from_before_a_flush_reload(lake, rows):
    reader, writer = lake.offloaded(), lo.open_rows(lake.offloaded())
    wanted = change_some(rows)
    rows.flush()
    writer.update({"id": 1}, {"part": "p2"})
    wanted[1]["part"] = "p2"
    assert by_id(lo.to_dataset(reader).to_table()) == wanted
    lo.disable_rows(rows.table)
    assert by_id(lo.to_dataset(reader).to_table()) == wanted
    with pytest.raises(lo.InvalidInputError, match="has no row objects"):
        writer.delete({"id": 1})


def test_pending_rows_win_over_concurrent_writes(lake, rows, concurrent_for):
    concurrent_for(3_600_000)
    rows.upsert([{"id": 50, "part": "p0", "text": "ours"}])
    lake.append(numbered(50, 52))
    rows.update({"id": 51}, {"text": "found"})
    assert [current(lake)[n]["text"] for n in (50, 51)] == ["ours", "found"]
    rows.flush()
    assert [by_id(lake.rows())[n]["text"] for n in (50, 51)] == ["ours", "found"]


def test_a_row_without_a_key_is_not_masked(lake, rows):
    lake.append(pa.table({"id": pa.nulls(1, pa.int64()), "part": ["p1"], "text": ["no key"]}))
    lo.restripe(lake.offloaded())
    wanted = change_some(rows) | {None: {"id": None, "part": "p1", "text": "no key"}}
    assert current(lake) == wanted
    rows.flush()
    assert by_id(lake.rows()) == wanted


def test_writes_through_our_handle_flush_first(lake, rows):
    wanted = change_some(rows)
    rows.table.delete("text = 'first'")
    del wanted[1]
    assert by_id(lake.rows()) == wanted
    rows.delete({"id": 2})
    lake.append_aligned(numbered(2, 3))
    assert current(lake) == by_id(lake.rows()) == wanted
    rows.update({"id": 3}, {"text": "overruled"})
    if isinstance(lake, IcebergLake):
        lake.offloaded().upsert(numbered(3, 4), ["id"])
    else:
        lake.offloaded().update(new_values={"text": wanted[3]["text"]}, predicate="id = 3")
    assert current(lake) == wanted


def test_a_full_object_flushes_the_table(lake):
    lake.create(numbered(0, 1))
    rows = lo.enable_rows(lake.offloaded(), "id", objects=1)
    rows.upsert(pa.table({"id": range(20), "text": ["x" * 900_000] * 20}))
    assert 0 < lake.rows().num_rows < 20
    assert pc.binary_length(lake.offloaded_rows()["text"].cast(pa.string())).to_pylist() == (
        [900_000] * 20
    )


def test_a_full_object_that_cannot_be_flushed_says_so(tmp_path, cluster):
    lake = DeltaLake(tmp_path, cluster=cluster)
    rows = lo.enable_rows(lake.create(numbered(0, 1)), "id", objects=1)
    lake.open().alter.set_table_properties({"delta.appendOnly": "true"})
    rows.upsert(pa.table({"id": range(8), "text": ["x" * 900_000] * 8}))
    with pytest.raises(lo.OffloadError, match=r"is full.*appendOnly"):
        rows.upsert([{"id": 8, "text": "x" * 900_000}])
    assert sorted(current(lake)) == list(range(8))


def test_composite_keys(lake):
    lake.create(pa.table({"a": [1, 1, 2, 2], "b": ["x", "y", "x", "y"], "n": [0, 1, 2, 3]}))
    rows = lo.enable_rows(lake.offloaded(), ["a", "b"])
    rows.update({"b": "y", "a": 1}, {"n": 10})
    rows.delete(pa.table({"a": [2], "b": ["x"]}))
    rows.upsert(pa.table({"a": [3, 3], "b": ["x", "x"], "n": [4, 5]}))
    assert rows.get({"a": 1, "b": "x"})["n"] == 0
    assert sorted(lake.offloaded_rows()["n"].to_pylist()) == [0, 3, 5, 10]
    rows.flush()
    assert sorted(lake.rows()["n"].to_pylist()) == [0, 3, 5, 10]


@pytest.mark.parametrize("kind", LAKES)
def test_on_ceph_every_row_group_stays_offloaded(kind, tmp_path, cluster, ceph_location):
    lake = LAKES[kind](tmp_path, f"{ceph_location}/t", cluster)
    lake.create(numbered(0, 30), ["part"])
    lo.restripe(lake.offloaded())
    rows = lo.enable_rows(lake.offloaded(**{"offload.mode": "always"}), ["id"])
    wanted = change_some(rows)
    for _ in range(2):
        with lo.profile() as profile:
            assert by_id(lo.to_dataset(rows.table).to_table()) == wanted
        assert (profile.row_groups_local, profile.row_objects_offloaded) == (0, 16)
        assert profile.row_groups_offloaded >= 3
        rows.flush()
    assert by_id(lake.rows()) == wanted


BAD_CALLS = [
    (lambda r: r.update({"id": 1}, {"n": "3"}), "'n' is int32, which '3' is not"),
    (lambda r: r.update({"id": 1}, {"n": 1.5}), "'n' is int32"),
    (lambda r: r.update({"id": 1}, {"n": True}), "'n' is int32"),
    (lambda r: r.update({"id": 1}, {"n": 2**31}), "does not fit the column 'n'"),
    (lambda r: r.update({"id": 1}, {"text": 5}), "'text' is"),
    (lambda r: r.update({"id": 1}, {"text": "\ud800"}), "does not fit"),
    (lambda r: r.update({"id": 1}, {"txet": "a"}), "did you mean 'text'"),
    (lambda r: r.update({"id": 1}, {"n": None}), "'n' is required"),
    (lambda r: r.update({"id": 1}, {"id": 2}), "cannot change"),
    (lambda r: r.update({"id": 1}, {}), "nothing to change"),
    (lambda r: r.update({"id": 1}, {"text": "x" * 2**20}), "the limit is 1,048,576"),
    (lambda r: r.update({"id": 1}, {"more": "x" * 600_000}), "more than 1,048,576"),
    (lambda r: r.update({"id": 404}, {"n": 1}), "no row with the key"),
    (lambda r: r.update({"id": 2}, {"n": 1}), "no row with the key"),
    (lambda r: r.update({}, {"n": 1}), "a key is a dict"),
    (lambda r: r.get(1), "a key is a dict"),
    (lambda r: r.get({"id": "1"}), "'id' is int64"),
    (lambda r: r.delete({"id": None}), "cannot be null"),
    (lambda r: r.delete({"id": 1, "n": 1}), "a key is a dict"),
    (lambda r: r.delete(pa.table({"n": [1]})), "keys have just"),
    (lambda r: r.upsert(pa.table({"id": [5, 6], "n": ["1", "2"]})), "'n' is int32, not string"),
    (lambda r: r.upsert(pa.table({"id": [5, 6], "n": [1, 2**40]})), "does not fit"),
    (lambda r: r.upsert(pa.table({"id": [5, 6], "n": [1, None]})), "'n' is required"),
    (lambda r: r.upsert(pa.table({"id": [5], "n": [1], "z": [1]})), "unknown column 'z'"),
    (lambda r: r.upsert(pa.table({"id": [5]})), "'n' is required"),
    (lambda r: r.upsert(pa.table({"n": [1]})), "key column 'id' is missing"),
    (lambda r: r.upsert(pa.table({"id": [5, None], "n": [1, 1]})), "holds nulls"),
    (
        lambda r: r.upsert(pa.table({"id": [5, 6], "n": [1, 1], "text": ["", "x" * 2**20]})),
        "row 2 takes",
    ),
    (lambda r: r.upsert("rows.csv"), "not a str"),
]


def test_bad_input_is_refused_before_anything_is_written(lake):
    fields = [
        ("id", "int64"),
        pa.field("n", "int32", False),
        ("text", "string"),
        ("more", "string"),
    ]
    given = [{"id": 1, "n": 1, "text": "x" * 600_000}, {"id": 2, "n": 2}]
    lake.create(pa.Table.from_pylist(given, pa.schema(fields)))
    rows = lo.enable_rows(lake.offloaded(), "id", objects=2)
    rows.delete({"id": 2})
    before = raw_objects(rows.table)
    for call, message in BAD_CALLS:
        with pytest.raises(lo.InvalidInputError, match=message):
            call(rows)
    assert raw_objects(rows.table) == before


def test_a_plain_delta_handle_needs_properties(tmp_path, cluster):
    lake = DeltaLake(tmp_path, cluster=cluster)
    wanted = change_some(lo.enable_rows(lake.create(numbered(0, 30)), "id"))
    plain = deltalake.DeltaTable(lake.location)
    assert by_id(lo.offload(plain, cluster.properties).to_pyarrow_table()) == wanted
    with pytest.raises(lo.UnreadableError, match="cannot reach the row objects"):
        lo.offload(plain).to_pyarrow_table()


def test_get_skips_by_statistics_and_bloom_filters(lake):
    lake.create(numbered(1000, 1010))
    rows = lo.enable_rows(lake.offloaded(), "id", objects=1)
    rows.upsert([{"id": number} for number in range(0, 200, 2)])
    rows.flush()
    with lo.profile() as absent:
        assert rows.get({"id": 101}) is None
    assert (absent.files_pruned, absent.row_groups_pruned, absent.row_groups_local) == (1, 1, 0)
    assert rows.get({"id": 100}) == {"id": 100, "part": None, "text": None}


def test_get_skips_pages_by_their_index(lake, monkeypatch):
    lake.create(numbered(0, 1)[:0])
    lake.append_aligned(numbered(0, 100_000))
    rows = lo.enable_rows(lake.offloaded(), "id", objects=1)
    tasks, narrow = [], OpenFile.narrow

    def recording(*arguments):
        tasks.append(narrow(*arguments))
        return tasks[-1]

    monkeypatch.setattr(OpenFile, "narrow", recording)
    assert rows.get({"id": 50_001})["part"] == "p0"
    assert [task.live_rows < task.row_count / 4 for task in tasks] == [True]
