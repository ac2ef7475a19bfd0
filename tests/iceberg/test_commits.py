"""Iceberg writes that meet other writers, and catalogs that refuse or do not answer."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg import exceptions
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.exceptions import CommitFailedException, ValidationException
from pyiceberg.io.pyarrow import _dataframe_to_data_files
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.typedef import Record
from pyiceberg.types import DecimalType, DoubleType, LongType, StringType

import lakehouse_offload as lo
from lakehouse_offload.errors import ConflictError, UnknownOutcomeError
from lakehouse_offload.formats.iceberg.write.commit import Commit
from lakehouse_offload.formats.iceberg.write.snapshots import PendingSnapshot
from lakehouse_offload.formats.iceberg.write.writer import IcebergWriter
from lakehouse_offload.model.predicate import TRUE, In
from lakehouse_offload.settings import Settings
from lakehouse_offload.writing.change import Change, NewFile, Operation, PositionDeletes
from lakehouse_offload.writing.files import WrittenFile
from tests.lakes import IcebergLake, numbered

SNAPSHOT_ISOLATION = {
    f"write.{kind}.isolation-level": "snapshot" for kind in ("delete", "update", "merge")
}


@pytest.fixture
def lake(tmp_path):
    return IcebergLake(tmp_path)


def ids(lake):
    return sorted(lake.offloaded_rows()["id"].to_pylist())


def with_ids(*numbers):
    return pa.concat_tables(numbered(number, number + 1) for number in numbers)


def unlisted_files(lake):
    """Return the data and Avro files that no snapshot needs."""
    needed = IcebergWriter(lake.open(), Settings()).referenced_names()
    return {path.name for path in lake.all_files() if path.suffix != ".json"} - needed


def before_commits(monkeypatch, *actions):
    """Run one action before each of the next commits reaches the catalog."""
    original, pending = SqlCatalog.commit_table, list(actions)

    def commit(*args):
        monkeypatch.setattr(SqlCatalog, "commit_table", original)
        try:
            pending.pop(0)()
        finally:
            if pending:
                monkeypatch.setattr(SqlCatalog, "commit_table", commit)
        return original(*args)

    monkeypatch.setattr(SqlCatalog, "commit_table", commit)


def delete_by_equality(lake, *keys):
    table = lake.open()
    location = f"{lake.location}/delete-{keys[0]}.parquet"
    field = pa.field("id", pa.int64(), metadata={"PARQUET:field_id": "1"})
    pq.write_table(pa.table([list(keys)], pa.schema([field])), location)
    file = DataFile.from_args(
        content=DataFileContent.EQUALITY_DELETES,
        file_path=location,
        file_format=FileFormat.PARQUET,
        partition=Record(),
        record_count=len(keys),
        file_size_in_bytes=len(table.io.new_input(location)),
        equality_ids=[1],
    )
    file.spec_id = 0
    source = IcebergWriter(table, Settings()).source
    change = Change([], [], "equality", Operation.FLUSH)
    Commit(table).send(PendingSnapshot(source, change, imported=[file]))


OURS = {
    "append": lambda table: table.append(with_ids(9)),
    "delete": lambda table: table.delete("id = 1 or id = 7"),
    "overwrite": lambda table: table.overwrite(with_ids(9), "id = 1 or id = 7"),
    "upsert": lambda table: table.upsert(with_ids(7), ["id"]),
}
THEIRS = {
    "append around": lambda lake: lake.append(with_ids(6, 8)),
    "append a match": lambda lake: lake.append(with_ids(7)),
    "delete beside": lambda lake: lake.delete("id = 2"),
    "delete elsewhere": lambda lake: lake.delete("id = 4"),
    "equality beside": lambda lake: delete_by_equality(lake, 2),
    "equality elsewhere": lambda lake: delete_by_equality(lake, 4),
    "restripe": lambda lake: lo.restripe(lake.open()),
}


@pytest.mark.parametrize(
    ("ours", "theirs", "isolation", "expected"),
    [
        ("append", "delete beside", {}, [1, 3, 4, 9]),
        ("append", "restripe", {}, [1, 2, 3, 4, 9]),
        ("delete", "append around", {}, [2, 3, 4, 6, 8]),
        ("delete", "append a match", {}, ConflictError),
        ("delete", "append a match", SNAPSHOT_ISOLATION, [2, 3, 4, 7]),
        ("delete", "delete beside", SNAPSHOT_ISOLATION, ConflictError),
        ("delete", "delete elsewhere", {}, [2, 3]),
        ("delete", "equality beside", SNAPSHOT_ISOLATION, ConflictError),
        ("delete", "equality elsewhere", {}, [2, 3]),
        ("delete", "restripe", {}, ConflictError),
        ("overwrite", "append around", {}, [2, 3, 4, 6, 8, 9]),
        ("overwrite", "append a match", {}, ConflictError),
        ("overwrite", "append a match", SNAPSHOT_ISOLATION, [2, 3, 4, 7, 9]),
        ("upsert", "append around", {}, [1, 2, 3, 4, 6, 7, 8]),
        ("upsert", "append a match", SNAPSHOT_ISOLATION, ConflictError),
        ("upsert", "restripe", {}, [1, 2, 3, 4, 7]),
    ],
)
def test_a_write_that_loses_the_race(lake, monkeypatch, ours, theirs, isolation, expected):
    lake.create(with_ids(1, 2, 3), properties=isolation).append(with_ids(4))
    table, seen = lake.offloaded(), []
    before_commits(monkeypatch, lambda: (THEIRS[theirs](lake), seen.append(ids(lake))))
    if expected is ConflictError:
        with pytest.raises(ValidationException) as raised:
            OURS[ours](table)
        assert isinstance(raised.value, ConflictError)
        assert ids(lake) == seen[0]
    else:
        OURS[ours](table)
        assert ids(lake) == expected
        assert table.metadata_location == lake.version()
    assert unlisted_files(lake) == set()


def test_a_handle_that_is_behind_by_a_restripe_can_delete(lake):
    lake.create(with_ids(1, 2))
    table = lake.offloaded()
    lo.restripe(lake.open())
    table.delete("id = 1")
    assert ids(lake) == [2]


def test_a_delete_that_found_nothing_still_conflicts_with_a_match(lake):
    lake.create(with_ids(1))
    table = lake.offloaded()
    lake.append(with_ids(7))
    with pytest.raises(ConflictError, match="added rows"), pytest.warns(match="did not match"):
        table.delete("id = 7")


def test_filters_are_validated_as_they_were_read(lake):
    def priced(key, price):
        return pa.table({"id": [key], "price": pa.array([Decimal(price)], pa.decimal128(9, 2))})

    lake.create(priced(1, 20))
    table = lake.offloaded()
    lake.append(priced(2, 1))
    lake.open().update_schema().rename_column("price", "cost").commit()
    lake.open().maintenance.expire_snapshots().by_id(table.current_snapshot().snapshot_id).commit()
    table.delete("PRICE > 10.5", case_sensitive=False)
    assert ids(lake) == [2]


@pytest.mark.parametrize("version", ["1", "2"])
def test_a_retry_keeps_the_spec_and_the_data_files(lake, monkeypatch, version):
    def evolve():
        lake.open().update_spec().remove_field("part").add_identity("text").commit()
        lake.append(numbered(3, 4))

    lake.create(numbered(0, 1).slice(0, 0), ["part"], properties={"format-version": version})
    written = []
    before_commits(monkeypatch, lambda: (written.extend(lake.stored_files()), evolve()))
    lake.offloaded().append(numbered(0, 3))
    tasks = [task for task in lake.open().scan().plan_files() if task.file.spec_id == 1]
    assert {task.file.file_path for task in tasks} == set(map(str, written))
    assert lake.rows().sort_by("id").to_pylist() == numbered(0, 4).to_pylist()


def test_a_whole_transaction_is_applied_again(lake, monkeypatch):
    lake.create(numbered(0, 3))
    before_commits(monkeypatch, *(lambda n=n: lake.append(with_ids(n)) for n in (20, 21)))
    with lake.offloaded().transaction() as transaction:
        transaction.set_properties(owner="us")
        transaction.append(numbered(3, 6))
        transaction.update_schema().add_column("more", StringType()).commit()
        transaction.update_spec().add_identity("more").commit()
        transaction.overwrite(pa.table({"id": [7], "more": ["m"]}), "id = 0 or id = 4")
        transaction.append(with_ids(30), branch="side")
        transaction.append(with_ids(40), branch=None)
    table = lake.open()
    assert lake.ids() == [1, 2, 3, 5, 7, 20, 21]
    assert table.properties["owner"] == "us"
    assert table.scan().use_ref("side").to_arrow()["id"].to_pylist() == [30]
    assert table.snapshots()[-1].parent_snapshot_id == table.current_snapshot().snapshot_id
    assert table.current_snapshot().summary["total-records"] == "7"
    assert unlisted_files(lake) == set()


def test_two_changes_of_the_schema_conflict(lake):
    lake.create(numbered(0, 3))
    transaction = lake.offloaded().transaction()
    transaction.update_schema().add_column("ours", LongType()).commit()
    transaction.append(pa.table({"id": [3], "ours": [1]}))
    lake.open().update_schema().add_column("theirs", StringType()).commit()
    with pytest.raises(CommitFailedException):
        transaction.commit_transaction()
    assert unlisted_files(lake) == set()


def test_a_column_that_became_required_conflicts(lake):
    lake.create(numbered(0, 3))
    table = lake.offloaded()
    with lake.open().update_schema(allow_incompatible_changes=True) as schema:
        schema.update_column("text", required=True)
    with pytest.raises(ConflictError, match="'text' to be required"):
        table.append(pa.table({"id": [3]}))


def test_a_snapshot_of_pyiceberg_is_never_moved_to_another_parent(lake):
    lake.create(numbered(0, 1), properties={"format-version": "1"})
    table = lake.offloaded()
    transaction = table.transaction()
    transaction.append(with_ids(1))
    with transaction.update_snapshot().overwrite() as producer:
        for file in _dataframe_to_data_files(table.metadata, with_ids(2), table.io):
            producer.append_data_file(file)
    lake.append(with_ids(3))
    with pytest.raises(CommitFailedException):
        transaction.commit_transaction()
    assert lake.ids() == [0, 3]


def test_a_branch_keeps_its_retention_and_does_not_stop_main(lake, monkeypatch):
    plain = lake.create(numbered(0, 1))
    kept = {"max_ref_age_ms": 10**9, "max_snapshot_age_ms": 10**8, "min_snapshots_to_keep": 9}
    start = plain.current_snapshot().snapshot_id
    plain.manage_snapshots().create_branch(start, "audit", **kept).commit()
    before_commits(monkeypatch, lambda: lake.offloaded().append(with_ids(2), branch="audit"))
    lake.offloaded().append(with_ids(1))
    assert lake.ids() == [0, 1]
    before_commits(monkeypatch, lambda: lake.offloaded().append(with_ids(3), branch="audit"))
    with lake.offloaded().transaction() as transaction:
        transaction.update_snapshot(branch="audit").fast_append().commit()
    assert {name: getattr(lake.open().refs()["audit"], name) for name in kept} == kept


def test_retries_end_when_the_table_says(lake, monkeypatch):
    lake.create(numbered(0, 1), properties={"commit.retry.num-retries": "1"})
    before_commits(monkeypatch, *(lambda n=n: lake.append(with_ids(n)) for n in (1, 2)))
    with pytest.raises(CommitFailedException, match="each attempt"):
        lake.offloaded().append(with_ids(9))
    assert (lake.ids(), unlisted_files(lake)) == ([0, 1, 2], set())


@pytest.mark.parametrize(
    ("error", "raised", "kept"),
    [
        (exceptions.ForbiddenError("no"), exceptions.ForbiddenError, False),
        (exceptions.ServiceUnavailableError("later"), UnknownOutcomeError, True),
        (TimeoutError(), exceptions.CommitStateUnknownException, True),
    ],
)
def test_files_go_only_if_the_commit_certainly_failed(lake, monkeypatch, error, raised, kept):
    def fail():
        raise error

    lake.create(numbered(0, 1))
    before_commits(monkeypatch, fail)
    with pytest.raises(raised) as caught:
        lake.offloaded().append(with_ids(9))
    assert isinstance(caught.value, lo.OffloadError)
    assert len(unlisted_files(lake)) == (3 if kept else 0)


def test_a_transaction_that_is_left_by_an_error_leaves_no_files(lake):
    lake.create(numbered(0, 3))
    files = lake.all_files()
    transaction = lake.offloaded().transaction()
    transaction.overwrite(with_ids(9), "id = 1")
    with pytest.raises(ZeroDivisionError), transaction:
        raise ZeroDivisionError
    assert lake.all_files() == files


def test_of_two_creators_one_fails_cleanly(lake):
    catalog = lo.load_catalog("test", **lake.properties)
    transaction = catalog.create_table_transaction(lake.name, numbered(0, 1).schema, lake.location)
    transaction.append(with_ids(9))
    lake.create(with_ids(1))
    with pytest.raises(ConflictError, match="already exists"):
        transaction.commit_transaction()
    assert (lake.ids(), unlisted_files(lake)) == ([1], set())


def test_racing_appends_all_land(lake):
    lake.create(numbered(0, 1))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: lake.offloaded().append(with_ids(number)), range(1, 9)))
    assert (lake.ids(), unlisted_files(lake)) == (list(range(9)), set())


def test_a_marked_change_does_not_follow_a_rollback(lake):
    table = lake.create(numbered(0, 1))
    start = table.current_snapshot().snapshot_id
    table.append(with_ids(1))
    writer = IcebergWriter(lake.open(), Settings())
    table.manage_snapshots().rollback_to_snapshot(start).commit()
    with pytest.raises(ConflictError, match="rolled back"):
        writer.commit(Change([], [], "flush", Operation.FLUSH, marker=("epoch", 1)))


def test_position_deletes_conflict_only_over_the_same_row(lake):
    def deletion(position):
        writer = IcebergWriter(lake.open(), Settings())
        (task,) = writer.source.plan(TRUE)
        location = f"{lake.location}/positions-{len(lake.all_files())}.parquet"
        columns = [("file_path", pa.string(), 2147483546), ("pos", pa.int64(), 2147483545)]
        fields = [pa.field(n, t, False, {"PARQUET:field_id": str(i)}) for n, t, i in columns]
        pq.write_table(pa.table([[task.location], [position]], pa.schema(fields)), location)
        size = len(writer.source.io.new_input(location))
        file = NewFile(WrittenFile(location, size, 1, [4], []), writer.partition_of(task))
        change = Change([], [], "positions", Operation.UPSERT, In(("id",), (position,)))
        return lambda: writer.commit(replace(change, deletes=[PositionDeletes(file, task)]))

    lake.create(numbered(0, 4))
    first, other, same, late = map(deletion, [0, 1, 0, 2])
    first()
    other()
    with pytest.raises(ConflictError, match="deleted or changed rows"):
        same()
    assert lake.ids() == ids(lake) == [2, 3]
    lo.restripe(lake.open())
    with pytest.raises(ConflictError):
        late()
    assert lake.open().current_snapshot().summary["total-delete-files"] == "0"


def test_files_of_others_are_added_once_and_never_deleted(lake, tmp_path):
    lake.create(numbered(0, 1).slice(0, 0), ["part"])
    good, mixed = f"{tmp_path}/good.parquet", f"{tmp_path}/mixed.parquet"
    pq.write_table(with_ids(0, 3), good)
    pq.write_table(pa.table({"id": [1, 2], "part": ["p1", None]}), mixed)
    first, second = lake.offloaded(), lake.offloaded()
    first.add_files([good])
    with pytest.raises(ConflictError, match=r"good\.parquet"):
        second.add_files([good])
    with pytest.raises(ValueError, match="already referenced"):
        first.add_files([good])
    with pytest.raises(lo.OffloadError, match="partition field 'part'"):
        first.add_files([mixed])
    assert lake.rows("part = 'p0'")["id"].to_pylist() == [0, 3]


@pytest.mark.parametrize("deleted", [2, 20_000])
def test_rows_that_equality_deletes_took_stay_gone(lake, deleted):
    lake.create(numbered(0, 1)[:0], properties={"write.parquet.row-group-limit": "5000"})
    lake.offloaded().append(numbered(0, 30_000))
    delete_by_equality(lake, *range(deleted))
    result = lake.offloaded().upsert(with_ids(1, 29_998), ["id"])
    assert (result.rows_updated, result.rows_inserted) == (0, 1)
    lake.offloaded().delete("id = 29999")
    assert ids(lake) == [1, *range(deleted, 29_999)]


@pytest.mark.parametrize("is_match", [False, True])
@pytest.mark.parametrize(
    ("narrow", "wide", "values"),
    [
        (pa.int32(), LongType(), [0, 1, 2**40]),
        (pa.float32(), DoubleType(), [0.0, 1.0, 1 + 1e-12]),
        (pa.decimal128(3, 0), DecimalType(20, 0), [Decimal(0), Decimal(1), Decimal(10**19)]),
    ],
)
def test_rows_of_a_column_that_was_widened_meanwhile(lake, narrow, wide, values, is_match):
    ours = pa.table({"id": [1, 2], "x": pa.array([values[1]] * 2, narrow)})
    lake.create(ours[:0])
    behind = lake.offloaded()
    with lake.open().update_schema() as change:
        change.update_column("x", wide)
    theirs = [values[0], values[1] if is_match else values[0], values[2]]
    lake.append(pa.table({"id": [1, 1, 1], "x": theirs}))
    with pytest.raises(ConflictError) if is_match else nullcontext():
        behind.upsert(ours, ["id", "x"])
    assert ids(lake) == [1, 1, 1] + [1, 2] * (not is_match)


@pytest.mark.parametrize("at_the_catalog", [False, True])
def test_a_new_column_never_takes_the_id_of_a_dropped_one(lake, monkeypatch, at_the_catalog):
    lake.create(pa.table({"id": [1]}))

    def theirs():
        lake.open().update_schema().add_column("theirs", StringType()).commit()
        lake.open().update_schema().delete_column("theirs").commit()

    transaction = lake.offloaded().transaction()
    transaction.update_schema().add_column("ours", StringType()).commit()
    transaction.append(pa.table({"id": [2], "ours": ["a"]}))
    if at_the_catalog:
        before_commits(monkeypatch, theirs)
    else:
        theirs()
    with pytest.raises(ConflictError, match="schema"):
        transaction.commit_transaction()
    assert lake.offloaded_rows().to_pylist() == [{"id": 1}]
    assert unlisted_files(lake) == set()
