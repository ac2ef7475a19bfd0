"""Parquet files that other libraries wrote."""

import pyarrow.dataset as ds
import pytest

import lakehouse_offload as lo
from tests import corpus
from tests.sample_filters import sample_filters


@pytest.mark.parametrize("case", corpus.cases("parquet"))
def test_rows_types_and_filters(case, side):
    path = corpus.ROOT / case["path"]
    dataset = side.place(lo.open_parquet(path, side.properties))
    expected = ds.dataset(path).to_table()
    with side.reading(any_rows=case["rows"] > 0):
        rows = dataset.to_table()
    rows.validate(full=True)
    assert rows.schema.equals(expected.schema, check_metadata=True)
    assert rows.equals(expected) or corpus.load.same_rows(rows, expected)
    assert dataset.count_rows() == case["rows"]
    for _, _, expressions in sample_filters(expected, limit=14):
        for expression in expressions:
            found, wanted = dataset.to_table(filter=expression), expected.filter(expression)
            assert found.equals(wanted) or corpus.load.same_rows(found, wanted), expression
