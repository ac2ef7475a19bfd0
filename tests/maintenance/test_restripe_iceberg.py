"""Restripes of Iceberg tables: snapshots, manifests, specs and merge-on-read deletes."""

import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg import types as t
from pyiceberg.manifest import ManifestContent
from pyiceberg.schema import Schema
from pyiceberg.table import StaticTable
from pyiceberg.table.snapshots import Snapshot
from pyiceberg.table.update import AddSnapshotUpdate, SetSnapshotRefUpdate

import lakehouse_offload as lo
from tests.iceberg.builder import TableBuilder
from tests.lakes import in_order, is_aligned, numbered, of_every_type
from tests.maintenance.test_concurrency import once_written

SCHEMA = Schema(t.NestedField(1, "id", t.LongType()), t.NestedField(2, "part", t.StringType()))


def entries(table, content=ManifestContent.DATA):
    manifests = [m for m in table.current_snapshot().manifests(table.io) if m.content == content]
    return [entry for manifest in manifests for entry in manifest.fetch_manifest_entry(table.io)]


def register(lake, builder):
    path = builder.folder / "00000-built.metadata.json"
    numbered = {"last_sequence_number": len(builder.snapshots)}
    path.write_text(builder.table().metadata.model_copy(update=numbered).model_dump_json())
    return lake.catalog.register_table(lake.name, str(path))


def publish(lake, builder):
    """Commit the builder's latest snapshot, as another engine would."""
    snapshot = Snapshot(**builder.snapshots[-1])
    main = SetSnapshotRefUpdate(ref_name="main", type="branch", snapshot_id=snapshot.snapshot_id)
    lake.catalog.commit_table(lake.open(), (), (AddSnapshotUpdate(snapshot=snapshot), main))


@pytest.fixture
def built(tmp_path):
    builder = TableBuilder(tmp_path, SCHEMA)
    builder.partition_by(("part", "identity"))
    builder.append(numbered(0, 12).to_pylist())
    builder.append(numbered(12, 24).to_pylist())
    return builder


@pytest.mark.parametrize("version", ["1", "2"])
def test_the_snapshot_is_a_replace_and_history_stays(iceberg, version):
    table = iceberg.create(numbered(0, 10), properties={"format-version": version})
    table.append(numbered(10, 20))
    start = table.current_snapshot()
    lo.restripe(table)
    summary = table.current_snapshot().summary
    assert summary.operation.value == "replace"
    counts = ["added-records", "deleted-records", "total-records", "total-data-files"]
    assert [summary[name] for name in counts] == ["20", "20", "20", "1"]
    assert [entry.sequence_number for entry in entries(table)] == [start.sequence_number]
    assert table.scan(snapshot_id=start.snapshot_id).to_arrow().equals(table.scan().to_arrow())
    table.append(numbered(20, 25))
    table.delete("id < 3")
    assert iceberg.ids() == list(range(3, 25))


def test_statistics_agree_with_those_of_pyiceberg(iceberg):
    rows = of_every_type().append_column("time", pa.array([1, 2, None], pa.time64("us")))
    rows = rows.append_column("uuid", pa.array([b"a" * 16, b"\xff" * 16, None], pa.uuid()))
    table = iceberg.create(rows)
    (theirs,) = (entry.data_file for entry in entries(table))
    lo.restripe(table)
    (ours,) = (entry.data_file for entry in entries(table))
    assert theirs.lower_bounds.items() <= ours.lower_bounds.items()
    assert theirs.upper_bounds.items() <= ours.upper_bounds.items()
    assert dict(ours.value_counts) == dict(theirs.value_counts)
    assert dict(ours.null_value_counts) == dict(theirs.null_value_counts)
    assert ours.column_sizes.keys() == theirs.column_sizes.keys()
    assert ours.split_offsets == [4]
    assert pq.read_metadata(ours.file_path).schema.equals(pq.read_metadata(theirs.file_path).schema)


def test_nan_is_counted_and_kept_out_of_the_bounds(iceberg):
    nan = float("nan")
    rows = pa.table({"x": [nan, nan, 1.0, nan, 5.0, None], "s": [{"y": nan}] * 6})
    table = iceberg.create(rows, properties={"write.parquet.row-group-limit": "2"})
    lo.restripe(table)
    (metrics,) = table.inspect.files()["readable_metrics"].to_pylist()
    x = metrics["x"]
    assert (x["nan_value_count"], x["lower_bound"], x["upper_bound"]) == (3, 1.0, 5.0)
    (entry,) = entries(table)
    assert entry.data_file.nan_value_counts[table.schema().find_field("s.y").field_id] == 6
    assert len(entry.data_file.split_offsets) == 3


def test_table_properties_are_honoured(iceberg, tmp_path):
    properties = {
        "write.parquet.compression-codec": "GZIP",
        "write.parquet.compression-level": "3",
        "write.data.path": f"{tmp_path}/elsewhere",
        "write.metadata.metrics.default": "counts",
        "write.metadata.metrics.column.text": "truncate(2)",
        "write.metadata.metrics.column.part": "none",
    }
    table = iceberg.create(numbered(0, 10), properties=properties)
    lo.restripe(table)
    (file,) = (entry.data_file for entry in entries(table))
    assert file.file_path.startswith(f"{tmp_path}/elsewhere/")
    assert pq.read_metadata(file.file_path).row_group(0).column(0).compression == "GZIP"
    assert (dict(file.lower_bounds), dict(file.upper_bounds)) == ({3: b"ro"}, {3: b"rp"})
    assert set(file.value_counts) == {1, 3}


def test_each_file_stays_under_its_own_spec(iceberg):
    table = iceberg.create(numbered(0, 12))
    table.update_spec().add_identity("part").commit()
    table.append(numbered(12, 24))
    table.update_spec().remove_field("part").add_field("id", "bucket[2]").commit()
    table.append(numbered(24, 36))
    specs = sorted(entry.data_file.spec_id for entry in entries(table))
    lo.restripe(table)
    assert sorted(entry.data_file.spec_id for entry in entries(table)) == specs
    assert sorted(iceberg.rows("part = 'p1'")["id"].to_pylist()) == list(range(1, 36, 3))
    assert [iceberg.rows(f"id = {n}").num_rows for n in (5, 17, 29)] == [1, 1, 1]


@pytest.mark.parametrize("version", [1, 2])
def test_files_partitioned_by_a_column_that_was_dropped(iceberg, tmp_path, version):
    builder = TableBuilder(tmp_path, SCHEMA, version)
    builder.partition_by(("part", "identity"))
    builder.append(numbered(0, 6).to_pylist())
    builder.partition_by(*[("part", "void")] * (version == 1))
    builder.append(numbered(6, 9).to_pylist())
    builder.evolve(SCHEMA.select("id"))
    table = lo.offload(register(iceberg, builder))
    assert lo.restripe(table).files_rewritten == 4
    table.overwrite(pa.table({"id": [9]}), "id < 2")
    assert sorted(table.scan().to_arrow()["id"].to_pylist()) == list(range(2, 10))


def test_evolved_columns_are_written_by_field_id(iceberg):
    table = iceberg.create(pa.table({"id": pa.array([1], pa.int32()), "a": ["a"], "b": ["b"]}))
    with table.update_schema() as schema:
        schema.update_column("id", t.LongType()).rename_column("a", "a b").delete_column("b")
    table.update_schema().add_column("b", t.StringType()).commit()
    lo.restripe(table)
    table.update_schema().rename_column("a b", "c").commit()
    assert iceberg.rows().to_pylist() == [{"id": 1, "c": "a", "b": None}]


def test_deletes_are_applied_and_their_files_dropped(iceberg, built):
    built.delete_positions(lambda row: row["id"] % 5 == 0)
    built.delete_keys(["id"], [{"id": 1}])
    built.delete_keys(["id"], [{"id": 2, "part": "p2"}], everywhere=False)
    built.append([{"id": 1, "part": "p1"}])
    table = register(iceberg, built)
    lo.restripe(table, where="part = 'p1'")
    assert in_order(iceberg.offloaded_rows()) == in_order(built.live())
    assert len(entries(table, ManifestContent.DELETES)) == 4
    lo.restripe(table)
    assert entries(table, ManifestContent.DELETES) == []
    assert in_order(iceberg.rows()) == in_order(built.live())
    assert lo.restripe(table).commits == 0


def test_a_file_whose_rows_are_all_deleted_just_goes(iceberg, built):
    built.delete_positions(lambda row: True)
    report = lo.restripe(register(iceberg, built))
    assert (report.files_rewritten, report.files_written, iceberg.files()) == (6, 0, [])


@pytest.mark.parametrize(
    "delete",
    [
        lambda builder: builder.delete_positions(lambda row: row["id"] == 4),
        lambda builder: builder.delete_keys(["id"], [{"id": 4}]),
        lambda builder: builder.delete_keys(["id"], [{"id": 4, "part": "p1"}], everywhere=False),
    ],
    ids=["position", "global equality", "equality in a partition"],
)
def test_a_delete_file_that_arrives_meanwhile_takes_effect(iceberg, built, delete):
    table = register(iceberg, built)
    lo.restripe(table, progress=once_written(lambda: (delete(built), publish(iceberg, built))))
    assert sorted(iceberg.offloaded_rows()["id"].to_pylist()) == [n for n in range(24) if n != 4]
    lo.restripe(table)
    assert iceberg.ids() == [n for n in range(24) if n != 4]
    assert all(map(is_aligned, iceberg.files()))


def test_a_rollback_of_applied_deletes_loses_no_row(iceberg, built):
    built.delete_positions(lambda row: row["id"] == 4)
    table = register(iceberg, built)
    roll_back = iceberg.open().manage_snapshots().set_current_snapshot(snapshot_id=2).commit
    lo.restripe(table, progress=once_written(roll_back))
    assert iceberg.ids() == list(range(24))


def test_a_file_that_is_listed_twice_keeps_both_sets_of_rows(iceberg, tmp_path):
    table = iceberg.create(numbered(0, 3))
    pq.write_table(numbered(3, 5), tmp_path / "twice.parquet")
    for _ in range(2):
        table.add_files([str(tmp_path / "twice.parquet")], check_duplicate_files=False)
    with pytest.warns(lo.OffloadWarning, match="more than once"):
        lo.restripe(table)
    assert iceberg.ids() == [0, 1, 2, 3, 3, 4, 4]


def test_a_file_of_other_rows_than_recorded_is_refused(iceberg, tmp_path):
    table = iceberg.create(numbered(0, 3))
    pq.write_table(numbered(0, 2), tmp_path / "other.parquet")
    shutil.copy(tmp_path / "other.parquet", iceberg.files()[0])
    with pytest.raises(lo.OffloadError, match="another number of rows"):
        lo.restripe(table)


def test_version_3_is_refused_and_pointed_to_copy(tmp_path):
    builder = TableBuilder(tmp_path, SCHEMA, version=3)
    builder.append([{"id": 1}])
    with pytest.raises(lo.OffloadError, match=r"row lineage.*lakehouse-offload copy"):
        lo.restripe(builder.table())


def test_a_static_table_is_refused(iceberg):
    table = StaticTable.from_metadata(iceberg.create(numbered(0, 3)).metadata_location)
    with pytest.raises(lo.OffloadError, match=r"no catalog.*lakehouse-offload copy"):
        lo.restripe(table)
