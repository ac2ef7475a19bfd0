"""Files as Spark reads them: names in any case, the legacy calendar, and no lossy conversion."""

import json
import math
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow.compute import field

import lakehouse_offload as lo
from lakehouse_offload.maintenance import copy
from tests.delta.builder import TableBuilder

INSTANT = pa.timestamp("us", "UTC")
LEGACY = {"version": "3.5.0", "legacyDateTime": "", "legacyINT96": "", "timeZone": "UTC"}
# As stored, and as Spark reads them. The year 1000 has a leap day only in the Julian calendar.
DAYS = {
    -719164: date(1, 1, 1),
    -354221: date(1000, 3, 1),
    -354220: date(1000, 3, 1),
    -141428: date(1582, 10, 4),
    -141427: date(1582, 10, 15),
    18262: date(2020, 1, 1),
}


def table_of(path, schema, rows, marks=None, stats=None, partition=None, **options):
    """Make a table of one file, whose columns need not be those of the log."""
    built = TableBuilder(path, pa.schema(schema), "none", partition or (), features=[])
    with pq.ParquetWriter(path / "a.parquet", rows.schema, store_schema=False, **options) as file:
        file.write_table(rows, row_group_size=2)
        file.add_key_value_metadata({f"org.apache.spark.{k}": v for k, v in (marks or {}).items()})
    size = (path / "a.parquet").stat().st_size
    add = {"path": "a.parquet", "size": size, "modificationTime": 0, "dataChange": True}
    built.commit({"add": {**add, "partitionValues": partition or {}, "stats": stats}})
    return path


def column(table, condition=None):
    return table.to_pyarrow_table(filters=condition)["v"].to_pylist()


def test_names_ignore_case_at_any_depth(side, tmp_path):
    schema = {"userid": "int64", "S": pa.list_(pa.struct({"éA": "int64"})), "day": "int64"}
    rows = pa.table({"userId": [5, 6], "s": [[{"Éa": 1}], None], "Day": [0, 0]})
    stats = '{"numRecords": 2, "minValues": {"userId": 5}, "nullCount": {"userId": 0}}'
    table_of(tmp_path, schema, rows, stats=stats, partition={"day": "7"})
    table = side.place(lo.DeltaTable(tmp_path, properties=side.properties))
    with side.reading():
        found = table.to_pyarrow_table(filters=field("userid") == 5)
    assert found.to_pylist() == [{"userid": 5, "S": [{"éA": 1}], "day": 7}]


def test_an_ambiguous_name_is_an_error(tmp_path):
    table_of(tmp_path, {"v": "int64", "w": "int64"}, pa.table({"v": [1], "V": [2], "w": [3]}))
    assert lo.DeltaTable(tmp_path).to_pyarrow_table(columns=["w"]).to_pylist() == [{"w": 3}]
    with pytest.raises(lo.UnreadableError, match=r"ambiguous.*'v' and 'V'"):
        column(lo.DeltaTable(tmp_path))


@pytest.mark.parametrize("regrouped", [False, True])
@pytest.mark.parametrize("kind", ["date", "micros", "millis", "int96"])
def test_legacy_calendar(kind, regrouped, side, tmp_path, monkeypatch):
    if regrouped:
        monkeypatch.setattr(copy, "_MAX_VERBATIM_BYTES", 0)
    stored, expected = pa.array(DAYS, pa.date32()), pa.array(DAYS.values())
    if kind != "date":
        stored = stored.cast(pa.timestamp("ms" if kind == "millis" else "us", "UTC"))
        expected = expected.cast(INSTANT)
    lists = pa.ListArray.from_arrays(range(len(stored) + 1), stored)
    schema = {"v": expected.type, "l": pa.list_(expected.type)}
    options = {"use_deprecated_int96_timestamps": kind == "int96", "write_page_index": True}
    table_of(tmp_path, schema, pa.table({"v": stored, "l": lists}), LEGACY, **options)
    table = side.place(lo.DeltaTable(tmp_path, properties=side.properties))
    values = expected.to_pylist()
    with side.reading():
        assert table.to_pyarrow_table().to_pylist() == [{"v": v, "l": [v]} for v in values]
        for value in expected:
            assert column(table, field("v") == value) == [v for v in values if v == value.as_py()]
        least = lo.sql("select min(v) v from t", t=table)
        first = lo.sql("select v from t order by v limit 1", t=table)
        assert least["v"].cast(expected.type)[0] == first["v"].cast(expected.type)[0] == expected[0]


def test_modern_values_are_still_pruned(tmp_path):
    days = pa.array([-719164, 1, 2, 3, 4, 5], pa.date32())
    table_of(tmp_path, {"v": days.type}, pa.table({"v": days}), LEGACY)
    with lo.profile() as profile:
        assert column(lo.DeltaTable(tmp_path), field("v") == days[2]) == [days[2].as_py()]
    assert profile.row_groups_pruned == 2


def test_log_statistics_may_be_in_either_calendar(tmp_path):
    bound = '{"v": "1582-10-14"}'
    stats = f'{{"numRecords":1,"minValues":{bound},"maxValues":{bound},"nullCount":{{"v":0}}}}'
    rows = pa.table({"v": pa.array([-141428], pa.date32())})
    table = lo.DeltaTable(table_of(tmp_path, rows.schema, rows, LEGACY, stats))
    assert column(table, field("v") == date(1582, 10, 4)) == [date(1582, 10, 4)]
    assert lo.sql("select max(v) v from t", t=table)["v"].to_pylist() == [date(1582, 10, 4)]


@pytest.mark.parametrize(
    ("marks", "int96", "seconds"),
    [
        ({"version": "2.4.8", "timeZone": "America/Los_Angeles"}, False, -422),
        ({"version": "3.0.3", "timeZone": "America/Los_Angeles"}, False, 0),
        ({"version": "3.0.3", "timeZone": "America/Los_Angeles"}, True, -422),
        ({"version": "3.5.0", "timeZone": "Europe/Paris", "legacyDateTime": ""}, False, 3039),
        ({"version": "3.5.0", "timeZone": "Europe/Paris", "legacyDateTime": ""}, True, 0),
        ({"version": "3.5.0", "timeZone": "GMT+8", "legacyINT96": ""}, True, 0),
        ({"timeZone": "Europe/Paris", "legacyDateTime": ""}, False, 0),
    ],
)
def test_markers_and_zones(marks, int96, seconds, tmp_path):
    stored = datetime(1800, 1, 1, tzinfo=timezone.utc)
    rows = pa.table({"v": [stored]})
    table_of(tmp_path, rows.schema, rows, marks, use_deprecated_int96_timestamps=int96)
    expected = stored + timedelta(seconds=seconds)
    assert column(lo.DeltaTable(tmp_path)) == [expected]
    (loose,) = lo.open_parquet(tmp_path / "a.parquet").to_table()["v"].to_pylist()
    assert loose.replace(tzinfo=timezone.utc) == expected


def test_an_old_timestamp_in_an_unknown_zone_is_refused(tmp_path):
    moments = [datetime(year, 1, 1, tzinfo=timezone.utc) for year in (1800, 1801, 1900, 2020)]
    rows = pa.table({"v": moments})
    table = lo.DeltaTable(table_of(tmp_path, rows.schema, rows, {"version": "2.4.8"}))
    with pytest.raises(lo.UnreadableError, match="writer's time zone"):
        column(table)
    properties = {"offload.spark.time-zone": "Europe/Paris"}
    for told in (
        lo.DeltaTable(tmp_path, properties=properties).to_pyarrow_dataset(),
        lo.open_parquet(tmp_path / "a.parquet", properties),
    ):
        assert told.to_table()["v"][0].as_py() == moments[0] + timedelta(seconds=3039)
    with pytest.raises(lo.InvalidInputError, match="did you mean 'Europe/Paris'"):
        column(lo.DeltaTable(tmp_path, properties={"offload.spark.time-zone": "Europe/Pari"}))
    modern = table_of(tmp_path / "modern", rows.schema, rows[2:], {"version": "2.4.8"})
    assert column(lo.DeltaTable(modern)) == moments[2:]


def test_a_restripe_stores_gregorian_dates_and_says_so(tmp_path):
    rows = pa.table({"V": pa.array(DAYS, pa.date32())})
    table = lo.DeltaTable(table_of(tmp_path, {"v": pa.date32()}, rows, LEGACY))
    lo.restripe(table)
    (file,) = table.file_uris()
    assert pq.read_table(file)["v"].to_pylist() == column(table) == list(DAYS.values())
    marks = {k: v for k, v in pq.read_metadata(file).metadata.items() if b"spark" in k}
    assert marks == {b"org.apache.spark.version": b"3.1.0"}


@pytest.mark.parametrize(
    ("kind", "fits", "does_not"),
    [
        (pa.float64(), 2**53, 2**53 + 1),
        (pa.float32(), 0.5, 0.1),
        (pa.decimal128(5, 1), Decimal("2.50"), Decimal("2.25")),
        (pa.int32(), 1, 2**31),
    ],
    ids=str,
)
def test_no_conversion_changes_a_value(kind, fits, does_not, side, tmp_path):
    good, bad = (
        side.place(
            lo.DeltaTable(
                table_of(tmp_path / name, {"v": kind}, pa.table({"v": [value]})),
                properties=side.properties,
            )
        )
        for name, value in (("good", fits), ("bad", does_not))
    )
    with side.reading():
        assert column(good) == [fits]
    with pytest.raises(lo.OffloadError, match='column "v"'):
        column(bad)


def test_a_delete_finds_legacy_dates_and_keeps_the_others(tmp_path):
    rows = pa.table({"V": pa.array(DAYS, pa.date32())})
    table = lo.DeltaTable(table_of(tmp_path, {"v": pa.date32()}, rows, LEGACY))
    assert table.delete("v = '1000-03-01'")["num_deleted_rows"] == 2
    (file,) = table.file_uris()
    kept = [day for day in DAYS.values() if day.year != 1000]
    assert pq.read_table(file)["v"].to_pylist() == column(table) == kept


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    "condition",
    ["t.v = s.v", 's.id = t.id and (t."v" > 5 or t.id = 9)', "t.id = s.id and t.p.w > 5"],
)
def test_a_merge_finds_nan_that_statistics_hide(condition, streamed, tmp_path):
    rows = pa.table({"id": [1, 2], "v": [1.0, math.nan], "p": [{"w": 1.0}, {"w": math.nan}]})
    bounds = {"v": 1.0, "p": {"w": 1.0}}
    stats = json.dumps({"numRecords": 2, "minValues": bounds, "maxValues": bounds})
    table = lo.DeltaTable(table_of(tmp_path, rows.schema, rows, stats=stats))
    merger = table.merge(rows.slice(1), condition, "s", "t", streamed_exec=streamed)
    merger.when_matched_delete().execute()
    assert column(table) == [1.0]
