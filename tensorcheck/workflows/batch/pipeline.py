"""Keeps the workers busy across the ends of files: small files share a job, and a large one is split among many."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import chain, takewhile
from typing import Any

from tensorcheck import engine
from tensorcheck.devices.base import Device, Partial
from tensorcheck.devices.cpu.device import TASK_BYTES
from tensorcheck.errors import ReadError
from tensorcheck.records import Measurement
from tensorcheck.rules import roles
from tensorcheck.workflows.batch import chunks
from tensorcheck.workflows.batch.chunks import Chunk
from tensorcheck.workflows.batch.known import Knowledge, Known
from tensorcheck.workflows.batch.pools import Pool
from tensorcheck.workflows.headers import Headers, Member

# In a job, and so in memory for each job that is under way.
MAX_ITEMS, MAX_TENSORS = 256, 1024


@dataclass
class Reading:
    """One file's measurements. They count only if the iterator ends without a ReadError."""

    member: Member
    known: Known
    measurements: Iterator[Measurement]


Item = Headers | Chunk | tuple[Member, Known, bool] | None  # None follows a file's last chunk


@dataclass
class Pipeline:
    device: Device | str
    pool: Pool
    knowledge: Knowledge
    advance: Callable[[int], None]
    total: Callable[[], int]  # bytes, as far as they are known

    def run(self, checkpoints: Iterable[Headers]) -> Generator[tuple[Headers, Iterator[Reading]], None, None]:
        """As with `itertools.groupby`, use up a checkpoint's readings before asking for the next."""
        with closing(self._results(self._plan(checkpoints))) as stream:
            for headers in stream:
                yield headers, self._readings(stream, len(headers.members))

    def _plan(self, checkpoints: Iterable[Headers]) -> Iterator[Item]:
        for headers in checkpoints:
            yield headers
            for member in headers.members:
                known, is_needed = self.knowledge.of(member)
                yield member, known, is_needed
                if is_needed:
                    yield from _until_it_fails(member, known)
                yield None

    def _results(self, items: Iterable[Item]) -> Generator[Any, None, None]:
        """The same items, with each chunk's result in its place."""
        under_way: deque[list[Item]] = deque()

        def jobs() -> Iterator[list[Chunk]]:
            for batch in self._batches(items):
                under_way.append(batch)
                yield [item for item in batch if isinstance(item, Chunk)]

        with closing(self.pool.map(partial(chunks.summarise_all, self.device), jobs())) as done:
            for results in map(iter, done):
                for item in under_way.popleft():
                    yield next(results) if isinstance(item, Chunk) else item

    def _batches(self, items: Iterable[Item]) -> Iterator[list[Item]]:
        batch: list[Item] = []
        dealt = size = tensors = 0
        for item in items:
            # A request takes long whatever its size, so it counts as a whole task.
            more = (TASK_BYTES if item.is_remote else item.size) if isinstance(item, Chunk) else 0
            is_full = (
                (size and size + max(more, 1) > self.pool.grain(self.total() - dealt))
                or len(batch) >= MAX_ITEMS
                or tensors >= MAX_TENSORS
            )
            if batch and is_full and item is not None:  # a file's result need not wait for the next job
                yield batch
                batch, dealt, size, tensors = [], dealt + size, 0, 0
            batch.append(item)
            size += more
            if isinstance(item, Chunk | Headers):
                tensors += len(item.task.segments if isinstance(item, Chunk) else item.tensors)
        if batch:
            yield batch

    def _readings(self, stream: Iterator[Any], count: int) -> Iterator[Reading]:
        for _ in range(count):
            member, known, is_needed = next(stream)
            results = iter(stream.__next__, None)
            yield Reading(member, known, self._measure(member, known, results) if is_needed else known.recall(member))
            deque(results, 0)  # what was under way when the file failed

    def _measure(
        self, member: Member, known: Known, results: Iterator[list[Partial] | ReadError]
    ) -> Iterator[Measurement]:
        partials = chain.from_iterable(map(_unless_failed, results))
        return known.learn(engine.merge(engine.ordered(member.tensors), partials, self.advance))


def _until_it_fails(member: Member, known: Known) -> Iterator[Chunk]:
    """The file's chunks. On a dead disk or server, each further one would wait for its own timeout."""
    planned = chunks.cut(member.edition, engine.ordered(member.tensors), TASK_BYTES, roles.is_token_table)
    return takewhile(lambda _: not known.failure, planned)


def _unless_failed(result: list[Partial] | ReadError) -> list[Partial]:
    if isinstance(result, ReadError):
        raise result
    return result
