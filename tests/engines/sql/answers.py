"""DuckDB's own answers, from its own tables, and the TPC-H queries."""

import re
from collections import Counter
from pathlib import Path

import duckdb
import pyarrow as pa

import lakehouse_offload as lo

OFFLINE = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
_PARTS = re.split(r"^-- (\d+)$", Path(__file__).with_name("tpch.sql").read_text(), flags=re.M)
TPCH = {int(number): text for number, text in zip(_PARTS[1::2], _PARTS[2::2], strict=True)}


class Oracle:
    def __init__(self, **tables):
        self.connection = duckdb.connect(config=OFFLINE)
        for name, rows in tables.items():
            self.connection.from_arrow(rows).create(name)

    def answer(self, query):
        return self.connection.sql(query).to_arrow_table()


def assert_same_answer(actual, expected, ordered=False):
    """Names, types and values are the same, but for what differs between DuckDB's own runs:
    which zero stands for both, and an average's last bit, which depends on its statistics."""
    assert actual.schema == expected.schema
    rows = [_rows(actual), _rows(expected)]
    assert rows[0] == rows[1] if ordered else Counter(rows[0]) == Counter(rows[1])


def explained(query, **tables):
    """Return the lines of EXPLAIN ANALYZE, with single spaces."""
    sections = lo.sql(f"explain analyze {query}", **tables)["explain_value"].to_pylist()
    return [" ".join(line.split()) for section in sections for line in section.splitlines()]


def _rows(table):
    return list(zip(*map(_texts, table.columns), strict=True))


def _texts(column):
    if pa.types.is_temporal(column.type) and not pa.types.is_interval(column.type):
        column = column.cast(pa.string())
    return list(map(_text, column.to_pylist()))


def _text(value):
    return f"{value + 0.0:.12e}" if isinstance(value, float) else repr(value)
