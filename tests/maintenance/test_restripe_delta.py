"""Restripes of Delta tables: the log's actions, statistics and writer features."""

import json
from decimal import Decimal
from pathlib import Path

import deltalake
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lakehouse_offload as lo
from tests.delta.builder import TableBuilder
from tests.lakes import in_order, is_aligned, numbered, of_every_type
from tests.maintenance.test_concurrency import once_written

SCHEMA = numbered(0, 1).schema


def actions(lake, kind, version=None):
    return [action for name, action in lake.log(version) if name == kind]


def build(lake, features=("columnMapping", "deletionVectors"), **options):
    builder = TableBuilder(Path(lake.location), SCHEMA, features=list(features), **options)
    if not builder.partition_by:
        builder.append(numbered(0, 5))
        builder.append(numbered(5, 10))
    return builder


def test_the_commit_changes_no_data(delta):
    properties = {"delta.enableChangeDataFeed": "true", "delta.appendOnly": "true"}
    table = delta.create(numbered(0, 9), ["part"], properties=properties)
    lo.restripe(table)
    changes = actions(delta, "add") + actions(delta, "remove")
    assert [action["dataChange"] for action in changes] == [False] * 6
    assert table.load_cdf(starting_version=0).read_all().num_rows == 9
    table.load_as_version(0)
    assert table.scan().read_all().num_rows == 9


def test_statistics(delta):
    rows = of_every_type().append_column("nan", pa.array([1.0, float("nan"), None]))
    lo.restripe(delta.create(rows))
    (add,) = actions(delta, "add")
    statistics = json.loads(add["stats"], parse_float=Decimal)
    lower, upper = statistics["minValues"], statistics["maxValues"]
    assert statistics["numRecords"] == 3
    assert (lower["wide"], upper["wide"]) == (Decimal("1e-10"), Decimal("9" * 28))
    assert (lower["day"], upper["text"]) == ("1900-01-02", "ü" * 31 + "ý")
    assert (lower["local"], upper["instant"]) == (
        "1969-12-31T23:59:58.999",
        "2023-11-14T22:13:20.001Z",
    )
    assert statistics["nullCount"]["point"] == {"x": 1, "name": 2}
    assert "nan" not in lower | upper
    for condition in ["single > 2", "wide > 1", "cents = -1.5", "text > 'ü'", "point.x = 2"]:
        assert delta.rows(condition).num_rows == delta.offloaded_rows(condition).num_rows == 1


@pytest.mark.parametrize(
    ("properties", "indexed"),
    [
        ({"delta.dataSkippingNumIndexedCols": "1"}, {"id"}),
        ({"delta.dataSkippingStatsColumns": "text"}, {"text"}),
    ],
)
def test_only_indexed_columns_get_statistics(delta, properties, indexed):
    lo.restripe(delta.create(numbered(0, 3), properties=properties))
    assert set(json.loads(actions(delta, "add")[0]["stats"])["minValues"]) == indexed


def test_the_codec_in_use_is_kept(delta):
    zstd = deltalake.WriterProperties(compression="ZSTD")
    deltalake.write_deltalake(delta.location, numbered(0, 3), writer_properties=zstd)
    lo.restripe(delta.open())
    assert pq.read_metadata(delta.files()[0]).row_group(0).column(0).compression == "ZSTD"


@pytest.mark.parametrize("values", [["", None, "a"], [b"\x01\xff", None, b"a"]])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_partition_values_keep_their_spelling(delta, values, checkpointed):
    table = delta.create(pa.table({"id": [0, 1, 2], "p": values}), ["p"])
    before = sorted(repr(add["partitionValues"]) for add in actions(delta, "add"))
    if checkpointed:
        delta.append(pa.table({"id": [3], "p": values[2:]}))
        delta.open().create_checkpoint()
        Path(f"{delta.location}/_delta_log/{0:020}.json").unlink()
    rows = in_order(delta.rows())
    lo.restripe(table)
    assert sorted(repr(add["partitionValues"]) for add in actions(delta, "add")) == before
    assert in_order(delta.rows()) == rows


@pytest.mark.parametrize("mapping", ["name", "id"])
def test_mapped_columns_keep_their_physical_names_and_ids(delta, mapping):
    builder = build(delta, mapping=mapping, partition_by=["part"])
    builder.append(numbered(0, 4, parts=1).drop_columns("part"), partition={"part": "p0"})
    lo.restripe(delta.open())
    stored = pq.read_schema(delta.files()[0])
    ids = [field.metadata[b"PARQUET:field_id"] for field in stored]
    assert (stored.names, ids) == (["c-1", "c-3"], [b"1", b"3"])
    assert in_order(delta.rows()) == in_order(numbered(0, 4, parts=1))


def test_a_deletion_vector_is_applied(delta):
    build(delta).delete(0, [1])
    assert lo.restripe(delta.open()).files_rewritten == 2
    assert delta.ids() == [0, *range(2, 10)]
    assert all(map(is_aligned, delta.files()))


@pytest.mark.parametrize("before", [[], [1]])
def test_a_deletion_vector_that_arrives_meanwhile_is_not_undone(delta, before):
    builder = build(delta)
    if before:
        builder.delete(0, before)
    lo.restripe(delta.open(), progress=once_written(lambda: builder.delete(0, [1, 2])))
    assert delta.ids() == [0, *range(3, 10)]


def test_a_column_that_is_added_meanwhile_is_survived(delta):
    table = delta.create(numbered(0, 5))
    wider = numbered(5, 6).append_column("more", pa.array([1]))

    def widen():
        deltalake.write_deltalake(delta.location, wider, mode="append", schema_mode="merge")

    lo.restripe(table, progress=once_written(widen))
    assert delta.rows().select(["id", "more"]).sort_by("id")["more"].to_pylist() == [None] * 5 + [1]
    assert all(map(is_aligned, delta.files()))


@pytest.mark.parametrize("feature", ["rowTracking", "clustering", "icebergCompatV2", "madeUp"])
def test_other_writer_features_are_refused_by_name(delta, feature):
    builder = build(delta)
    features = {"readerFeatures": ["columnMapping"], "writerFeatures": ["columnMapping", feature]}
    builder.commit({"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}})
    files = delta.all_files()
    with pytest.raises(lo.OffloadError, match=rf"{feature}.*lakehouse-offload copy"):
        lo.restripe(delta.open())
    assert delta.all_files() == files
