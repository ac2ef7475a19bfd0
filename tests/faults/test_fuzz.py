"""Mutated requests and objects end no OSD.

LAKEHOUSE_OFFLOAD_FUZZ_ITERATIONS raises the number of calls, and LAKEHOUSE_OFFLOAD_FUZZ_SEED
chooses others.
"""

import errno
import os
import random
import struct
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import lakehouse_offload as lo
from lakehouse_offload import _native
from lakehouse_offload.ceph.connection import CephError, Connection, connect
from lakehouse_offload.ceph.objects import ObjectName
from lakehouse_offload.scan.plan.footer import open_parquet_file
from lakehouse_offload.settings import Settings
from lakehouse_offload.storage.files import LocalFile
from tests.lakes import IcebergLake, of_every_type
from tests.operating import osds_of

ITERATIONS = int(os.environ.get("LAKEHOUSE_OFFLOAD_FUZZ_ITERATIONS", "2000"))
SEED = int(os.environ.get("LAKEHOUSE_OFFLOAD_FUZZ_SEED", "1"))
THREADS = 4
EDGES = [0, 1, 0x7F, 0x80, 0xFF, 0xFFFF, 2**31 - 1, 2**31, 2**32 - 1, 2**63, 2**64 - 1]
ENCODINGS = [
    {"compression": "none"},
    {"compression": "none", "use_dictionary": False, "data_page_version": "2.0"},
    {
        "compression": "none",
        "use_dictionary": False,
        "column_encoding": {"id": "DELTA_BINARY_PACKED", "text": "DELTA_BYTE_ARRAY"},
    },
    {"compression": "snappy"},
    {"compression": "zstd"},
]


@dataclass(frozen=True)
class Call:
    """A real call, and the object as it was then."""

    method: str
    request: bytes
    stored: bytes
    footer: _native.Footer | None = None

    def on(self, stored):
        """Renew the checksums, which would otherwise keep damaged bytes from the decoder."""
        request = self.request
        if self.footer and len(stored) == len(self.stored):
            sums = (self.footer.checksums(0, data) for data in (self.stored, stored))
            for old, new in zip(*sums, strict=True):
                request = request.replace(struct.pack("<Q", old), struct.pack("<Q", new))
        return replace(self, request=request, stored=stored)


def mutated(data, choose):
    data = bytearray(data)
    for _ in range(choose.choice([1, 1, 1, 2, 4, 16])):
        at, kind = choose.randrange(len(data)), choose.random()
        if kind < 0.4:
            data[at] ^= 1 << choose.randrange(8)
        elif kind < 0.8:
            width = choose.choice([1, 2, 4, 8])
            at -= at % width
            edge = choose.choice(EDGES).to_bytes(8, "little")
            data[at : at + width] = edge[: min(width, len(data) - at)]
        elif kind < 0.97:
            part = data[choose.randrange(len(data)) :][: min(choose.randrange(32), len(data) - at)]
            data[at : at + len(part)] = part
        else:
            del data[at + 1 :]
    return bytes(data)


@pytest.fixture
def calls(own_cluster, tmp_path, monkeypatch):
    # A write carries a deadline, which must outlast the run.
    properties = {**own_cluster.properties, "offload.mode": "always", "offload.timeout": "3600"}
    recorded, execute, footer = [], Connection.execute, None

    def record(connection, target, method, request, max_reply_bytes):
        recorded.append(Call(method, request, connection.read(target, 0, 1 << 20), footer))
        return execute(connection, target, method, request, max_reply_bytes)

    rows = pa.concat_tables([of_every_type()] * 30).set_column(0, "id", pa.array(range(90)))
    lake = IcebergLake(tmp_path, cluster=own_cluster)
    lake.create(rows[:0])
    pending = lo.enable_rows(table := lake.offloaded(**properties), ["id"], objects=1)
    with monkeypatch.context() as patch:
        patch.setattr(Connection, "execute", record)
        pending.upsert(rows[:6])
        pending.update({"id": 1}, {"text": "longer than it was " * 5})
        pending.delete({"id": 2})
        pending.get({"id": 1})
        table.scan("small > 0 or text like 'a%'").to_arrow()
        pending.flush()
        for number, encoding in enumerate(ENCODINGS):
            pq.write_table(rows, path := str(tmp_path / f"{number}.parquet"), **encoding)
            footer = open_parquet_file(LocalFile(path, path)).native
            lo.copy_to_pool(dataset := lo.open_parquet(path, properties))
            dataset.to_table()
            dataset.to_table(filter=pc.field("id").isin([3, 5, 70]) | (pc.field("text") > "b"))
            lo.sql("select text, sum(id * 2), min(day) from t group by text", t=dataset)
            lo.sql("select * from t where text like '%b%' order by single limit 3", t=dataset)
    assert {call.method for call in recorded} == {"scan", "find_row", "write_rows"}
    return recorded


@pytest.mark.timeout(300 + ITERATIONS // 20)
def test_no_osd_ends(victim, copied, calls):
    connection = connect(Settings().updated({**victim.properties, "offload.timeout": "120"}))
    osds = osds_of(victim)
    # Row objects are parsed in the OSD itself, so they get half of the calls.
    kinds = [[call for call in calls if bool(call.footer) == is_scan] for is_scan in (True, False)]

    def send(thread):
        choose, outcomes = random.Random(SEED * THREADS + thread), Counter()
        for number in range(ITERATIONS // THREADS):
            target = ObjectName("offload", "fuzz", f"{thread}.{number // 4 % 16}")
            if number % 4 == 0:
                call = choose.choice(choose.choice(kinds))
                is_damaged = choose.random() < 0.5
                call = call.on(mutated(call.stored, choose)) if is_damaged else call
                with connection.ioctx(target.pool, target.namespace) as objects:
                    objects.write_full(target.name, call.stored)
            is_intact = is_damaged and number % 4 == 0
            request = call.request if is_intact else mutated(call.request, choose)
            outcomes[call.method, _outcome(connection, target, call.method, request)] += 1
        return outcomes

    with ThreadPoolExecutor(THREADS) as threads:
        outcomes = sum(threads.map(send, range(THREADS)), Counter())
    print(sorted(outcomes.items()))
    assert osds_of(victim) == osds
    reached = [("scan", "Done"), ("scan", "Failed"), ("write_rows", "Done")]
    assert {*reached, ("write_rows", "Malformed"), ("write_rows", "Damaged")} <= set(outcomes)
    assert copied.scan("always").row_groups_offloaded == copied.row_groups


def _outcome(connection, target, method, request):
    try:
        reply = connection.execute(target, method, request, _native.MAX_REPLY_BYTES)
    except CephError as error:
        # EIO would be a panic in the OSD's process.
        assert error.errno not in (errno.EIO, errno.ETIMEDOUT), request.hex()  # noqa: PT017
        return _native.row_refusal(error.errno) or errno.errorcode[error.errno]
    return _native.Reply(reply).status if method == "scan" else "Done"
