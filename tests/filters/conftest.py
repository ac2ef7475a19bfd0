import math
from datetime import date, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lakehouse_offload as lo


@pytest.fixture(scope="session")
def rows():
    floats = [1.0, math.nan, -math.nan, 0.0, -0.0, None, 0.1, 16777216.0]
    prices = ["0.10", "1.50", None, "1.00", "99999.99", "-0.07", "1234.56", "0.05"]
    moments = [datetime(2020, 1, day + 1, day) for day in range(7)] + [None]
    return pa.table(
        {
            "id": range(8),
            "x": floats,
            "f": pa.array(floats, pa.float32()),
            "i": pa.array([1, 2, 3, 10, None, -1, 0, 2**31 - 1], pa.int32()),
            "big": [2**53 + 1, 2**53, 0, 1, 2, 3, None, -(2**63)],
            "s": ["1", "ab", "a", "A", "it's", None, "a%", "é\\"],
            "price": pa.array([p and Decimal(p) for p in prices], pa.decimal128(10, 2)),
            "day": [date(2020, 1, day + 1) for day in range(7)] + [None],
            "ts": pa.array(moments, pa.timestamp("us", "UTC")),
            "ntz": moments,
            "b": [True, False, None, True, True, True, True, False],
            "bin": [b"a", b"\xff", b"", None] * 2,
            "St": [{"A": 1}, {"A": None}, None, {"A": 2}] * 2,
            "list": [[1], [], None, [2, None]] * 2,
            "two words": range(8),
            "date": range(8),
            "end": range(8),
        }
    )


@pytest.fixture(scope="session")
def dataset(rows, tmp_path_factory):
    path = tmp_path_factory.mktemp("filters") / "rows.parquet"
    pq.write_table(rows, path, row_group_size=3)
    return lo.open_parquet(path, {"offload.mode": "never"})
