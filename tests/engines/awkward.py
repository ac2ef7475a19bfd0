"""Generated values on which functions tend to differ between libraries."""

import datetime as dt
import json
import math
import random
from decimal import Decimal

import pyarrow as pa

ORDINARY = 400
"""The rows before this id hold only values that storage must decide itself."""
ZONES = ("UTC", "America/New_York", "Australia/Lord_Howe", "America/Sao_Paulo", "Asia/Kathmandu")
# In UTC: clocks change in one of the zones, at midnight in São Paulo; or a year or a month ends.
_EDGES = ["2026-03-08T07", "2026-11-01T06", "2026-04-04T15", "2026-10-03T15:30", "2017-10-15T03"]
_EDGES += ["2018-02-18T02", "1985-12-31T18:30", "2021-01-01T00", "2024-03-01T00", "2024-12-30T05"]
_WORDS = ["", "a", "GET", "/api/v2/Users", " é ", "Straße", "İstanbul", "ΟΔΟΣ", "Привет", "日本語"]
_WORDS += ["😀", "e\u0301", "a,b,,c", "\xa0x\t", "aaa", "12", "-7", "Error: 503"]
_ODD_WORDS = ["ŉ", "ﬁ", "ᾳ", "\u13a0", "\0", "ǅ"]
_NUMBERS = ["0", "12", "-7", "+5", "007", "2147483647", "none", ""]
_ODD_NUMBERS = [
    "1.5",
    " 1",
    "1e3",
    "0x1F",
    "1_0",
    "9" * 20,
    "2147483648",
    "inf",
    "nan",
    "-",
    "1e999",
]
_SCALARS = [0, -12, 2**70, 1.5, 0.1 + 0.2, 100.0, True, False, None, "x", "é", "", "12"]
_ODD_JSON = ["", "{", "null", "[1,2]", '"a"', '{"a":1,}', '{"a":NaN}', '{"a":1,"a":2}', '{"a":01}']
_ODD_JSON += ['{"a":1e400}', '{"a":-0}', '{"a":1.50}', '{"a":1E2}', '{"a":[1, 2]}', '{"a":1} x']
_ODD_JSON += ['{"a":"\\ud800"}', '{"a":"\\ud83d\\ude00\\n\\/"}', '{"\\u0061":2}', '{"a":"\t"}']
_ODD_JSON += [
    '{"a":1e-7}',
    '{"a":1.}',
    "[" * 200 + "]" * 200,
    '{"a":tru}',
    '{"n":"x"}',
    '{"n":1.5}',
]


def awkward_rows(seed=1, count=600):
    rng = random.Random(seed)

    def column(ordinary, odd=(), kind=None):
        def one(row):
            if rng.random() < 0.1:
                return None
            if odd and row >= ORDINARY and rng.random() < 0.5:
                return rng.choice(odd)
            return ordinary() if callable(ordinary) else rng.choice(ordinary)

        return pa.array(map(one, range(count)), kind)

    def micros():
        edge = dt.datetime.fromisoformat(rng.choice(_EDGES)).replace(tzinfo=dt.timezone.utc)
        step = rng.choice([0, 1, 500, 15 * 60 * 10**6, 3600 * 10**6, 86_399_123_457, 10**13])
        return int(edge.timestamp()) * 10**6 + step * rng.randint(-5, 5)

    def nanos():
        return micros() * 1000 + rng.choice([0, -1, -500, -501])

    def document():
        inner = {"b": rng.choice(_SCALARS), "c d": [rng.choice(_SCALARS), "last"]}
        members = {"a": rng.choice(_SCALARS), "o": inner, "n": rng.randint(-9, 999), "z": 'q"\\'}
        kept = dict(rng.sample(sorted(members.items()), rng.randint(2, 4)))
        return json.dumps(kept, ensure_ascii=False, indent=rng.choice([None, 1]))

    def words():
        return [rng.choice(["a", "GET", "é", None]) for _ in range(rng.randint(0, 3))]

    def text():
        return "".join(rng.choices(_WORDS, k=rng.randint(1, 2)))

    far = [-1, -500, -(10**15), -(10**17), 4 * 10**15, 25 * 10**16, 2**62, 2**63 - 1, 1 - 2**63]
    reals = [0.0, -0.0, 0.5, 1.5, 2.5, -2.5, 0.125, 1234.5678, -1e-9]
    odd_reals = [math.nan, math.inf, -math.inf, 1e308, 2**31 - 0.5, -(2**31) - 0.25]
    point = pa.struct(
        [("x", pa.int32()), ("in", pa.struct([("s", pa.string())])), ("y", pa.int8())]
    )
    return pa.table(
        {
            "id": range(count),
            "ts": column(micros, far, pa.timestamp("us")),
            "tz": column(micros, far, pa.timestamp("us", "UTC")),
            "ms": column(lambda: micros() // 1000, [-1], pa.timestamp("ms", "UTC")),
            "ns": column(nanos, [-500, -499, 2**63 - 1], pa.timestamp("ns")),
            "nz": column(nanos, [-500, -499, 2**63 - 1], pa.timestamp("ns", "UTC")),
            "d": column(
                lambda: micros() // 86_400_000_000, [-719_162, -800_000, 2**31 - 1], pa.date32()
            ),
            "i": column(lambda: rng.randint(-20, 600), [2**31 - 1, -(2**31)], pa.int32()),
            "k": column([1, 2, 3, -2, 7, 100], [0, -1, 2**63 - 1, -(2**63)], pa.int64()),
            "f": column(reals, odd_reals, pa.float64()),
            "price": column(lambda: Decimal(rng.randint(-999, 999)) / 100, (), pa.decimal128(9, 2)),
            "ok": column([True, False]),
            "s": column(text, _ODD_WORDS),
            "u": column(_WORDS),
            "num": column(_NUMBERS, _ODD_NUMBERS),
            "j": column(document, _ODD_JSON),
            "l": column(words, (), pa.list_(pa.string())),
            "m": column(
                lambda: [(key, text()) for key in set(words()) - {None}],
                (),
                pa.map_(pa.string(), pa.string()),
            ),
            "p": column(lambda: {"x": rng.randint(0, 3), "in": {"s": text()}, "y": 1}, [{}], point),
        }
    )
