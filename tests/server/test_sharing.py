"""The cache, and the places for requests, as several scans share them."""

import itertools

import pytest

from lakehouse_offload.scan.run.servers import UnavailableError
from lakehouse_offload.server.cache import Cache
from lakehouse_offload.server.limits import Admission, Limits

CHUNK = bytes(4000)


@pytest.fixture
def scan():
    """Scan a table through a cache of ten chunks, and return the number of hits."""
    cache, requests = Cache(10 * 4096), itertools.count()

    def scan(table, chunks, repeats=1, later=0):
        now, hits = next(requests) + later, 0
        for key in [(table, number) for number in range(chunks)] * repeats:
            if cache.get(key, now):
                hits += 1
            else:
                cache.put(key, CHUNK, now)
        assert cache.size_bytes <= cache.max_bytes
        return hits

    return scan


def test_one_large_scan_evicts_nothing(scan):
    scan("small", 4)
    scan("large", 100, repeats=2)
    assert scan("small", 4) == 4


def test_a_table_larger_than_the_cache_keeps_a_part_there(scan):
    assert [scan("large", 100) for _ in range(3)] == [0, 10, 10]


def test_what_is_read_again_replaces_what_no_longer_is(scan):
    scan("old", 10)
    assert [scan("new", 10) for _ in range(3)] == [0, 0, 10]


def test_what_nobody_uses_gives_way_at_once(scan):
    scan("old", 10)
    assert [scan("new", 10, later=7200) for _ in range(2)] == [0, 10]


def test_callers_share_the_places():
    admission = Admission(Limits(requests=8))

    def take_all(caller):
        taken = []
        with pytest.raises(UnavailableError, match="busy"):  # noqa: PT012
            while True:
                place = admission.enter(0)
                try:
                    admission.identify(place, caller)
                except UnavailableError:
                    admission.leave(place)
                    raise
                taken.append(place)
        return taken

    greedy = take_all("greedy")
    assert (len(greedy), len(take_all("late"))) == (6, 2)
    for place in greedy:
        admission.leave(place)
    assert (len(take_all("greedy")), len(take_all("late"))) == (3, 1)


def test_a_caller_who_stopped_reading_loses_its_place():
    admission, evicted = Admission(Limits(requests=1)), []
    place = admission.enter(0)
    place.stalled_since, place.evict = float("-inf"), lambda: evicted.append(place)
    admission.enter(0)
    assert evicted == [place]


def test_callers_share_the_memory_for_replies():
    admission = Admission(Limits(buffer_bytes=9 << 20))
    greedy, late = admission.enter(0), admission.enter(0)
    admission.identify(greedy, "greedy")
    admission.hold(greedy, 7 << 20)
    with pytest.raises(UnavailableError):
        admission.hold(greedy, 1 << 20)
    admission.identify(late, "late")
    admission.hold(late, 2 << 20)
    with pytest.raises(UnavailableError):
        admission.hold(late, 1 << 20)
    admission.hold(greedy, -7 << 20)
    admission.hold(late, 1 << 20)


def test_large_requests_leave_room_for_other_callers():
    admission = Admission(Limits(buffer_bytes=10 << 20))
    for _ in range(8):
        admission.identify(admission.enter(1 << 20), "greedy")
    with pytest.raises(UnavailableError):
        admission.identify(admission.enter(1 << 20), "greedy")
    admission.identify(admission.enter(1 << 20), "late")


def test_streams_that_nobody_reads_count_as_memory_until_they_end():
    admission = Admission(Limits(buffer_bytes=10 << 20))
    admission.identify(unread := admission.enter(3 << 20), "idle")
    unread.stalled_since = float("-inf")
    with pytest.raises(UnavailableError):
        admission.enter(8 << 20)
    with pytest.raises(UnavailableError):
        admission.require_share("idle")
    admission.require_share("other")
    admission.leave(unread)
    admission.identify(admission.enter(8 << 20), "idle")
