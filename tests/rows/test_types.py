"""Every type keeps its values in row objects, and filters on them mean what they do in files."""

import datetime as dt
import random
import uuid
from decimal import Decimal

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import lakehouse_offload as lo
from lakehouse_offload.formats.tables import source_of
from lakehouse_offload.model.predicate import Compare, IsNan, IsNull, StartsWith, any_of
from lakehouse_offload.model.source import pinned
from lakehouse_offload.scan.run.executor import Scan
from tests.lakes import DeltaLake, IcebergLake, in_order, of_every_type
from tests.random_rows import VALUES, random_array

POINT = pa.struct([("x", pa.float64()), ("name", pa.string())])
NESTED = [
    POINT,
    pa.list_(pa.int64()),
    pa.list_(pa.float32()),
    pa.list_(pa.bool_()),
    pa.list_(pa.list_(POINT)),
    pa.map_(pa.int32(), pa.list_(pa.decimal128(7, 2))),
    pa.struct([("inner", POINT), ("days", pa.list_(pa.date32()))]),
]


def test_random_values_of_every_type(lake):
    rng = random.Random(5)
    kinds = [k for k in [*VALUES, *NESTED] if k != pa.int8() or not isinstance(lake, IcebergLake)]
    columns = {f"c{n}": random_array(rng, kind, 200) for n, kind in enumerate(kinds)}
    given = pa.table({"id": range(200), **columns})
    lake.create(given.slice(0, 50))
    rows = lo.enable_rows(lake.offloaded(), "id", objects=2)
    rows.upsert(given.slice(40, 150))
    rows.upsert(given.slice(190).to_pylist())
    for number in range(35, 45):
        rows.update({"id": number}, {"c0": given["c0"][number]})
    for number in (0, 36, 100, 199):
        assert repr(rows.get({"id": number})) == repr(
            given.slice(number, 1).to_pylist()[0]
        ).replace("datetime.timezone.utc", "zoneinfo.ZoneInfo(key='UTC')")
    assert in_order(lo.to_dataset(rows.table).to_table()) == in_order(given)

    pending = pinned(source_of(rows.table))
    point, outer = f"c{kinds.index(POINT)}", f"c{len(kinds) - 1}"
    predicates = [
        Compare((point, "x"), ">", 0.0),
        IsNan((outer, "inner", "x"), negated=True),
        any_of([IsNull((outer, "inner")), StartsWith((point, "name"), b"x")]),
        *(IsNull((name,), negated=True) for name in columns),
    ]

    def matches(source):
        scans = (Scan(source, source.columns[:1], predicate) for predicate in predicates)
        return [sorted(scan.to_table()["id"].to_pylist()) for scan in scans]

    in_the_osds = matches(source_of(rows.table))
    rows.flush()
    assert in_the_osds == matches(pending) == matches(source_of(rows.table))
    assert in_order(lo.to_dataset(rows.table).to_table()) == in_order(given)


def test_the_plain_library_reads_flushed_values(lake):
    given = of_every_type().drop_columns(["points"])  # pyiceberg reads a null list as empty
    lake.create(given.slice(0, 1))
    rows = lo.enable_rows(lake.offloaded(), "id")
    rows.upsert(given)
    rows.flush()
    assert in_order(lake.rows()) == in_order(given)


def test_types_of_iceberg_alone_and_every_kind_of_key(tmp_path, cluster):
    first, second = uuid.UUID(int=1), uuid.UUID(int=2**127)
    schema = pa.schema(
        {"u": pa.uuid(), "f": pa.binary(2), "b": pa.binary(), "i": "int32", "t": pa.time64("us")}
    )
    lake = IcebergLake(tmp_path, cluster=cluster)
    lake.create(pa.table([[first.bytes], [b"ab"], [b""], [-1], [dt.time(1)]], schema=schema))
    for key in (["u"], ["f"], ["b"], ["u", "f", "b", "i"]):
        rows = lo.enable_rows(lake.offloaded(), key)
        old = {"u": first, "f": b"ab", "b": b"", "i": -1, "t": dt.time(23, 59, 59, len(key))}
        new = {"u": second, "f": b"\xff\0", "b": b"\0", "i": 0, "t": None}
        rows.update({name: old[name] for name in key}, {"t": old["t"]})
        rows.upsert([{**new, "u": str(second)}])
        assert rows.get({name: new[name] for name in key}) == new
        assert lake.offloaded_rows().sort_by("i").to_pylist() == [old, new]
        lo.disable_rows(rows.table)
        assert lake.rows().sort_by("i").to_pylist() == [old, new]


def test_values_that_arrow_would_bend_are_refused(lake):
    lake.create(of_every_type())
    rows = lo.enable_rows(lake.offloaded(), "id")
    naive = dt.datetime(2024, 1, 1, 12)
    for changes in [
        {"day": naive},
        {"instant": naive},
        {"local": naive.replace(tzinfo=dt.timezone.utc)},
        {"local": 5},
        {"flag": 1},
        {"single": 1e300},
        {"cents": Decimal("0.001")},
        {"cents": 10**7},
        {"cents": float("nan")},
        {"bytes": "text"},
        {"point": {"x": 1.0, "nmae": "a"}},
        {"point": {"x": "1"}},
        {"points": "ab"},
        {"tags": {None: 1}},
        {"tags": [("a", 1), ("a", 2)]},
        {"double": Decimal("1e400")},
        {"day": pa.scalar(2**31 - 1, pa.date32())},
        {"instant": dt.datetime.max.replace(tzinfo=dt.timezone(dt.timedelta(hours=-1)))},
    ]:
        with pytest.raises(lo.InvalidInputError, match=next(iter(changes))):
            rows.update({"id": 0}, changes)
    for name, values in [
        ("local", pa.array([1], pa.timestamp("ns"))),
        ("day", pa.array([naive])),
        ("single", pa.array([1e300])),
        ("small", pa.array([0.5])),
        ("cents", pa.array([Decimal("0.001")])),
        ("points", pa.array([[{"y": 1.0}]])),
        ("tags", pa.array([[("a", 1), ("a", 2)]], pa.map_(pa.string(), pa.int64()))),
        ("day", pa.array([2**31 - 1], pa.date32())),
        ("local", pa.array([-(2**62)], pa.timestamp("us"))),
    ]:
        with pytest.raises(lo.InvalidInputError, match=name):
            rows.upsert(pa.table({"id": [0], name: values}))
    rows.update({"id": 0}, {"cents": 0.1, "double": 3, "small": 4.0, "tags": {"a": 1}})
    found = rows.get({"id": 0})
    assert [found[n] for n in ("cents", "double", "small")] == [Decimal("0.10"), 3.0, 4]
    assert found["tags"] == [("a", 1)]
    edges = {"day": dt.date.min, "local": dt.datetime.max, "single": float("-inf")}
    rows.update({"id": 0}, edges)
    assert rows.get({"id": 0}) == {**found, **edges}


def test_maps_in_a_slice_may_share_keys(lake):
    tags = [[("x", 1), ("x", 1)], [("a", 1)], None, [("a", 2), ("b", 3)]]
    given = pa.table({"id": range(4), "tags": pa.array(tags, pa.map_(pa.string(), pa.int64()))})
    lake.create(given[1:2])
    rows = lo.enable_rows(lake.offloaded(), "id", objects=1)
    rows.upsert(given[1:])
    assert [rows.get({"id": number})["tags"] for number in (1, 2, 3)] == tags[1:]


def test_data_frames_as_they_come(rows):
    frame = pd.DataFrame({"id": [3, 1, 7, 2], "part": "a", "text": float("nan")})
    rows.upsert(frame.sort_values("id"))
    rows.upsert(pd.DataFrame({"id": [4], "part": "b"}).set_index("id"))
    rows.upsert(pl.DataFrame({"id": [5], "part": pl.Series(["c"], dtype=pl.Categorical)}))
    rows.delete(frame[frame.id != 7][["id"]])
    assert [rows.get({"id": number}) for number in (1, 7, 4, 5)] == [
        None,
        {"id": 7, "part": "a", "text": None},
        {"id": 4, "part": "b", "text": None},
        {"id": 5, "part": "c", "text": None},
    ]
    with pytest.raises(lo.InvalidInputError, match=r"keys have just the columns \['id'\]"):
        rows.delete(frame)
    with pytest.raises(lo.InvalidInputError, match="as a dict by column, which 1 is not"):
        rows.delete([1, 2])


def test_a_committed_date_that_python_cannot_hold(tmp_path, cluster):
    lake = DeltaLake(tmp_path, cluster=cluster)
    lake.create(pa.table({"id": [0], "day": pa.array([3_000_000], pa.date32())}))
    rows = lo.enable_rows(lake.offloaded(), "id", objects=1)
    with pytest.raises(lo.UnsupportedError, match="use get_batch"):
        rows.get({"id": 0})
    assert rows.get_batch({"id": 0})["day"][0].value == 3_000_000
