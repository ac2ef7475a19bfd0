import datetime as dt
import uuid
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lakehouse_offload as lo
from tests.engines.sql.answers import Oracle


def _sales():
    ids = range(4000)
    return pa.table(
        {
            "id": ids,
            "shop": pa.array([n % 7 or None for n in ids], pa.int32()),
            "price": pa.array([Decimal(n * 37 % 1009) / 100 for n in ids], pa.decimal128(15, 2)),
            "weight": [float("nan") if n == 77 else n % 16 / 4 for n in ids],
            "item": pa.array([f"{'iI'[n % 2]}tem {n % 30}" for n in ids], pa.string_view()),
            "day": [dt.date(2026, 1, 1) + dt.timedelta(n // 40) for n in ids],
            "at": pa.array([n * 10**9 for n in ids], pa.timestamp("us", "UTC")),
            "tag": pa.array([uuid.UUID(int=n % 5 << 125).bytes for n in ids], pa.uuid()),
            "size": pa.array([2**64 - 1 - n for n in ids], pa.uint64()),
            "point": [{"x": n % 10, "label": "a"} for n in ids],
            'odd "name"; --': ["it's"] * len(ids),
        }
    )


@pytest.fixture(scope="session")
def shop_rows():
    shops = pa.table({"shop": range(1, 7), "city": ["Oslo", "Lima", "Pune"] * 2})
    return {"t": _sales(), "shops": shops}


@pytest.fixture(scope="session")
def shop_oracle(shop_rows):
    return Oracle(**shop_rows)


@pytest.fixture(scope="session")
def shop_folder(shop_rows, tmp_path_factory):
    """`t` has four files of two row groups."""
    folder = tmp_path_factory.mktemp("shop")
    for name, rows in shop_rows.items():
        (folder / name).mkdir()
        for start in range(0, len(rows), 1000):
            part = rows[start : start + 1000]
            pq.write_table(part, folder / name / f"{start}.parquet", row_group_size=500)
    return folder


@pytest.fixture
def shop(shop_rows, shop_folder):
    return {name: lo.open_parquet(shop_folder / name) for name in shop_rows}
