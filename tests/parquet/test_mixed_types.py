"""Folders whose files differ in a column's type: pyarrow's rows, the true values, or an error."""

import math
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal

import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from pyarrow.compute import field

import lakehouse_offload as lo

MIDNIGHT, EVENING = datetime(2020, 1, 2), datetime(1969, 12, 31, 20, 4, 5, 6007)

# For each type, a value that many others can hold, then values that few can.
VALUES = {
    pa.null(): [None],
    pa.bool_(): [True],
    pa.int8(): [1, -128],
    pa.int32(): [1, 2**24 + 1],
    pa.int64(): [1, 2**53 + 1],
    pa.uint64(): [1, 2**64 - 1],
    pa.float32(): [1.0, 0.1],
    pa.float64(): [1.0, 2.25, 1e300, math.nan],
    pa.decimal128(5, 1): [Decimal(1), Decimal("-0.7")],
    pa.decimal128(30, 2): [Decimal(1), Decimal("2.25"), Decimal(10**25 + 1)],
    pa.string(): ["1", "01", "2020-01-02"],
    pa.binary(): [b"1", b"\xff"],
    pa.binary(1): [b"1"],
    pa.date32(): [date(2020, 1, 2)],
    pa.date64(): [date(2020, 1, 2)],
    pa.time32("ms"): [time(1)],
    pa.time64("us"): [time(1), time(1, 2, 3, 4)],
    pa.timestamp("s", "Asia/Tokyo"): [datetime(2020, 1, 2, 20, tzinfo=timezone.utc)],
    pa.timestamp("ms"): [MIDNIGHT],
    pa.timestamp("us"): [MIDNIGHT, EVENING],
    pa.timestamp("ns", "UTC"): [MIDNIGHT, 1],
    pa.duration("s"): [timedelta(seconds=1)],
    pa.duration("us"): [timedelta(seconds=1), timedelta(microseconds=1)],
    pa.list_(pa.int64()): [[1]],
    pa.struct({"a": pa.int64()}): [{"a": 1}],
    pa.map_(pa.string(), pa.int64()): [[("k", 1)]],
    pa.list_(pa.struct({"key": pa.string(), "value": pa.int8()})): [[{"key": "k", "value": 1}]],
}


def write(folder, *arrays, **options):
    for number, array in enumerate(arrays):
        pq.write_table(pa.table({"v": array}), folder / f"{number}.parquet", **options)


def attempt(dataset, refusal):
    try:
        return dataset.to_table()["v"]
    except refusal as error:
        return error


def is_true(found, stored):
    """Tell whether a value of another type still says the same."""
    if found.type.id == stored.type.id:
        return repr(found.cast(stored.type)) == repr(stored)
    return found.as_py() == stored.as_py()


@pytest.mark.parametrize("first", VALUES, ids=str)
def test_every_pair_of_types(first, tmp_path):
    for later, values in VALUES.items():
        for value in values:
            stored = pa.array([value, None], later)
            write(tmp_path, pa.array(VALUES[first][:1], first), stored)
            expected = attempt(ds.dataset(tmp_path), pa.ArrowException)
            found = attempt(lo.open_parquet(tmp_path), lo.UnreadableError)
            if not isinstance(expected, Exception):
                assert not isinstance(found, Exception), (later, value, found)
                assert found == expected or repr(list(found)) == repr(list(expected)), later
            elif isinstance(found, Exception):
                assert "1.parquet" in str(found)
            else:
                assert is_true(found[1], stored[0]), (later, value, found)


NESTINGS = {
    "flat": (lambda kind: kind, lambda value: value),
    "deep": (
        lambda kind: pa.map_(pa.string(), pa.list_(pa.struct({"a": kind}))),
        lambda value: [("k", [{"a": value}, None])],
    ),
}


@pytest.mark.parametrize("nesting", NESTINGS)
@pytest.mark.parametrize(
    ("first", "later"),
    [
        (pa.array([1]), pa.array([2.0, None])),
        (pa.array([1]), pa.array([Decimal(2)])),
        (pa.array(["a"]), pa.array([2])),
        (pa.array([date(2020, 1, 1)]), pa.array([MIDNIGHT])),
        (pa.array([1], pa.duration("ms")), pa.array([2000], pa.duration("us"))),
    ],
    ids=lambda array: str(array.type),
)
def test_exact_casts_run_on_either_side(first, later, nesting, side, tmp_path):
    wrap_type, wrap = NESTINGS[nesting]
    arrays = (pa.array(map(wrap, a.to_pylist()), wrap_type(a.type)) for a in (first, later))
    write(tmp_path, *arrays)
    dataset = side.place(lo.open_parquet(tmp_path, side.properties))
    with side.reading():
        assert dataset.to_table() == ds.dataset(tmp_path).to_table()


def test_statistics_of_another_order_are_not_used(side, tmp_path):
    write(tmp_path, pa.array(["5"]), pa.array([9, 10, 100, 20]), write_page_index=True)
    dataset = side.place(lo.open_parquet(tmp_path, side.properties))
    with side.reading():
        assert dataset.to_table(filter=field("v") < "2")["v"].to_pylist() == ["10", "100"]
        assert lo.sql("select min(v), max(v) from t", t=dataset).columns == [
            pa.chunked_array([["10"]]),
            pa.chunked_array([["9"]]),
        ]
        assert lo.sql("select v from t order by v limit 1", t=dataset)["v"].to_pylist() == ["10"]


@pytest.mark.filterwarnings("ignore::lakehouse_offload.OffloadWarning")
def test_casts_that_only_pyarrow_knows_fall_back_to_the_client(ceph_properties, tmp_path):
    write(tmp_path, pa.array(["a"]), pa.array([1e20, 0.5]))
    dataset = lo.open_parquet(tmp_path, ceph_properties)
    lo.copy_to_pool(dataset)
    with pytest.warns(lo.OffloadWarning, match="only the client can read Float64"):
        assert dataset.to_table(filter=field("v") > "b").num_rows == 0
    assert dataset.to_table(filter=field("v") != "0.5")["v"].to_pylist() == ["a", "1e+20"]


@pytest.mark.parametrize(
    ("first", "later"),
    [
        (pa.array([1]), pa.array([2.5])),
        (pa.array([1.0]), pa.array([2**53 + 1])),
        (pa.array([Decimal("1.5")]), pa.array([Decimal("2.25")])),
        (pa.array([1], pa.timestamp("ms")), pa.array([2500], pa.timestamp("us"))),
    ],
    ids=lambda array: str(array.type),
)
def test_a_value_that_does_not_fit_is_never_answered_for(first, later, side, tmp_path):
    write(tmp_path, first, later)
    dataset = side.place(lo.open_parquet(tmp_path, side.properties))
    with pytest.raises(lo.OffloadError, match='column "v"'):
        dataset.to_table()
    with pytest.raises(lo.OffloadError, match='column "v"'):
        lo.sql("select max(v) from t", t=dataset)


@pytest.mark.parametrize("nesting", NESTINGS)
def test_a_column_of_nulls_takes_its_type_from_a_later_file(nesting, tmp_path):
    _, wrap = NESTINGS[nesting]
    values = [wrap(None), wrap(None), wrap(2)]
    kinds = map(NESTINGS[nesting][0], (pa.null(), pa.null(), pa.int8()))
    write(tmp_path, *(pa.array([value], kind) for value, kind in zip(values, kinds, strict=True)))
    dataset = lo.open_parquet(tmp_path)
    assert dataset.to_table()["v"].to_pylist() == values
    assert dataset.count_rows(field("v").is_null()) == values.count(None)


def test_a_map_of_durations_is_cast_to_a_list(tmp_path):
    entries = pa.list_(pa.struct({"key": pa.string(), "value": pa.duration("us")}))
    later = pa.array([[("k", 1)]], pa.map_(pa.string(), pa.duration("s")))
    write(tmp_path, pa.array([[]], entries), later)
    assert lo.open_parquet(tmp_path).to_table() == ds.dataset(tmp_path).to_table()


def test_int96_keeps_its_nanoseconds(tmp_path):
    write(tmp_path, pa.array([0], pa.timestamp("us")))
    later = pa.table({"v": pa.array([1001], pa.timestamp("ns"))})
    pq.write_table(later, tmp_path / "1.parquet", use_deprecated_int96_timestamps=True)
    with pytest.raises(lo.UnreadableError, match="lose data"):
        lo.open_parquet(tmp_path).to_table()


def test_a_column_that_only_the_first_file_requires(side, tmp_path):
    required = pa.schema([pa.field(name, pa.int64(), nullable=False) for name in "xy"])
    pq.write_table(pa.table([[1], [1]], schema=required), tmp_path / "0.parquet")
    pq.write_table(pa.table({"x": pa.array([None, 2], pa.int32())}), tmp_path / "1.parquet")
    with side.reading():
        ours = side.place(lo.open_parquet(tmp_path, side.properties))
        for condition in (None, field("x").is_null(), field("y").is_null()):
            assert ours.to_table(filter=condition) == ds.dataset(tmp_path).to_table(
                filter=condition
            )
        counts = lo.sql("select count(x) as x, count(y) as y from t", t=ours)
    assert counts.to_pylist() == [{"x": 2, "y": 1}]
