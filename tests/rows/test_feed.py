"""Sequences, `apply`, and calls for many keys."""

import datetime as dt
import random
from collections import Counter
from decimal import Decimal

import pyarrow as pa
import pytest

import lakehouse_offload as lo
from lakehouse_offload.ceph.connection import Connection
from lakehouse_offload.rowstore import lookup
from tests.lakes import numbered
from tests.rows.helpers import by_id, current, raw_objects

SCHEMA = pa.schema([("id", pa.string()), pa.field("n", pa.int64(), False), ("lsn", pa.int64())])


@pytest.fixture
def mirror(lake):
    lake.create(pa.table([["a", "b"], [0, 0], [10, None]], schema=SCHEMA))
    return lo.enable_rows(lake.offloaded(), "id", sequence="lsn", objects=2)


def event(op, key, lsn):
    return {"op": op, "id": key, "lsn": lsn, "n": None if op in ("d", "delete") else lsn}


def test_events_in_any_order_twice_and_around_flushes(lake, mirror):
    rng, source, events = random.Random(0), current(lake), []
    for lsn in range(11, 211):
        key = rng.choice("abcdefghijklmnopqrstuvwxyz")
        events.append(event(op := rng.choice(["c", "U", "insert", "d", "delete"]), key, lsn))
        source[key] = {"id": key, "n": lsn, "lsn": lsn}
        if op.startswith("d"):
            del source[key]
    events = rng.sample(events * 2, 400)
    for start in range(0, 400, 25):
        batch = events[start : start + 25]
        assert mirror.apply(pa.Table.from_pylist(batch) if start % 50 else batch).events == 25
        if start % 100 == 25:
            mirror.flush()
    assert current(lake) == source
    mirror.flush()
    assert by_id(lake.rows()) == source
    assert mirror.apply(events).events_skipped == 400
    assert lo.status(mirror.table).rows.pending_rows == 0


def test_the_highest_sequence_wins_in_every_call(lake, mirror):
    def applied(*events):
        report = mirror.apply(list(events))
        return report.rows_written, report.rows_deleted, report.events_skipped

    assert applied(event("u", "a", 9), event("u", "b", -5), event("c", "c", 3)) == (2, 0, 1)
    mirror.upsert([{"id": "a", "n": 1, "lsn": 9}, {"id": "c", "n": 1, "lsn": 3}])
    for changes in ({"n": 2, "lsn": 8}, {"n": 0}, {"n": 2, "lsn": 9}):
        mirror.update({"id": "a"}, changes)
    mirror.update({"id": "b"}, {"n": 2})
    assert applied(event("u", "b", -6), event("u", "b", -5)) == (0, 0, 2)
    assert [row["n"] for row in mirror.get([{"id": key} for key in "abc"])] == [0, 2, 1]
    mirror.delete({"id": "a"})
    assert applied(event("d", "c", 3)) == (0, 1, 0)
    for _ in range(2):
        assert applied(event("c", "a", 10), event("c", "c", 3)) == (0, 0, 2)
        mirror.flush()
    assert applied(event("c", "a", 11)) == (1, 0, 0)
    assert sorted(current(lake)) == ["a", "b"]


@pytest.mark.parametrize(
    ("changes", "n", "lsn"),
    [
        ([{"n": 1, "lsn": 15}, {"n": 2, "lsn": 13}], 1, 15),
        ([{"n": 1, "lsn": 15}, {"n": 2, "lsn": 15}], 2, 15),
        ([{"n": 1, "lsn": 9}, {"lsn": 15}], 0, 15),
        ([{"n": 1, "lsn": 9}, {"n": 2}], 2, 10),
        ([{"n": 1, "lsn": 13}, {"lsn": 15}, {"n": 2, "lsn": 14}], 1, 15),
    ],
)
def test_each_update_of_a_repeated_key_is_judged_by_its_own_sequence(mirror, changes, n, lsn):
    mirror.update([{"id": "b", "n": 7}, *({"id": "a", **change} for change in changes)])
    assert mirror.get([{"id": "a"}, {"id": "b"}]) == [
        {"id": "a", "n": n, "lsn": lsn},
        {"id": "b", "n": 7, "lsn": None},
    ]


def test_a_bad_update_of_a_repeated_key_changes_nothing(mirror):
    with pytest.raises(lo.InvalidInputError):
        mirror.update([{"id": "a", "n": 1, "lsn": 11}, {"id": "a", "n": "many", "lsn": 12}])
    assert mirror.get({"id": "a"}) == {"id": "a", "n": 0, "lsn": 10}


def test_a_flush_by_another_handle_lets_no_older_event_in(lake, mirror, monkeypatch):
    monkeypatch.setattr("lakehouse_offload.rows.table._FRESH_SECONDS", 1000)
    other = lo.open_rows(lake.offloaded())
    other.apply([event("u", "a", 20)])
    other.flush()
    assert mirror.apply([event("u", "a", 15)]).events_skipped == 1


def test_a_flushed_delete_leaves_no_trace_of_its_key(mirror):
    mirror.apply([event("d", "someone@example.com", 20)])
    assert b"someone" in b"".join(raw_objects(mirror.table))
    mirror.flush()
    assert b"someone" not in b"".join(raw_objects(mirror.table))
    assert mirror.apply([event("c", "someone@example.com", 19)]).events_skipped == 1


def test_without_a_sequence_the_last_event_wins(lake, rows):
    events = [{"kind": "d", "id": 1}, {"kind": "c", "id": 1}, {"kind": "c", "id": 2}]
    rows.apply([*events, {"kind": "d", "id": 2}], op="kind")
    assert rows.get([{"id": 1}, {"id": 2}]) == [{"id": 1, "part": None, "text": None}, None]


def test_a_bad_event_is_named_and_none_is_applied(lake, mirror):
    before = raw_objects(mirror.table)
    for bad, message in [
        ({"op": "x"}, "'op' is 'x'"),
        ({"op": None}, "'op' is missing"),
        ({"lsn": None}, "sequence column 'lsn'"),
        ({"op": "d", "lsn": None}, "sequence column 'lsn'"),
        ({"id": None}, "key column 'id'"),
        ({"n": None}, "'n' is required"),
    ]:
        events = [event("u", str(lsn), lsn) for lsn in range(20, 30)]
        events[6] |= bad
        for given in (events, pa.Table.from_pylist(events)):
            with pytest.raises(lo.InvalidInputError, match=f"event 7: .*{message}"):
                mirror.apply(given)
    assert raw_objects(mirror.table) == before
    with pytest.raises(lo.ConflictError, match="the sequence lsn"):
        lo.enable_rows(lake.offloaded(), "id")
    with pytest.raises(lo.OffloadError, match="both the sequence"):
        lo.enable_rows(lake.offloaded(), "id", sequence="id")
    with pytest.raises(lo.OffloadError, match="an integer or a timestamp"):
        lo.enable_rows(lake.offloaded(), "n", sequence="id")


def test_many_keys_take_one_call_for_each_object_and_one_scan(lake, rows, monkeypatch):
    wanted, calls = by_id(numbered(0, 30)), Counter()
    rows.upsert(numbered(20, 40))
    rows.delete({"id": 5})
    execute, scan = Connection.execute, lookup.Scan

    def counted(name, original):
        return lambda *given, **named: (calls.update([name(given)]), original(*given, **named))[1]

    monkeypatch.setattr(Connection, "execute", counted(lambda given: given[2], execute))
    monkeypatch.setattr(lookup, "Scan", counted(lambda _: "scans", scan))
    assert rows.get({"id": 20}) == wanted[20]
    calls.clear()
    found = rows.get(pa.table({"id": [*range(45), 3]}))
    assert found == [*({**by_id(numbered(0, 40)), 5: None}.get(n) for n in range(45)), wanted[3]]
    assert calls == {"find_row": 3, "scans": 1}
    calls.clear()
    rows.update([{"id": n} for n in range(10, 40)], {"text": "all"})
    assert calls == {"find_row": 3, "scans": 1, "write_rows": 3}
    assert rows.get_batch([{"id": 39}, {"id": 5}, {"id": 10}])["id"].to_pylist() == [39, 10]
    assert (rows.get([]), rows.update([], {"text": "none"})) == ([], None)


def test_the_forms_of_an_update_of_many(lake, rows):
    rows.update(pa.table({"id": [1, 2], "text": ["a", "b"]}))
    rows.update([{"id": 3, "text": "c"}, {"id": 3, "part": "x"}, {"id": 1, "part": "y"}])
    rows.update(pa.table({"id": [4, 5]}), pa.table({"text": ["d", None]}))
    rows.update([{"id": 6}, {"id": 7}], [{"text": "f"}, {"part": "z"}])
    before = raw_objects(rows.table)
    with pytest.raises(lo.MissingRowError, match=r"'id': 9[89]}, nor with 1 more"):
        rows.update([{"id": key} for key in (1, 8, 98, 99)], {"text": "none"})
    with pytest.raises(lo.InvalidInputError, match="2 keys, and changes for 1"):
        rows.update([{"id": 1}, {"id": 2}], [{"text": "none"}])
    assert raw_objects(rows.table) == before
    found = [(row["part"], row["text"]) for row in rows.get([{"id": n} for n in range(1, 8)])]
    texts = ["a", "b", "c", "d", None, "f", "row 433"]
    assert found == list(zip(["y", "p2", "x", "p1", "p2", "p0", "z"], texts, strict=True))


def test_keys_of_dates_timestamps_and_decimals(lake):
    moment = dt.datetime(1969, 12, 31, 23, 59, 59, 1)
    kinds = {
        "day": (pa.date32(), lambda n: dt.date(1969, 12, 30) + dt.timedelta(n)),
        "local": (pa.timestamp("us"), lambda n: moment + dt.timedelta(microseconds=n)),
        "zoned": (
            pa.timestamp("us", "UTC"),
            lambda n: moment.replace(n + 1, tzinfo=dt.timezone.utc),
        ),
        "cents": (pa.decimal128(9, 2), lambda n: Decimal(n - 2) / 4),
        "wide": (pa.decimal128(38, 3), lambda n: Decimal(f"{n - 2}e30")),
    }
    arrays = {name: pa.array(map(value, range(9)), kind) for name, (kind, value) in kinds.items()}
    lake.create(pa.table({**arrays, "id": range(9), "n": [0] * 9}))
    for number, names in enumerate([*([name] for name in kinds), list(kinds)], 1):
        keys = [{name: kinds[name][1](n) for name in names} for n in range(9)]
        rows = lo.enable_rows(lake.offloaded(), names, objects=2)
        rows.update([keys[0], keys[8]], {"n": number})
        rows.delete(keys[number])
        wanted = {0: number} | dict.fromkeys(range(number + 1, 8), 0) | {8: number}
        assert {r["id"]: r["n"] for r in rows.get(keys) if r} == wanted
        assert {key: r["n"] for key, r in current(lake).items()} == wanted
        lo.disable_rows(rows.table)
        assert {key: r["n"] for key, r in by_id(lake.rows()).items()} == wanted
