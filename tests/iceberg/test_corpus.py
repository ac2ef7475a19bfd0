"""Tables that Spark, Flink, Impala, Trino and Hive wrote give their right rows."""

import pyarrow.parquet as pq
import pytest
from pyiceberg import expressions as e
from pyiceberg import types as t
from pyiceberg.exceptions import ValidationError
from pyiceberg.io.pyarrow import schema_to_pyarrow

import lakehouse_offload as lo
from lakehouse_offload.model.values import to_values
from tests import corpus
from tests.iceberg.answers import filtered


def is_loadable(case):
    return "v1_embedded_manifests" not in case["features"]


def filters_on(name, kind, values):
    """Yield filters that cut through the middle of a column."""
    yield e.IsNull(name)
    present = [index for index, valid in enumerate(values.is_valid().to_pylist()) if valid]
    if not kind.is_primitive or not present:
        return
    value = values.slice(present[len(present) // 2], 1).combine_chunks()
    literal = value[0].as_py() if isinstance(kind, t.DecimalType | t.BooleanType) else None
    if literal is None:
        literal = to_values(value)[0]
        literal = literal.decode() if isinstance(kind, t.StringType) else literal
    yield from (e.EqualTo(name, literal), e.Not(e.LessThanOrEqual(name, literal)))


@pytest.mark.parametrize("case", corpus.cases("iceberg", is_loadable))
def test_rows_and_schema(offload, case):
    table = offload(corpus.load.open_iceberg(corpus.ROOT, case))
    rows = table.scan().to_arrow_batch_reader().read_all()
    assert corpus.load.same_rows(rows, pq.read_table(corpus.ROOT / case["expected"]))
    assert rows.schema.equals(schema_to_pyarrow(table.schema()), check_metadata=True)
    assert table.scan().count() == case["rows"]

    for field in table.schema().fields:
        for row_filter in filters_on(field.name, field.field_type, rows[field.name]):
            expected = filtered(rows, table.schema(), row_filter)
            names = dict.fromkeys([table.schema().fields[0].name, field.name])
            actual = table.scan(row_filter, tuple(names)).to_arrow_batch_reader().read_all()
            assert corpus.load.same_rows(actual, expected.select(list(names))), row_filter
            assert table.scan(row_filter).count() == len(expected), row_filter


@pytest.mark.parametrize("case", corpus.cases("iceberg", lambda c: c["plain_reader"] == "ok"))
def test_types_and_row_order_are_pyicebergs(case):
    plain = corpus.load.open_iceberg(corpus.ROOT, case)
    expected, actual = plain.scan().to_arrow(), lo.offload(plain).scan().to_arrow()
    assert actual.schema.equals(expected.schema, check_metadata=True)
    assert actual.equals(expected)


@pytest.mark.parametrize("case", corpus.cases("iceberg", lambda case: not is_loadable(case)))
def test_metadata_that_pyiceberg_cannot_load_is_refused(catalog, case):
    with pytest.raises(lo.OffloadError, match="manifest-list") as caught:
        catalog.register_table("db.t", str(corpus.ROOT / case["metadata"]))
    assert isinstance(caught.value, ValidationError)
