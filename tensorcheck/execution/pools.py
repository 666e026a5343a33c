"""Where jobs are worked on."""

from collections.abc import Callable, Generator, Iterable
from typing import NamedTuple, Protocol

from tensorcheck.devices.runtime.threads import Result, in_order
from tensorcheck.execution.plan import Errand, is_remote

LIGHT_BYTES = 256 << 10  # with less to a task, threads lose more by passing the GIL around than they gain

Job = list[Errand]


class Pool(Protocol):
    def map(self, work: Callable[[Job], Result], jobs: Iterable[Job]) -> Generator[Result, None, None]:
        """Gives the results in order, and stays a bounded number of jobs ahead. The work can be pickled."""

    def job_bytes(self, wanted: int, left: int) -> int:
        """Says how much one job should read, when about `left` bytes are still to be handed out."""


class Threads(NamedTuple):
    workers: int  # with 0, the caller does the work

    def map(self, work: Callable[[Job], Result], jobs: Iterable[Job]) -> Generator[Result, None, None]:
        return in_order(work, jobs, self.workers, _is_light)

    def job_bytes(self, wanted: int, left: int) -> int:
        return wanted


def _is_light(job: Job) -> bool:
    size = sum([tile.size for tiles, _ in job for tile in tiles])
    return size <= LIGHT_BYTES * len(job) and not any(is_remote(tiles) for tiles, _ in job)
