"""How each row group should travel, learning from those that the scan has finished.

A scan takes as long as the busier of the link and the processors. Each row group goes the way that
keeps that time shortest, so a scan that is near the break-even point uses both sides at once. The
OSDs' processor time counts as fully as the client's: it is taken from other users of the cluster.
"""

import os
import threading
from typing import Literal

from lakehouse_offload.scan.plan.planning import RowGroupTask
from lakehouse_offload.scan.run.link import Link

Way = Literal["Chunks", "Plain", "Lz4", "Zstd"]
"""As stored column chunks for the client to decode, or as a reply with this compression."""

# Processor seconds for each byte, on both sides together, as measured on x86-64.
_TRANSFER_COST = 2.0e-9
_DECODE_COST = 2.0e-9  # of stored bytes, and the same on either side
_REPLY_COSTS: dict[Way, float] = {"Plain": 0.8e-9, "Lz4": 2.2e-9, "Zstd": 5.0e-9}
# An LZ4 reply against its rows decoded and as Parquet; and a zstd reply against an LZ4 one.
_LZ4_TO_DECODED = 0.45
_LZ4_TO_STORED = 2.5
_ZSTD_TO_LZ4 = 0.65
# A reply under this share of the chunks wins on any link, and one over that share on none.
_CLEAR_WIN = 0.3
_WORTHWHILE = 0.8


class Policy:
    def __init__(self, limit: int | None) -> None:
        self.link = Link()
        self._limit = limit
        self._cores = os.cpu_count() or 1
        self._lock = threading.Lock()
        self._expected_rows = self._found_rows = 0.0
        self._link_bytes = self._cpu_seconds = 0.0

    def share(self, task: RowGroupTask) -> float:
        """Return the share of a row group's stored rows that is likely to be returned."""
        selectivity = task.selectivity
        if task.is_estimate and self._expected_rows:
            selectivity = min(1.0, selectivity * self._found_rows / self._expected_rows)
        rows = selectivity * task.live_rows
        return (rows if self._limit is None else min(rows, self._limit)) / task.group.row_count

    def is_clear_win(self, task: RowGroupTask) -> bool:
        return self._reply_bytes(task)["Lz4"] <= _CLEAR_WIN * task.kernel.stored_bytes

    def wants_count(self, task: RowGroupTask) -> bool:
        """Tell whether only a guess speaks against offloading. Skewed values make it a poor one,
        and having the OSD count the matches costs little more than a round trip."""
        is_guess = bool(task.terms) and not (task.is_reduced or self._expected_rows)
        return is_guess and self._limit is None and not self.is_clear_win(task)

    def choose(self, task: RowGroupTask, must_offload: bool) -> Way:
        stored = task.kernel.stored_bytes
        sizes = self._reply_bytes(task)
        costs = {way: sizes["Plain"] * cost for way, cost in _REPLY_COSTS.items()}
        if self.is_clear_win(task):
            # Even a mistaken estimate then costs the link little.
            ways: list[Way] = ["Lz4"]
        else:
            sizes["Chunks"], costs["Chunks"] = stored, 0.0
            worthwhile = (way for way in _REPLY_COSTS if sizes[way] < _WORTHWHILE * stored)
            ways = list(_REPLY_COSTS) if must_offload else ["Chunks", *worthwhile]
        cpu = {
            way: stored * _DECODE_COST + costs[way] + sizes[way] * _TRANSFER_COST for way in ways
        }
        speed = self.link.bytes_per_second()
        with self._lock:

            def finish(way: Way) -> float:
                link = (self._link_bytes + sizes[way]) / speed
                processors = (self._cpu_seconds + cpu[way]) / self._cores
                # The idler of the two is not quite free, because they never overlap perfectly.
                return max(link, processors) + 0.25 * min(link, processors)

            way = min(ways, key=finish)
            self._link_bytes += sizes[way]
            self._cpu_seconds += cpu[way]
        return way

    def observe(self, task: RowGroupTask, rows: int) -> None:
        if task.is_estimate and rows != self._limit:
            with self._lock:
                # Older row groups count for less, because matches cluster.
                self._expected_rows = 0.8 * self._expected_rows + task.selectivity * task.live_rows
                self._found_rows = 0.8 * self._found_rows + rows

    def _reply_bytes(self, task: RowGroupTask) -> dict[Way, float]:
        share = self.share(task)
        decoded = share * task.kernel.output_decoded_bytes
        stored = share * task.kernel.output_stored_bytes
        lz4 = max(stored, min(decoded * _LZ4_TO_DECODED, stored * _LZ4_TO_STORED))
        return {"Plain": max(decoded, lz4), "Lz4": lz4, "Zstd": max(stored, lz4 * _ZSTD_TO_LZ4)}
