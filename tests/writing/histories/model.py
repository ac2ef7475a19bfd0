"""What a table should hold, in plain Python: its columns, its rows, and filters on them.

A row is a dict by column number, so that it outlives changes of the schema. Besides its `id`, it
has a `serial` that no other row, and no other version of this row, ever has.
"""

import math
import operator
from dataclasses import dataclass, field, replace
from datetime import date, datetime, time, timezone
from decimal import Decimal
from uuid import UUID

import pyarrow as pa

from tests.iceberg.answers import plain_type
from tests.random_rows import VALUES, random_array

ID, SERIAL = 1, 2
_FAR = [datetime(1, 1, 2), datetime(1969, 12, 31), datetime(9999, 12, 31, 23, 59, 59, 999_999)]
_FLOATS = [0.0, -0.0, 0.0, -0.0, 1.0, -2.5, 0.1, 1e30, 1e-40, math.nan, math.inf, -math.inf]
_MORE_VALUES = {
    pa.string(): ["a b/c=%2F+", "\U0010ffff" * 40, "\ud7ff" * 40, "é" * 300, "null", "A"],
    pa.binary(): [b"\xff" * 70, b"\xff" * 16 + b"a"],
    pa.binary(80): [bytes(80), b"\xff" * 80, b"a" * 79 + b"b", b"a" * 80],
    pa.uuid(): [bytes(16), b"\xff" * 16, b"\x7f" + b"\x80" * 15, b"\x80" + b"\x01" * 15],
    pa.decimal128(12, 2): [Decimal("-9999999999.99"), Decimal("0.07"), Decimal("1.50")],
    pa.decimal128(38, 0): [Decimal(1 - 10**38)],
    pa.time64("us"): [time(0), time(12, 0, 0, 1), time(23, 59, 59, 999_999)],
    pa.date32(): [moment.date() for moment in _FAR],
    pa.timestamp("us"): _FAR,
    pa.timestamp("us", "UTC"): [moment.replace(tzinfo=timezone.utc) for moment in _FAR],
}
FLAT_TYPES = list({**VALUES, **_MORE_VALUES})
_POINT = pa.struct([("x", pa.float64()), ("name", pa.string())])
NESTED_TYPES = [
    pa.struct([("at", pa.timestamp("us", "UTC")), ("point", _POINT)]),
    pa.list_(_POINT),
    pa.list_(pa.float32()),
    pa.map_(pa.int32(), pa.list_(pa.string())),
]
PROMOTIONS = {
    pa.int32(): pa.int64(),
    pa.float32(): pa.float64(),
    pa.decimal128(7, 2): pa.decimal128(12, 2),
}
COMPARISONS = {"=": operator.eq, "!=": operator.ne, "<": operator.lt, ">=": operator.ge}


@dataclass(frozen=True)
class Column:
    number: int
    name: str
    type: pa.DataType
    values: list = field(default_factory=list, compare=False)
    """Only a few, so that rows share partitions and filters find them."""

    def __repr__(self):
        return f"{self.number}: {self.name} {self.type}"


def random_column(rng, number, kind):
    if kind in NESTED_TYPES:
        values = random_array(rng, kind, 6)
    else:
        known = [*VALUES.get(kind, ()), *_MORE_VALUES.get(kind, ())]
        drawn = rng.choices(_FLOATS if pa.types.is_floating(kind) else known, k=5)
        values = pa.array([*drawn, None], plain_type(kind))
    name = rng.choice(["c{}", "c{}", "Né {}"]).format(number)
    return Column(number, name, kind, values.to_pylist())


@dataclass(frozen=True)
class State:
    columns: tuple
    partitioning: tuple = ()
    """Pairs of a column's number and a transform."""
    committed: tuple = ()
    pending: dict = field(default_factory=dict)
    """What the row objects hold for each id: a row, or None for a delete."""
    definition: int = 0
    """Counts the changes of schema and partitioning."""

    @property
    def rows(self):
        """A pending row wins over whatever is committed for its id."""
        standing = (row for row in self.committed if row[ID] not in self.pending)
        return (*standing, *filter(None, self.pending.values()))

    def flushed(self):
        return replace(self, committed=self.rows, pending={})

    def column(self, number):
        return next((column for column in self.columns if column.number == number), None)


@dataclass(frozen=True)
class Test:
    """`sign` is a comparison, "in", "is null", "is not null" or "is nan"."""

    __test__ = False
    column: Column
    sign: str
    value: object = None

    def __repr__(self):
        return f"{self.column.name} {self.sign}" + f" {self.value!r:.60}" * (self.sign[:2] != "is")

    def passes(self, row, nan_is_largest):
        value = row.get(self.column.number)
        if value is None or "null" in self.sign:
            return self.sign == ("is null" if value is None else "is not null")
        if self.sign == "is nan":
            return value != value
        if self.sign == "in":
            return value in self.value
        if nan_is_largest and value != value:
            value = math.inf
        return COMPARISONS[self.sign](value, self.value)


@dataclass(frozen=True)
class Filter:
    """With no tests, it passes every row."""

    tests: tuple = ()
    join: object = all

    def passes(self, row, nan_is_largest):
        return self.join(test.passes(row, nan_is_largest) for test in self.tests)


def random_test(rng, column, ids):
    kind, values = column.type, [value for value in column.values if value is not None]
    if column.number == ID:
        return Test(column, "in", rng.choices(ids or [0], k=2))
    signs = ["is null", "is not null", "=", "=", "=", "!="]
    if pa.types.is_floating(kind):  # Engines differ on literals that are zero or inexact.
        signs, values = [*signs, "is nan", "is nan"], [1.0, -2.5]
    if kind not in (pa.bool_(), pa.uuid()):
        signs += ["<", "<", ">="]
    return Test(column, rng.choice(signs), rng.choice(values))


def random_filter(rng, state):
    columns = [c for c in state.columns if c.number != SERIAL and c.type not in NESTED_TYPES]
    columns += [state.column(number) for number, _ in state.partitioning]
    ids = [row[ID] for row in state.rows]
    tests = [
        random_test(rng, column, ids) for column in rng.choices(columns, k=rng.choice([1, 1, 2]))
    ]
    return Filter(tuple(tests), rng.choice([all, any]))


def to_arrow(rows, columns):
    return pa.table(
        {
            c.name: pa.array([row.get(c.number) for row in rows], plain_type(c.type)).cast(c.type)
            for c in columns
        }
    )


def exact(value):
    """Return a form in which NaN equals NaN, and -0.0 differs from 0.0."""
    if isinstance(value, dict):
        return {name: exact(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [exact(item) for item in value]
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, UUID):
        return value.bytes
    return repr(value) if isinstance(value, float) else value


def assert_rows(found, rows, columns):
    expected = [{column.name: row.get(column.number) for column in columns} for row in rows]
    assert found.column_names == [column.name for column in columns]
    found, expected = (
        sorted(exact(some), key=lambda row: row["serial"]) for some in (found.to_pylist(), expected)
    )
    serials = [[row["serial"] for row in some] for some in (found, expected)]
    assert serials[0] == serials[1], "the serials {} should be {}".format(*serials)
    for found_row, expected_row in zip(found, expected, strict=True):
        assert found_row == expected_row, f"{found_row} should be {expected_row}"
