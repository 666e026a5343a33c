"""Where a job's chunks are worked on."""

from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import Protocol

from tensorcheck import engine
from tensorcheck.devices.cpu.device import TASK_BYTES
from tensorcheck.engine import Result
from tensorcheck.workflows.batch.chunks import Chunk

LIGHT_BYTES = 256 << 10  # with less to a chunk, threads lose more by passing the GIL around than they gain

Work = Callable[[list[Chunk]], Result]


class Pool(Protocol):
    def map(self, work: Work[Result], jobs: Iterable[list[Chunk]]) -> Generator[Result, None, None]:
        """In order, and a bounded number of jobs ahead. The work can be pickled."""

    def grain(self, left: int) -> int:
        """The bytes that one job should read, when about `left` bytes are still to be handed out."""


@dataclass(frozen=True)
class Threads:
    workers: int  # with 0, the caller does the work

    def map(self, work: Work[Result], jobs: Iterable[list[Chunk]]) -> Generator[Result, None, None]:
        return engine.in_order(work, jobs, self.workers, _is_light)

    def grain(self, left: int) -> int:
        return TASK_BYTES if self.workers else 0


def _is_light(job: list[Chunk]) -> bool:
    return not any(chunk.is_remote for chunk in job) and sum(chunk.size for chunk in job) <= LIGHT_BYTES * len(job)
