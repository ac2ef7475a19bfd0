"""Delta tables that other engines wrote."""

import deltalake
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lakehouse_offload as lo
from tests import corpus
from tests.oldest import OLD_DELTALAKE
from tests.random_rows import sql_literal
from tests.sample_filters import sample_filters

pytestmark = pytest.mark.parametrize("case", corpus.cases("delta"))


def test_rows_and_types(case, side):
    path = corpus.ROOT / case["path"]
    table = side.place(lo.DeltaTable(path, properties=side.properties))
    expected = pq.read_table(corpus.ROOT / case["expected"])
    with side.reading(any_rows=case["rows"] > 0):
        rows = table.to_pyarrow_table()
        streamed = pa.table(table.scan())
    rows.validate(full=True)
    assert corpus.load.same_rows(rows, expected)
    assert corpus.load.same_rows(streamed, expected)
    assert table.to_pyarrow_dataset().count_rows() == case["rows"]
    host = deltalake.DeltaTable(path)
    assert rows.schema.equals(pa.schema(host.schema().to_arrow()), check_metadata=True)
    if case["datafusion_reader"] == "ok":
        assert streamed.schema == pa.table(host.scan()).schema
    if case["datafusion_reader"] == "ok" and not OLD_DELTALAKE:
        theirs = host.to_pyarrow_table(engine="datafusion")
        assert table.to_pyarrow_table(engine="datafusion").schema == theirs.schema


def test_filters(case, side):
    table = side.place(lo.DeltaTable(corpus.ROOT / case["path"], properties=side.properties))
    rows = table.to_pyarrow_table()
    assert len(rows) == case["rows"]
    for path, value, expressions in sample_filters(rows, limit=16):
        for expression in expressions:
            found = table.to_pyarrow_table(filters=expression)
            assert corpus.load.same_rows(found, rows.filter(expression)), expression
        if value is not None and not pa.types.is_floating(value.type):
            name = ".".join('"' + part.replace('"', '""') + '"' for part in path)
            found = pa.table(table.scan(predicate=f"{name} = {sql_literal(value.as_py())}"))
            assert corpus.load.same_rows(found, rows.filter(expressions[0])), name
