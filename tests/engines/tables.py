"""Tables with awkward values, and tables whose files alone would give other rows."""

import datetime as dt
import math
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq

import lakehouse_offload as lo
from tests.lakes import LAKES, numbered

_FLOATS = [1.0, math.nan, -math.nan, 0.0, -0.0, None, 0.1, math.inf]
_PRICES = ["0.10", "1.50", None, "1.00", "99999.99", "-0.07", "1234.56", "0.05"]
_MOMENTS = [dt.datetime(2020, 1, day + 1, day) for day in range(7)] + [None]
AWKWARD = pa.table(
    {
        "id": range(8),
        "x": _FLOATS,
        "f": pa.array(_FLOATS, pa.float32()),
        "i": pa.array([1, 2, 3, 10, None, -1, 0, 2**31 - 1], pa.int32()),
        "big": [2**53 + 1, 2**53, 0, 1, 2, 3, None, -(2**63)],
        "s": ["1", "ab", "a", "A", "it's", None, "a%", "é\\"],
        "price": pa.array([p and Decimal(p) for p in _PRICES], pa.decimal128(10, 2)),
        "day": [moment and moment.date() for moment in _MOMENTS],
        "ts": pa.array(_MOMENTS, pa.timestamp("us", "UTC")),
        "ntz": _MOMENTS,
        "b": [True, False, None, True, True, True, True, False],
        "point": [{"a": 1}, {"a": None}, None, {"a": 2}] * 2,
        "list": [[1], [], None, [2, None]] * 2,
    }
)


def parquet_table(rows, folder, properties=None, row_group_size=3):
    pq.write_table(rows, folder / "rows.parquet", row_group_size=row_group_size)
    return lo.open_parquet(folder / "rows.parquet", properties or {"offload.mode": "never"})


def aligned_table(kind, folder, location, cluster, rows):
    """Return a lake on Ceph, and a handle on it that must offload."""
    lake = LAKES[kind](folder, f"{location}/t", cluster)
    lake.create(rows.slice(0, 0))
    lake.append_aligned(rows)
    return lake, lake.offloaded(**{"offload.mode": "always"})


def table_with_pending_rows(kind, folder, location, cluster):
    """Return a table of ids 0 to 19, its row handle, and each live id's text."""
    committed = numbered(0, 20)
    _, table = aligned_table(kind, folder, location, cluster, committed)
    rows = lo.enable_rows(table, key=["id"])
    rows.upsert(numbered(20, 21))
    rows.update({"id": 3}, {"text": "changed"})
    rows.delete({"id": 4})
    texts = dict(enumerate(numbered(0, 21)["text"].to_pylist())) | {3: "changed"}
    del texts[4]
    return table, rows, texts
