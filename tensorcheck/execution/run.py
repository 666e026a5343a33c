"""The reader, which runs work over tiles on threads or on a cluster, and gives the results in order."""

from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any

from tensorcheck import devices
from tensorcheck.devices.base import Device
from tensorcheck.devices.cpu.device import Cpu
from tensorcheck.devices.runtime.buffers import thread_buffer
from tensorcheck.devices.runtime.threads import Result, thread_count
from tensorcheck.errors import ReadError
from tensorcheck.execution import plan
from tensorcheck.execution.plan import FileRead, Key, Sides, Tile, WorkItem
from tensorcheck.execution.pools import Job, Pool, Threads
from tensorcheck.execution.values import Pieces, Values, is_scattered
from tensorcheck.paths import has_a_url
from tensorcheck.records import NpuReport
from tensorcheck.records.tensors import CrcPiece, Hashes, Member, Mismatch, Source, Tensor
from tensorcheck.storage.base import AFTER_A_JOB, FileVersion

ALL_BUFFERS = 48 << 20  # bytes, for the tiles of all threads

Progress = Callable[[int, int], None]
Work = Callable[[Device, Values, list[Tile]], Sequence[Result]]  # gives a result for each tile
Outcome = tuple[Sequence[Any], Pieces, Hashes] | ReadError  # of a work item


@dataclass(eq=False, repr=False)
class ByteCounter:
    """Counts the bytes that have been read, and tells `progress`."""

    progress: Progress | None = None
    done: int = 0
    total: int = 0

    def advance(self, size: int) -> None:
        self.done += size
        if self.progress:
            self.progress(self.done, max(self.total, self.done))


@dataclass(eq=False, repr=False)
class Reader:
    """Runs work over tiles on a device. What it has read counts only once `verify` has passed."""

    device: Device
    threads: int  # with 0, the caller does the work
    counter: ByteCounter = field(default_factory=ByteCounter)
    cluster: Pool | None = None
    is_remote: bool = False  # whether some of what it reads may lie at URLs
    pieces: Pieces = field(default_factory=lambda: defaultdict(list))
    hashes: Hashes = field(default_factory=lambda: defaultdict(dict))  # for whoever asked for them to take out

    def stream(
        self, work: Work[Result], reads: Iterable[FileRead[Key]], job_bytes: int, growth: int = 1
    ) -> Generator[tuple[Key, Iterator[tuple[Tile, Result]]], None, None]:
        """Gives each read's results, which raise ReadError if it fails. Workers go on across the ends of reads.

        As with `itertools.groupby`, asking for the next read drops what is left of this one. Work whose
        results are small may let jobs be `growth` times as large, while much is left to read.
        """
        pool = self.cluster or self._pool(growth)
        under_way: deque[tuple[FileRead[Key], WorkItem]] = deque()

        def jobs() -> Iterator[Job]:
            for job in plan.deal(reads, lambda dealt: pool.job_bytes(job_bytes, self.counter.total - dealt)):
                under_way.extend(job)
                yield [item for _, item in job]

        def up_to_the_last(item: WorkItem, outcome: Outcome) -> Iterator[tuple[WorkItem, Outcome]]:
            yield item, outcome
            while not item.is_last:
                _, item, outcome = next(finished)
                yield item, outcome

        with closing(pool.map(partial(run_job, work, self.device), jobs())) as done:
            finished = ((*under_way.popleft(), outcome) for outcomes in done for outcome in outcomes)
            for read, item, outcome in finished:
                items = up_to_the_last(item, outcome)
                yield read.key, self._results(items)
                read.is_cancelled = True
                deque(items, 0)

    def run(self, work: Work[Result], tiles: Iterable[Tile], job_bytes: int) -> Iterator[tuple[Tile, Result]]:
        """Gives the result of each tile, or raises ReadError."""
        if not self.threads and not self.cluster:  # a plain loop starts sooner, which counts in a small job
            for ((_, item),) in plan.deal([FileRead(None, tiles)], lambda _: job_bytes):
                yield from self._results(zip([item], run_job(work, self.device, [item]), strict=True))
            return
        with closing(self.stream(work, [FileRead(None, tiles)], job_bytes)) as stream:
            for _, results in stream:
                yield from results

    def map(
        self, work: Callable[..., Result], tiles: Iterable[Tile], tile_bytes: int = 0
    ) -> Iterator[tuple[Tile, Result]]:
        """Runs `work(device, tile, *sides)` on each tile, with each side as an array in the thread's buffer."""
        tile_bytes = tile_bytes or plan.TILE_BYTES
        most = max(ALL_BUFFERS * self.device.tiles_at_once // tile_bytes, 1)
        reader = self if self.threads <= most else replace(self, threads=most)
        return reader.run(partial(_on_each_tile, work, tile_bytes), tiles, plan.JOB_BYTES)

    def in_row_order(self, *tensors: Tensor) -> Sides:
        """Gives the tensors in a form of which a range of rows is quick to read."""
        if not any(map(is_scattered, tensors)):
            return tensors
        with Values() as values:
            regrouped = tuple(map(values.regrouped, tensors))
        self._keep(values.pieces)
        return regrouped

    def aside(self, tensor: Tensor) -> "Reader":
        """Gives a reader for reading one tensor again. That is rare, so a CPU does it whatever the device."""
        is_large = tensor.size > plan.TILE_BYTES
        cluster = self.cluster if is_large and tensor.is_one_span else None  # workers cannot see a temporary copy
        return Reader(Cpu(), self.threads if is_large else 0, ByteCounter(total=tensor.size), cluster, self.is_remote)

    def verify(self, tensors: Iterable[Tensor], files: Iterable[Source] = ()) -> list[Mismatch]:
        """Finds the tensors whose bytes fail a checksum. Raises ReadError if their files or `files` have changed."""
        tensors = list(tensors)
        parts = [*tensors, *(sibling for tensor in tensors if tensor.encoding for sibling in tensor.siblings)]
        sources = dict.fromkeys([extent.source for part in parts for extent in part.extents])
        members = list(dict.fromkeys([member for source in sources for member in _checks_of(source)]))
        damaged = self._damaged(members) if members else set()
        self.confirm(dict.fromkeys([*sources, *(member.file for member in members), *files]))
        placed = ((part, extent.source) for part in parts for extent in part.extents) if damaged else ()
        mismatches = (Mismatch(part, member) for part, source in placed for member in _checks_of(source))
        return [mismatch for mismatch in dict.fromkeys(mismatches) if mismatch.member in damaged]

    def confirm(self, sources: Iterable[Source]) -> None:
        """Raises ReadError if a file among the sources has changed."""
        for source in sources:
            if isinstance(source, FileVersion):
                try:
                    source.verify()
                except ReadError as error:
                    raise error.at(source.path) from None

    def npu_report(self) -> NpuReport | None:
        npu = devices.as_npu(self.device)
        return npu.report() if npu else None

    def _pool(self, growth: int) -> Pool:
        workers = self.device.workers(self.threads)
        if self.is_remote and workers:
            from tensorcheck.execution.downloads import Downloads

            return Downloads(workers)
        return Threads(workers, growth)

    def _results(self, items: Iterable[tuple[WorkItem, Outcome]]) -> Iterator[tuple[Tile, Any]]:
        for item, outcome in items:
            if isinstance(outcome, ReadError):
                raise outcome
            results, pieces, hashes = outcome
            self._keep(pieces)
            for hashing, more in hashes.items():
                self.hashes[hashing] |= more
            self.counter.advance(sum([tile.size for tile in item.tiles]))
            yield from zip(item.tiles, results, strict=True)

    def _keep(self, pieces: Pieces) -> None:
        for member, more in pieces.items():
            self.pieces[member] += more

    def _damaged(self, members: list[Member]) -> set[Member]:
        from tensorcheck.storage.members import is_intact

        def read(member: Member, offset: int, size: int) -> CrcPiece:
            values.fill(member, memoryview(bytearray(size)), offset)
            return values.pieces[member].pop()

        damaged = set[Member]()
        for _, run in groupby(members, lambda member: member.file):
            with Values() as values:
                damaged.update(one for one in run if not is_intact(one, self.pieces.pop(one, ()), partial(read, one)))
        return damaged


def _checks_of(source: Source) -> list[Member]:
    """Gives the members that vouch for a source. One that has no CRC of its own may lie in a file that has."""
    around = source.file.checked if isinstance(source, Member) and source.crc is None else None
    return [member for member in (source.checked, around) if member]


@contextmanager
def reading(
    paths: Sequence[str],
    choice: devices.Choice,
    threads: int | None,
    progress: Progress | None,
    scheduler: str | None = None,
    gpu: int | None = None,
) -> Iterator[Reader]:
    """Gives a reader for these paths, and for arrays on `gpu`, with its device chosen and its cluster reached."""
    count, counter = thread_count(threads), ByteCounter(progress)
    is_remote = has_a_url(paths)
    try:
        if scheduler is None:
            yield Reader(devices.select(choice, gpu, threads), count, counter, is_remote=is_remote)
            return
        from tensorcheck.execution.cluster import Cluster

        with closing(Cluster(scheduler, paths)) as cluster:
            yield Reader(devices.select_for_workers(choice), count, counter, cluster, is_remote)
    finally:
        for free in AFTER_A_JOB:
            free()


def run_job(work: Work[Any], device: Device, job: Job) -> list[Outcome]:
    """Does the work on each item of a job. One that fails does not stop the others."""
    outcomes: list[Outcome] = []
    for tiles, hashings, _, fetched in job:
        try:
            with Values(tiles, hashings, fetched) as values:
                outcomes.append((work(device, values, tiles) if tiles else (), values.pieces, values.finish_hashes()))
        except ReadError as error:
            outcomes.append(error.with_traceback(None))
    return outcomes


def _on_each_tile(
    work: Callable[..., Result], tile_bytes: int, device: Device, values: Values, tiles: list[Tile]
) -> list[Result]:
    results, is_live = [], any(tensor.path is None for tile in tiles for tensor in tile.tensors)
    with nullcontext(thread_buffer(tile_bytes)) if is_live else device.room_for_files(tile_bytes) as buffer:
        for tile in tiles:
            addresses = range(buffer, buffer + tile_bytes, tile_bytes // len(tile.tensors))
            places = list(zip(tile.tensors, addresses, strict=True))
            decoder = device.workspace(1)
            with decoder:
                results.append(work(device, tile, *[values.tile(tile, *place, decoder) for place in places]))
    return results
