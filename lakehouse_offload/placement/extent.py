"""The one answer that every placement gives."""

import bisect
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from lakehouse_offload.ceph.objects import ObjectName
from lakehouse_offload.errors import NotOffloadableError, NotOnCephError

RESTRIPE_REMEDY = "run `lakehouse-offload restripe {table}`"
COPY_REMEDY = "set offload.pool to a replicated pool and run `lakehouse-offload copy {table}`"
SERVER_REMEDY = "set offload.servers to a scan server (`lakehouse-offload serve`)"


@dataclass(frozen=True, slots=True)
class Extent:
    """A run of a file's bytes that lies in one RADOS object."""

    file_offset: int
    length: int
    object: ObjectName
    object_offset: int = 0

    @property
    def shift(self) -> int:
        """What turns an offset in the file into one in the object."""
        return self.object_offset - self.file_offset


class Placement(Protocol):
    """Where one file's bytes lie. Scans put the table's name in place of `{table}` in remedies."""

    def locate(self, start: int, end: int) -> Extent:
        """Return the extent that holds all of [start, end), or raise `NotOffloadableError`."""


def remedy_of(error: NotOffloadableError) -> str:
    return error.remedy or (COPY_REMEDY if isinstance(error, NotOnCephError) else "")


def advice_for(table: str, remedy: str, may_restripe: bool) -> str:
    """Return a remedy as a user would follow it for this table."""
    if remedy == RESTRIPE_REMEDY and not may_restripe:
        remedy = COPY_REMEDY
    return remedy.replace("{table}", shlex.quote(table))


def erasure_coded(remedy: str = COPY_REMEDY) -> NotOffloadableError:
    return NotOffloadableError("classes cannot read an erasure-coded pool", remedy)


def spans_objects() -> NotOffloadableError:
    return NotOffloadableError("the row group spans several objects", RESTRIPE_REMEDY)


@dataclass(frozen=True)
class ListedExtents:
    """A placement that knows each of its extents, in file order."""

    extents: Sequence[Extent]

    def locate(self, start: int, end: int) -> Extent:
        index = bisect.bisect_right(self.extents, start, key=lambda extent: extent.file_offset) - 1
        if index < 0 or end > self.extents[index].file_offset + self.extents[index].length:
            raise spans_objects()
        return self.extents[index]
