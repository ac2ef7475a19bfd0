"""How a RADOS object is named."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class ObjectName:
    pool: str
    namespace: str
    name: str
    locator: str = ""
