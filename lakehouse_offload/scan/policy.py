"""Which side is cheaper for a row group, learning from those that the scan has finished."""

import threading

from lakehouse_offload.scan.planning import RowGroupTask

# Rows in a reply, compressed for speed, against the same rows decoded and as Parquet.
_REPLY_TO_DECODED = 0.5
_REPLY_TO_STORED = 2.5
# A reply must save this much to pay for being encoded and decoded once more.
_WORTHWHILE = 0.8


class Policy:
    def __init__(self, limit: int | None) -> None:
        self._limit = limit
        self._lock = threading.Lock()
        self._expected_rows = 0.0
        self._found_rows = 0.0

    def share(self, task: RowGroupTask) -> float:
        """Return the share of a row group's stored rows that is likely to be returned."""
        selectivity = task.selectivity
        if task.filtered and self._expected_rows:
            selectivity = min(1.0, selectivity * self._found_rows / self._expected_rows)
        rows = selectivity * task.live_rows
        return (rows if self._limit is None else min(rows, self._limit)) / task.group.row_count

    def prefers_offload(self, task: RowGroupTask) -> bool:
        kernel = task.kernel
        whole = min(
            kernel.output_decoded_bytes * _REPLY_TO_DECODED,
            kernel.output_stored_bytes * _REPLY_TO_STORED,
        )
        return (
            self.share(task) * max(whole, kernel.output_stored_bytes)
            < _WORTHWHILE * kernel.stored_bytes
        )

    def observe(self, task: RowGroupTask, rows: int) -> None:
        if task.filtered and rows != self._limit:
            with self._lock:
                # Older row groups count for less, because matches cluster.
                self._expected_rows = 0.8 * self._expected_rows + task.selectivity * task.live_rows
                self._found_rows = 0.8 * self._found_rows + rows
