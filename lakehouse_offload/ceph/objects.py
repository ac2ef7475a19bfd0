"""How a RADOS object is named."""

from typing import NamedTuple


class ObjectName(NamedTuple):
    pool: str
    namespace: str
    name: str
    locator: str = ""
