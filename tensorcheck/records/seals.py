"""The record of `seal`."""

from dataclasses import dataclass

from tensorcheck.records import ScanReport


@dataclass(frozen=True, slots=True, kw_only=True)
class SealReport(ScanReport):
    """The scan, and what came of it."""

    written: str | None = None  # the seal's path
    sealed: tuple[str, ...] = ()  # the names in it
    sealed_bytes: int = 0
    can_be_forced: bool = False  # no seal was written, though all files could be hashed
