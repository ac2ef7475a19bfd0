"""The tests that cannot run on Python 3.10, for which some libraries have only older releases."""

import re
import sys

IS_OLDEST = sys.version_info < (3, 11)

_SKIPPED = {
    "DuckDB 2": ["engines/sql/", "cli/test_sql", "duckdb", "sql_query", "test_fuzz", r"\[sql "],
    "Polars 2.2": ["polars"],
    "pandas 3": ["test_dask.*startswith"],
    # In these, pyiceberg's own scan aborts on a map, or its own statistics are off.
    "pyarrow 27": [
        r"test_rows_order_and_schemas\[(case|time-travel|branch)",
        "iceberg/test_scan.py::test_dictionary_columns",
        "test_statistics_agree_with_those_of_pyiceberg",
    ],
    # These need type widening or `engine=`, or meet a fault of the plain library.
    "deltalake 1.7": [
        "test_evolving_tables",
        r"test_rounded_statistics_lose_no_row\[double-3.4",
        "test_tables_and_frames",
        "test_a_damaged_deletion_vector",
        r"as_datafusion.*in \(1, null\)",
        r"holds_or_fails\[delta-None-plain",
        r"test_partition_values_survive\[delta-cents",
    ],
}


def missing_library(test_id):
    found = (name for name, ids in _SKIPPED.items() if re.search("|".join(ids), test_id))
    return next(found, None) if IS_OLDEST else None
