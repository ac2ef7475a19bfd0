"""The two places where a scan can run, behind one interface, and a strict comparison of rows."""

from collections import Counter
from contextlib import contextmanager

import pyarrow as pa

import lakehouse_offload as lo


class Client:
    def __init__(self):
        self.properties = {"offload.mode": "never"}

    def place(self, table):
        return table

    @contextmanager
    def reading(self, any_rows=True):
        with lo.profile() as profile:
            yield profile
        assert profile.row_groups_offloaded == 0


class Osds:
    def __init__(self, cluster):
        self.properties = {**cluster.properties, "offload.mode": "always"}

    def place(self, table):
        """Take a table that was opened with `properties`."""
        lo.copy_to_pool(table)
        return table

    @contextmanager
    def reading(self, any_rows=True):
        with lo.profile() as profile:
            yield profile
        assert profile.row_groups_local == 0
        assert profile.row_groups_offloaded > 0 or not any_rows


def assert_same_rows(actual, expected):
    """Ignore the order of rows, but not -0.0, NaN or the order of columns."""
    actual = pa.table(actual)
    assert actual.column_names == expected.column_names
    found, wanted = (Counter(map(repr, rows.to_pylist())) for rows in (actual, expected))
    assert found == wanted, f"extra: {found - wanted}, missing: {wanted - found}"
