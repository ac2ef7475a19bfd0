"""Many pending keys do not travel with each row group's request."""

import random

import pyarrow as pa
import pyarrow.compute as pc
import pytest

import lakehouse_offload as lo
from tests.lakes import LAKES

ROWS, PENDING = 100_000, 10_000


@pytest.mark.parametrize("kind", LAKES)
def test_a_selective_scan_moves_a_fraction_of_the_table(kind, cluster, cephfs_dir, tmp_path):
    generator = random.Random(1)
    ids = pa.array(generator.randbytes(18).hex() for _ in range(ROWS))
    data = pa.table({"id": ids, **{n: pc.random(ROWS, initializer=ord(n)) for n in "xabcdefgh"}})
    lake = LAKES[kind](tmp_path, str(cephfs_dir), cluster)
    lake.create(data)
    lo.restripe(lake.offloaded())
    rows = lo.enable_rows(lake.offloaded(), "id", objects=2)
    rows.delete(data.select(["id"])[:PENDING])
    live = data[PENDING:]
    moved = {}
    for mode in ("auto", "never"):
        with lo.profile() as profile:
            found = lake.offloaded_rows("x < 0.01", **{"offload.mode": mode})
        assert found["x"].to_pylist() == live.filter(pc.field("x") < 0.01)["x"].to_pylist()
        assert (profile.row_groups_offloaded > 0) == (mode == "auto")
        moved[mode] = profile.bytes_sent + profile.bytes_received
    assert moved["auto"] < moved["never"] / 10
    total = lo.sql("select count(*) as n, max(a) as a from t", t=lake.offloaded()).to_pylist()
    assert total == [{"n": ROWS - PENDING, "a": pc.max(live["a"]).as_py()}]
    lo.disable_rows(lake.offloaded(), discard=True)
