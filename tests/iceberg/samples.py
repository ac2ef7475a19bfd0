"""Awkward values of every primitive type, and every kind of test of them."""

from decimal import Decimal
from uuid import UUID

from pyiceberg import expressions as e
from pyiceberg import types as t

NAN, INF = float("nan"), float("inf")
DAY = 86_400_000_000
_MOMENTS = [-400 * DAY, -DAY - 500_000, -DAY, -1, 0, 1, DAY - 1, 31 * DAY, 20_000 * DAY + 123_456]
_WIDE = "9" * 28 + "." + "9" * 10

VALUES = {
    t.BooleanType(): [False, True],
    t.IntegerType(): [-(2**31) + 100, -11, -10, -1, 0, 1, 9, 10, 2**31 - 1],
    t.LongType(): [-(2**63) + 100, -(2**40), -1, 0, 1, 10, 2**31, 2**53 + 1, 2**63 - 1],
    t.FloatType(): [-INF, -1.5, -0.0, 0.0, 0.1, 1.0, 16777216.0, INF, NAN],
    t.DoubleType(): [-INF, -1e300, -0.0, 0.0, 0.1, 2.222, 2.0**53, INF, NAN],
    t.DecimalType(5, 2): [Decimal(v) for v in ("-999.99", "-1.28", "0.00", "1.28", "999.99")],
    t.DecimalType(18, 2): [Decimal(v) for v in ("-0.01", "0.00", "1.28", "123456789012.34")],
    t.DecimalType(38, 10): [Decimal(v) for v in ("-" + _WIDE, "-1E-10", "1.5000000000", _WIDE)],
    t.DateType(): [-100_000, -366, -365, -31, -1, 0, 30, 31, 365, 20_000],
    t.TimeType(): [0, 1, 3_600_000_000, DAY - 1],
    t.TimestampType(): _MOMENTS,
    t.TimestamptzType(): _MOMENTS,
    t.StringType(): [
        "",
        "a",
        "ab",
        "abcdef",
        "abcdeg",
        "it's",
        "z" * 5000,
        "é",
        "\uffff",
        "😀😀😀x",
    ],
    t.BinaryType(): [b"", b"\0", b"a", b"a\xff\xff\xff\xff\xff", b"b", b"\xff" * 6],
    t.FixedType(3): [b"\0\0\0", b"abc", b"\x80\0\0", b"\xff\xff\xff"],
    t.UUIDType(): [UUID(int=n).bytes for n in (0, 7, 2**127 - 1, 2**127, 2**128 - 1)],
}
COMPARISONS = [
    e.EqualTo,
    e.NotEqualTo,
    e.LessThan,
    e.LessThanOrEqual,
    e.GreaterThan,
    e.GreaterThanOrEqual,
]
UNARY = [e.IsNull, e.NotNull, e.IsNaN, e.NotNaN]


def literals_of(kind):
    return [value for value in VALUES[kind] if value == value]


def transforms_of(kind):
    names = ["identity", "void"]
    if not isinstance(kind, t.BooleanType | t.FloatType | t.DoubleType):
        names.append("bucket[5]")
    if isinstance(kind, t.IntegerType | t.LongType | t.DecimalType):
        names += [] if getattr(kind, "precision", 18) != 18 else ["truncate[10]"]
    if isinstance(kind, t.StringType | t.BinaryType):
        names.append("truncate[2]")
    if isinstance(kind, t.DateType | t.TimestampType | t.TimestamptzType):
        names += ["year", "month", "day"] + ([] if isinstance(kind, t.DateType) else ["hour"])
    return names


def every_test(name, kind):
    values = literals_of(kind)
    tests = [test(name) for test in UNARY]
    tests += [test(name, value) for test in COMPARISONS for value in values]
    tests += [test(name, some) for test in (e.In, e.NotIn) for some in (values[::2], values[1::2])]
    if isinstance(kind, t.StringType | t.BinaryType):
        prefixes = {value[:size] for value in values for size in (1, 5)}
        tests += [
            test(name, p) for test in (e.StartsWith, e.NotStartsWith) for p in sorted(prefixes)
        ]
    return tests
