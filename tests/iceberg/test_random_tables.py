"""Whatever the table and the filter, each side gives the in-memory answer."""

import os

import pytest
from pyiceberg.io.pyarrow import schema_to_pyarrow

from tests.iceberg.answers import filtered, listed
from tests.iceberg.builder import by_id, by_name, to_arrow
from tests.iceberg.random_tables import RandomTable

SEEDS = range(int(os.environ.get("LAKEHOUSE_OFFLOAD_TEST_SEEDS", "16")))


@pytest.mark.parametrize("seed", SEEDS)
def test_scans_give_the_in_memory_answer(offload, tmp_path, seed):
    random = RandomTable(tmp_path, seed)
    built = random.builder
    table, live = offload(built.table()), built.live()
    assert listed(table.scan().to_arrow()) == listed(live)

    for _ in range(8):
        row_filter = random.filter()
        expected = filtered(live, built.schema, row_filter)
        assert listed(table.scan(row_filter).to_arrow()) == listed(expected), row_filter
        assert table.scan(row_filter).count() == len(expected), row_filter

    for _ in range(3):
        names = random.selection()
        projection = built.schema.select(*names)
        rows = [by_id(row, built.schema.as_struct()) for row in built.live_rows()]
        expected = to_arrow([by_name(row, projection.as_struct()) for row in rows], projection)
        actual = table.scan(selected_fields=names).to_arrow_batch_reader().read_all()
        assert actual.schema.equals(schema_to_pyarrow(projection), check_metadata=True), names
        assert listed(actual) == listed(expected), names
