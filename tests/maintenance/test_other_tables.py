"""Restripes of random tables, and of tables that other engines wrote."""

import os
import shutil
import warnings

import deltalake
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lakehouse_offload as lo
from tests import corpus
from tests.iceberg.answers import filtered, listed
from tests.iceberg.random_tables import RandomTable
from tests.maintenance.test_restripe_iceberg import register

SEEDS = range(int(os.environ.get("LAKEHOUSE_OFFLOAD_TEST_SEEDS", "12")))


def unordered(rows):
    return sorted(map(repr, listed(rows)))


def restripe_unless_refused(table, **options):
    """A refusal must point to `copy`. Tell whether every file was taken."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", lo.OffloadWarning)
        try:
            return not lo.restripe(table, **options).files_refused
        except lo.UnsupportedError as error:
            refusal = str(error)
    assert "lakehouse-offload copy" in refusal
    return False


@pytest.mark.parametrize("seed", SEEDS)
def test_random_iceberg_tables(iceberg, tmp_path, seed):
    random = RandomTable(tmp_path, seed, versions=[1, 2, 2])
    built, live = random.builder, random.builder.live()
    table = lo.offload(register(iceberg, built))
    restripe_unless_refused(table, where=random.filter())
    assert unordered(table.scan().to_arrow()) == unordered(live)
    if restripe_unless_refused(
        table, sort_by=random.random.choice([None, random.primitives()[0][0]])
    ):
        assert iceberg.open().scan().count() == len(live)
    assert unordered(table.scan().to_arrow()) == unordered(live)
    for row_filter in (random.filter() for _ in range(6)):
        expected = filtered(live, built.schema, row_filter)
        assert unordered(table.scan(row_filter).to_arrow()) == unordered(expected), row_filter
    if len(expected):
        table.overwrite(expected, row_filter)
    assert unordered(table.scan().to_arrow()) == unordered(live), row_filter


@pytest.mark.parametrize("case", corpus.cases("delta"))
def test_delta_tables_of_other_engines(case, tmp_path):
    shutil.copytree(corpus.ROOT / case["path"], tmp_path / "t")
    table = lo.DeltaTable(tmp_path / "t")
    if restripe_unless_refused(table):
        assert lo.restripe(table).commits == 0
    expected = pq.read_table(corpus.ROOT / case["expected"])
    assert corpus.load.same_rows(table.to_pyarrow_table(), expected)
    if case["datafusion_reader"] == "ok":
        assert corpus.load.same_rows(
            pa.table(deltalake.DeltaTable(tmp_path / "t").scan()), expected
        )
