"""The third stage: from a checkpoint to its statistics. Threads, the cache, hashes and the cluster stay in here."""

import os
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

from tensorcheck import system
from tensorcheck.checkpoints.checkpoint import Checkpoint, CheckpointFile
from tensorcheck.checkpoints.select import Selection
from tensorcheck.errors import ReadError
from tensorcheck.execution import summaries
from tensorcheck.execution.cache import Cache, CachedValues, CacheEntry
from tensorcheck.execution.plan import FileRead, Hashings, is_sequential
from tensorcheck.execution.reread import Rereader
from tensorcheck.execution.run import Reader
from tensorcheck.execution.tables import Bands, Tabulator, work_for
from tensorcheck.records.tensors import Mismatch, Tensor
from tensorcheck.statistics import StatisticsTable, ValueReader
from tensorcheck.storage.files import LocalVersion

if TYPE_CHECKING:
    from tensorcheck.execution.hashing import HashedFile, Hasher

BUCKETS = 1 << 12  # so that a search among ten million files is still quick beside reading one


class Wanted(NamedTuple):
    """What is to be measured, beyond the statistics that every tensor gets."""

    row_norms: Callable[[Sequence[Tensor]], Sequence[Tensor]]  # picks the tensors that need them
    flush_bands: Bands  # by dtype, the magnitudes that a cast would round to zero
    values: bool = True  # or else only the headers were asked for
    checksums: bool = False  # of other tools; a seal's are always taken


class FileStatistics(NamedTuple):
    """What was measured of one file, or of the arrays of one call. It has no table if its values were not read."""

    path: str | None
    size: int
    selected: Sequence[Tensor]
    table: StatisticsTable | None = None
    values: ValueReader | None = None  # by which a rule reads a tensor again
    mismatches: Sequence[Mismatch] = ()  # of CRCs
    is_cached: bool = False
    failure: str | None = None  # why it could not be read
    companions: Sequence[tuple[str, int]] = ()  # the paths and sizes of other files that hold its values


class Statistics(NamedTuple):
    files: Sequence[FileStatistics]
    hashed: "Sequence[HashedFile]" = ()
    state: Sequence["Statistics"] = ()  # of each part of the checkpoint's training state


@dataclass(eq=False, repr=False)
class _FilePlan:
    file: CheckpointFile
    entry: CacheEntry
    with_rows: set[Tensor]
    must_read: bool  # unless it is cached, or is another name of a file that is read before it
    tabulator: Tabulator | None = None


@dataclass(eq=False, repr=False)
class _CheckpointPlan:
    checkpoint: Checkpoint
    files: list[_FilePlan]
    hashed: "list[HashedFile]" = field(default_factory=list)


class Measurer:
    def __init__(self, reader: Reader, cache: Cache, selection: Selection, wanted: Wanted) -> None:
        self.reader, self.cache, self.selection, self.wanted = reader, cache, selection, wanted
        cache.answers = not wanted.checksums  # bytes can rot and leave a file's stamp as it was
        self.unplanned = 0  # bytes that `expect` has added to the total, and that no checkpoint has claimed yet

    @cached_property
    def hasher(self) -> "Hasher":
        """Made on first use, so that a scan that meets no seal starts sooner."""
        from tensorcheck.execution.hashing import Hasher

        return Hasher(self.reader, self.cache, self.selection, not self.wanted.values, self.wanted.checksums)

    def expect(self, paths: Iterable[str]) -> None:
        """Learns about how much there is to read of local files, and which of them will be reached more than once."""
        met: defaultdict[int, array[int]] = defaultdict(lambda: array("q"))  # 8 bytes to a file, where a set takes 80
        for path in paths:
            with suppress(OSError, ValueError):  # opening it will say why
                version = LocalVersion(path, system.status_of(path))
                self.reader.counter.total += version.size
                self.unplanned += version.size
                key = hash(version.identity)
                if key in met[key % BUCKETS]:
                    self.cache.expect_again(version)
                else:
                    met[key % BUCKETS].append(key)

    def measure(self, checkpoints: Iterable[Checkpoint]) -> Iterator[tuple[Checkpoint, Statistics]]:
        """Gives each with its statistics. The threads go on across files, so a store of small ones keeps them busy."""
        reader = self.reader
        reads = chain.from_iterable(map(self._reads, checkpoints))
        work = work_for(self.wanted.flush_bands)
        growth = 1 if reader.is_remote else reader.device.tasks_at_once  # requests should not wait behind each other
        with closing(reader.stream(work, reads, reader.device.task_bytes(), growth)) as stream:
            for plans, results in stream:
                results_of_files = chain([results], (later for _, later in stream))
                model, *state = (self._statistics(plan, results_of_files) for plan in plans)
                yield plans[0].checkpoint, model._replace(state=state)
        reader.counter.total -= self.unplanned
        if self.unplanned:
            self.unplanned = 0
            reader.counter.advance(0)

    def hash(self, checkpoint: Checkpoint) -> Statistics:
        """Hashes files that belong to no checkpoint, and of which something is expected."""
        return Statistics((), self.hasher.finish(self.hasher.plan(checkpoint, ())))

    def _reads(self, checkpoint: Checkpoint) -> Iterator[FileRead[list[_CheckpointPlan]]]:
        """Gives a read for each file, or an empty one if there is none, so that every checkpoint has its turn."""
        plans = [self._plan(part) for part in checkpoint.with_state]
        if not any(plan.files for plan in plans):
            yield FileRead(plans, ())
        for plan in plans:
            for own in plan.files:
                hashings: Hashings = self.hasher.hashings(own.file, plan.hashed) if plan.hashed else {}
                if own.must_read:
                    own.tabulator = Tabulator(self.reader, own.file, own.with_rows, is_sequential(hashings))
                tiles, planned = (own.tabulator.tiles(), len(own.tabulator.planned)) if own.tabulator else ((), 0)
                yield FileRead(plans, tiles, len(own.file.header.tensors) - planned, hashings)

    def _plan(self, checkpoint: Checkpoint) -> _CheckpointPlan:
        claimed = min(checkpoint.size, self.unplanned)
        self.unplanned -= claimed
        self.reader.counter.total += checkpoint.size - claimed
        plan = _CheckpointPlan(checkpoint, [])
        for file in checkpoint.files:
            entry, with_rows, must_read = CacheEntry(), set[Tensor](), False
            if self.wanted.values:
                with_rows = set(self.wanted.row_norms(file.to_measure))
                entry, must_read = self.cache.entry_for(file, with_rows, self.wanted.flush_bands)
            plan.files.append(_FilePlan(file, entry, with_rows, must_read))
        if checkpoint.expected:
            plan.hashed = self.hasher.plan(checkpoint, [own.file for own in plan.files if own.entry.is_cached])
        return plan

    def _statistics(self, plan: _CheckpointPlan, results_of_files: Iterator[summaries.Results]) -> Statistics:
        counter, companions = self.reader.counter, plan.checkpoint.companions
        done_after = counter.done + plan.checkpoint.size
        files = [self._of_a_file(own, next(results_of_files)) for own in plan.files]
        if companions:
            files[0] = files[0]._replace(companions=[(version.path, version.size) for version in companions])
        counter.advance(done_after - counter.done)
        if not plan.hashed:
            return Statistics(files)
        hashed = self.hasher.finish(plan.hashed, [own.file for own in plan.files if own.entry.failure])
        for own in plan.files:
            if any(file.owner is own.file and file.is_damaged for file in hashed):
                self.cache.forget(own.entry)
        return Statistics(files, hashed)

    def _of_a_file(self, plan: _FilePlan, results: summaries.Results) -> FileStatistics:
        file, entry, reader = plan.file, plan.entry, self.reader
        unread = FileStatistics(file.path, file.version.size, file.selected)
        if not self.wanted.values:
            return unread
        try:
            if plan.tabulator:
                table = plan.tabulator.table(results, self.wanted.flush_bands)
                entry.learn(table, self.wanted.flush_bands, reader.verify(file.tensors, file.all_versions))
            else:
                table = entry.recall(file.measured)
                reader.confirm(file.all_versions)
        except ReadError as error:
            entry.failure = error.with_traceback(None)
            return unread._replace(failure=self.cause_of(file, error))
        self.cache.keep(entry)
        values = CachedValues(Rereader(reader), entry, self.cache)
        return unread._replace(table=table, values=values, mismatches=entry.mismatches, is_cached=entry.is_cached)

    def cause_of(self, file: CheckpointFile, error: ReadError) -> str:
        """Says why a file could not be read. If it has changed, that explains any failure."""
        try:
            file.version.verify()
        except ReadError as own:
            return str(own)
        if self.reader.cluster:
            return f"it can be read here, but on a worker: {error}"
        if error.path not in (None, file.path) and file.header.companions:
            return f"{os.path.basename(error.path or '')}: {error}"
        return str(error)
