"""Where jobs are worked on."""

from collections.abc import Callable, Generator, Iterable
from typing import NamedTuple, Protocol

from tensorcheck.devices.runtime.threads import Result, in_order
from tensorcheck.execution.plan import WorkItem, is_remote

LIGHT_BYTES = 256 << 10  # with less to an item, threads lose more by passing the GIL around than they gain
JOBS_LEFT = 4  # for each thread, at least, while jobs are larger than wanted

Job = list[WorkItem]


class Pool(Protocol):
    def map(self, work: Callable[[Job], Result], jobs: Iterable[Job]) -> Generator[Result, None, None]:
        """Gives the results in order, and stays a bounded number of jobs ahead. The work can be pickled."""

    def job_bytes(self, wanted: int, left: int) -> int:
        """Says how much one job should read, when about `left` bytes are still to be handed out."""


class Threads(NamedTuple):
    workers: int  # with 0, the caller does the work
    growth: int = 1  # a job may be so many times the wanted size

    def map(self, work: Callable[[Job], Result], jobs: Iterable[Job]) -> Generator[Result, None, None]:
        return in_order(work, jobs, self.workers, _is_light)

    def job_bytes(self, wanted: int, left: int) -> int:
        """Makes jobs large, since each opens its files, and smaller towards the end, so that no thread idles."""
        return min(max(left // (JOBS_LEFT * max(self.workers, 1)), wanted), self.growth * wanted)


def _is_light(job: Job) -> bool:
    size = sum([tile.size for item in job for tile in item.tiles])
    return size <= LIGHT_BYTES * len(job) and not any(is_remote(item.tiles) for item in job)
