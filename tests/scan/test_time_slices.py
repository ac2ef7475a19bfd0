"""However slow an expression is, each call ends soon, and the calls add up to the answer."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lakehouse_offload as lo
from lakehouse_offload import _native
from lakehouse_offload.ceph.connection import Connection
from lakehouse_offload.model.expression import ColumnRef
from lakehouse_offload.model.predicate import Compare, Matches, all_of, any_of, passes
from lakehouse_offload.scan.reduce.aggregation import Aggregation, Measure
from lakehouse_offload.scan.reduce.computation import Computation
from lakehouse_offload.scan.run.executor import Scan
from tests.sides import Osds

COUNT = 120
# These have too many states for a DFA, so together they take some 20 microseconds a byte.
PATTERNS = [f"[a-d].{{{gap}}}[a-d].{{40}}[xyz]".encode() for gap in range(30, 54)]
SLOW = any_of(Matches(("text",), pattern) for pattern in PATTERNS)
IS_SLOW_MATCH = passes(SLOW, {("text",): ColumnRef(pa.string(), ("text",))})


def placed(cluster, folder, count, length):
    """Every third row matches."""
    letters = np.random.default_rng(1).choice(np.frombuffer(b"abcdefgh ", "u1"), (count, length))
    texts = [
        row.tobytes().decode() + ("" if n % 3 else "a" * 100 + "x") for n, row in enumerate(letters)
    ]
    pq.write_table(pa.table({"id": range(count), "text": texts}), folder / "rows.parquet")
    osds = Osds(cluster)
    return osds.place(lo.open_parquet(folder, osds.properties)).source


@pytest.fixture
def source(cluster, tmp_path, monkeypatch):
    """Rows whose scan must have taken several calls."""
    source = placed(cluster, tmp_path, COUNT, 300)
    execute, statuses = Connection.execute, []

    def noted(*arguments):
        reply = execute(*arguments)
        statuses.append(_native.Reply(reply).status)
        return reply

    monkeypatch.setattr(Connection, "execute", noted)
    yield source
    assert set(statuses) - {"Busy"} == {"More", "Done"}


def test_a_slow_filter(source):
    # The first stage keeps `id` for all rows, of which the second has time for only some.
    predicate = all_of([Compare(("id",), ">", 5), SLOW])
    found = Scan(source, source.columns[:1], predicate).to_table()
    assert found["id"].to_pylist() == list(range(6, COUNT, 3))


def test_work_for_minutes_is_left_to_the_client(cluster, tmp_path):
    source = placed(cluster, tmp_path, 2000, 4000)
    with pytest.raises(lo.NotOffloadableError, match="past a limit"):
        Scan(source, (), SLOW).count()


def test_a_slow_group_key(source):
    grouping = Aggregation(source.columns, [IS_SLOW_MATCH], [Measure("Rows", None, pa.int64())])
    keys, counts = Scan(source, source.columns, reduction=grouping).to_table().columns
    assert sum(counts.to_pylist()) == COUNT
    assert sum(counts.filter(keys).to_pylist()) == COUNT // 3


def test_a_slow_computed_column(source):
    computed = Computation(source.columns, ["matches"], [IS_SLOW_MATCH])
    found = Scan(source, source.columns, reduction=computed).to_table()
    assert found["matches"].to_pylist() == [n % 3 == 0 for n in range(COUNT)]
