"""Every primitive type under every kind of test and every partition transform."""

from datetime import date, datetime
from decimal import Decimal

import pytest
from pyiceberg import expressions as e
from pyiceberg import types as t

import lakehouse_offload as lo
from lakehouse_offload.formats.iceberg.filters import parse_filter
from lakehouse_offload.model.source import FileTask
from tests.iceberg.answers import filtered, listed, schema_of
from tests.iceberg.builder import TableBuilder
from tests.iceberg.samples import DAY, VALUES, every_test, transforms_of


def build(folder, kind, values, transform=None, **options):
    built = TableBuilder(folder, schema_of(id=t.LongType(), x=kind), **options)
    if transform:
        built.partition_by(("x", transform))
    built.append([{"id": n, "x": value} for n, value in enumerate(values)])
    return built


@pytest.mark.parametrize("kind", VALUES, ids=str)
def test_every_test_and_its_negation(offload, tmp_path, kind):
    built = build(tmp_path, kind, [None, *VALUES[kind]], row_group_rows=6)
    table, live = offload(built.table()), built.live()
    for test in every_test("x", kind):
        for row_filter in (test, e.Not(test)):
            expected = filtered(live, built.schema, row_filter)
            assert listed(table.scan(row_filter).to_arrow()) == listed(expected), row_filter


@pytest.mark.parametrize(
    ("kind", "transform"), [(k, name) for k in VALUES for name in transforms_of(k)], ids=str
)
def test_partition_values_never_prune_a_matching_row(tmp_path, kind, transform):
    built = TableBuilder(tmp_path, schema_of(x=kind))
    built.partition_by(("x", transform))
    no_statistics = dict.fromkeys(["lower_bounds", "upper_bounds", "column_sizes", "value_counts"])
    for values in ([None], VALUES[kind][:3], VALUES[kind][3:]):
        built.append([{"x": v} for v in values], null_value_counts=None, **no_statistics)
    source, live = lo.offload(built.table()).source(), built.live()
    live = live.append_column("file", [[f.location for f in built.files for _ in f.rows]])
    pruned = 0
    for row_filter in every_test("x", kind):
        plan = source.plan(parse_filter(source, row_filter))
        planned = {task.location for task in plan if isinstance(task, FileTask)}
        assert planned >= set(filtered(live, built.schema, row_filter)["file"].to_pylist())
        pruned += isinstance(row_filter, e.EqualTo) and len(planned) < len(built.files) - 1
    assert pruned or transform == "void"


@pytest.mark.parametrize("kind", VALUES, ids=str)
def test_a_partition_column_that_the_files_lack(tmp_path, kind):
    built = TableBuilder(tmp_path, schema_of(id=t.LongType(), x=kind))
    built.partition_by(("x", "identity"))
    built.append([{"id": n, "x": x} for n, x in enumerate([None, *VALUES[kind]])], omit=["x"])
    assert listed(lo.offload(built.table()).scan().to_arrow()) == listed(built.live())


@pytest.mark.parametrize(
    ("kind", "values", "row_filter", "expected"),
    [
        (t.DecimalType(5, 2), ["10.49", "10.50", "10.51"], "x > 10.5", [2]),
        (t.DecimalType(5, 2), ["10.49", "10.50", "10.51"], "x <= 10.499", [0]),
        (t.DecimalType(5, 2), ["10.49", "10.50", None], "x != 10.499", [0, 1]),
        (t.DecimalType(5, 2), ["10.49", "10.50", None], "x in (10.5, 1, '10.49')", [0, 1]),
        (t.DecimalType(5, 2), ["10.49", None], e.LessThan("x", 1e60), [0]),
        (t.TimestampType(), [DAY - 1, DAY], "x >= '1970-01-02'", [1]),
        (t.TimestampType(), [DAY - 1, DAY], "x < timestamp '1970-01-02 00:00'", [0]),
        (t.TimestampType(), [DAY - 1, DAY], e.EqualTo("x", date(1970, 1, 2)), [1]),
        (t.TimestamptzType(), [DAY - 1, DAY], "x = '1970-01-02T00:00:00Z'", [1]),
        (t.TimestamptzType(), [DAY - 1, DAY], "x = '1970-01-02 01:30:00+0130'", [1]),
        (t.TimestampNanoType(), [999, 1000, 1001], "x > '1970-01-01T00:00:00.000000999'", [1, 2]),
        (t.TimestampNanoType(), [999, 1000], e.EqualTo("x", datetime(1970, 1, 1, 0, 0, 0, 1)), [1]),
        (t.TimestamptzNanoType(), [-1, 0, None], "x < '1970-01-01T00:00:00+00:00'", [0]),
        (t.DoubleType(), [1e-7, 1e5], "x > 1e-3", [1]),
    ],
    ids=str,
)
def test_literals_that_pyiceberg_refuses_are_exact(tmp_path, kind, values, row_filter, expected):
    values = [Decimal(value) if isinstance(value, str) else value for value in values]
    table = lo.offload(build(tmp_path, kind, values, version=3).table())
    assert table.scan(row_filter).to_arrow()["id"].to_pylist() == expected


@pytest.mark.parametrize(
    ("kind", "row_filter"),
    [
        (t.IntegerType(), "x < 99999999999"),
        (t.IntegerType(), "not x > 99999999999"),
        (t.IntegerType(), "x != -99999999999"),
        (t.IntegerType(), "x > 0.6"),
        (t.IntegerType(), "x = '9'"),
        (t.IntegerType(), "x not in (1.0, 1.1)"),
        (t.LongType(), "x >= -99999999999999999999"),
        (t.FloatType(), "x = 0.1"),
        (t.FloatType(), "x = 16777217"),
        (t.FloatType(), "x in (0.1, 0.0)"),
        (t.DoubleType(), "x not in (-0.0, 0.1)"),
        (t.DecimalType(5, 2), e.EqualTo("x", 1.279)),
        (t.DateType(), "x < '1970-01-01'"),
        (t.DateType(), e.EqualTo("x", datetime(1970, 1, 31, 12))),
        (t.TimeType(), "x >= '01:00:00'"),
        (t.TimestamptzType(), "x < '1970-01-01T01:00:00+01:00'"),
        (t.BooleanType(), "x = 'TRUE'"),
    ],
    ids=str,
)
def test_literals_are_converted_as_pyiceberg_converts_them(tmp_path, kind, row_filter):
    built = build(tmp_path, kind, [None, *VALUES[kind]])
    expected = filtered(built.live(), built.schema, row_filter)
    assert len(expected)
    assert listed(lo.offload(built.table()).scan(row_filter).to_arrow()) == listed(expected)
