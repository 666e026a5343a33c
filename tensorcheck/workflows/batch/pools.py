"""Where a job's pieces of work run."""

from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import Protocol

from tensorcheck import engine
from tensorcheck.devices.cpu.device import TASK_BYTES
from tensorcheck.engine import Job, Result


class Pool(Protocol):
    def map(self, work: Callable[[Job], Result], jobs: Iterable[Job]) -> Generator[Result, None, None]:
        """In order, and a bounded number of jobs ahead. The work and the jobs can be pickled."""

    def grain(self, dealt: int) -> int:
        """The bytes that one job should read, once `dealt` bytes have been handed out."""


@dataclass(frozen=True)
class Threads:
    workers: int  # with 0, the caller does the work

    def map(self, work: Callable[[Job], Result], jobs: Iterable[Job]) -> Generator[Result, None, None]:
        return engine.in_order(work, jobs, self.workers)

    def grain(self, dealt: int) -> int:
        return TASK_BYTES if self.workers else 0
