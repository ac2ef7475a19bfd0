"""Spark reads the tables that random histories leave, whole and through filters that prune.

LAKEHOUSE_OFFLOAD_FUZZ_HISTORIES and LAKEHOUSE_OFFLOAD_FUZZ_SEED choose the histories.
"""

import shutil
from datetime import date
from decimal import Decimal
from uuid import UUID

import pyarrow as pa
import pytest

from tests.writing.histories.history import FORMATS, SEEDS, History
from tests.writing.histories.model import (
    SERIAL,
    Filter,
    assert_rows,
    random_filter,
    random_test,
)
from tests.writing.histories.steps import STEPS
from tests.writing.histories.tables import IcebergTable, sql

pytestmark = [pytest.mark.interop, pytest.mark.timeout(900)]


def literal(value, kind):
    if kind == pa.uuid():
        return f"'{UUID(bytes=value)}'"
    if isinstance(value, str):
        return f"cast(X'{value.encode().hex()}' as string)"
    if isinstance(value, bytes):
        return f"X'{value.hex()}'"
    if isinstance(value, Decimal):
        return f"cast('{value:f}' as decimal({kind.precision}, {kind.scale}))"
    if isinstance(value, date):
        name = "date" if kind == pa.date32() else "timestamp" if kind.tz else "timestamp_ntz"
        return f"{name} '{value.isoformat()}'"
    return f"cast({value} as float)" if kind == pa.float32() else repr(value)


def is_misjudged(test):
    """Iceberg's Java library prunes as if NaN were not the largest number, though in Spark it is.
    It also overlooks that truncating the lowest integer wraps around."""
    if pa.types.is_floating(test.column.type):
        return test.sign == ">="
    return test.sign in ("<", ">=") and any(v in (-(2**31), -(2**63)) for v in test.column.values)


@pytest.mark.filterwarnings("ignore:Delete operation did not match")
@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("seed", SEEDS)
def test_spark_reads_a_history(kind, seed, spark, spark_warehouse, cluster, tmp_path, monkeypatch):
    # Iceberg's Spark runtime has no type for a time of day.
    monkeypatch.setattr(
        IcebergTable, "types", [t for t in IcebergTable.types if t != pa.time64("us")]
    )
    history = History(kind, seed, tmp_path, cluster, STEPS)
    history.run(14)
    state, rng = history.state, history.rng

    name = f"delta.`{history.table.location}`"
    if history.is_iceberg:
        (metadata := spark_warehouse / "db" / f"{kind}_{seed}" / "metadata").mkdir(parents=True)
        shutil.copy(history.table.version(), metadata / "v1.metadata.json")
        (metadata / "version-hint.text").write_text("1")
        name = f"ice.db.{kind}_{seed}"

    found = spark.table(name).toArrow()
    for position, column in enumerate(state.columns):
        if column.type == pa.uuid():
            values = [text and UUID(text).bytes for text in found[position].to_pylist()]
            found = found.set_column(position, column.name, pa.array(values, pa.binary(16)))
    assert_rows(found, state.rows, state.columns)

    keys = [state.column(number) for number in history.partition_columns]
    tests = [random_test(rng, key, []) for key in keys if key for _ in range(3)]
    filters = [*(Filter((test,)) for test in tests), *(random_filter(rng, state) for _ in range(5))]
    if history.is_iceberg:
        filters = [where for where in filters if not any(map(is_misjudged, where.tests))]
    queries = [
        f"select {number} query, serial from {name} where {sql(where, '`', literal)}"
        for number, where in enumerate(filters)
    ]
    answers = spark.sql(" union all ".join(queries)).collect()
    for number, where in enumerate(filters):
        expected = [row[SERIAL] for row in state.rows if where.passes(row, nan_is_largest=True)]
        serials = [serial for query, serial in answers if query == number]
        assert sorted(serials) == sorted(expected), queries[number]
