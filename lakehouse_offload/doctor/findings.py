"""What one of the doctor's checks found."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    outcome: Literal["ok", "warning", "failed"]
    subject: str
    detail: str
    fix: str = ""
