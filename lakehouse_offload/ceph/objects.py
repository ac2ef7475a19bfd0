"""How a RADOS object is named, and how it is read."""

from typing import NamedTuple, Protocol


class ObjectName(NamedTuple):
    pool: str
    namespace: str
    name: str
    locator: str = ""


class ObjectReader(Protocol):
    """A connection, or a scan's scheduler, which does not wait twice for an OSD that is silent."""

    def read(self, target: ObjectName, offset: int, length: int) -> bytes: ...

    def attributes(self, target: ObjectName) -> dict[str, bytes]: ...
