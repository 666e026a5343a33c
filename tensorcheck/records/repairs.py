"""What `repair` did."""

from dataclasses import dataclass
from typing import Literal

from tensorcheck.records import JobReport, ScanReport

Action = Literal["restored", "taken", "zeroed", "dropped", "renamed", "rebuilt", "renewed"]
MAX_INDICES = 100  # that a change lists


@dataclass(frozen=True, slots=True, kw_only=True)
class RepairChange:
    """One way in which the copy differs from the input. `count` is of values if it names a tensor."""

    action: Action
    path: str
    description: str
    tensor: str | None = None
    count: int | None = None
    indices: tuple[tuple[int, ...], ...] = ()  # of the first values in the file


@dataclass(frozen=True, slots=True, kw_only=True)
class Unmended:
    """A mend that was tried and not made."""

    path: str
    tensor: str | None
    reason: str


@dataclass(frozen=True, slots=True, kw_only=True)
class RepairReport(JobReport):
    """Its findings and gaps are those of the scan of the copy, followed by the repair's own."""

    written: str
    changes: tuple[RepairChange, ...]
    unmended: tuple[Unmended, ...]
    opened: tuple[str, ...]  # by the safetensors library
    scan: ScanReport
