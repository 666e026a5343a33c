"""One job's way from paths to the reports of its checkpoints."""

import os
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from typing import Any

from tensorcheck import devices
from tensorcheck.devices.runtime.cores import thread_count
from tensorcheck.errors import ReadError
from tensorcheck.formats import saves
from tensorcheck.formats.shards import stem_of
from tensorcheck.records import CheckpointReport, NotChecked, ScanReport, Suppressed, Tensor
from tensorcheck.rules.policy import Policy, add_up
from tensorcheck.storage.files import LOCAL, LocalEdition
from tensorcheck.storage.urls import is_url
from tensorcheck.words import matches
from tensorcheck.workflows.batch.chunks import UNOPENED
from tensorcheck.workflows.batch.known import Knowledge, Remembered
from tensorcheck.workflows.batch.pipeline import Pipeline, Reading
from tensorcheck.workflows.batch.pools import Pool, Threads
from tensorcheck.workflows.checkpoints import discover
from tensorcheck.workflows.headers import Headers, Member, read_headers
from tensorcheck.workflows.inspection import Inspection
from tensorcheck.workflows.reference import Reference
from tensorcheck.workflows.second_look import SecondLook
from tensorcheck.workflows.selection import Selection
from tensorcheck.workflows.survey import Checkpoint, read_config

BUCKETS = 1 << 12  # so that a search among ten million files is still quick beside reading one


class Scanner:
    def __init__(
        self,
        selection: Selection,
        policy: Policy,
        header_only: bool,
        choice: devices.Choice,
        threads: int | None,
        progress: Callable[[int, int], None] | None,
        knowledge: Knowledge | None = None,
        cluster: Pool | None = None,
    ) -> None:
        self.selection, self.policy, self.header_only, self.progress = selection, policy, header_only, progress
        self.reference = None if policy.like is None else Reference(policy.like, selection)
        self.choice, self.threads, self.done, self.total = choice, thread_count(threads), 0, 0
        self.device = devices.select("cpu" if cluster else choice, None, threads)  # for data on the host
        self.knowledge, self.cluster = knowledge or Knowledge(None), cluster
        self.pool = cluster or Threads(self.device.workers(UNOPENED, self.threads))
        self.gaps: list[NotChecked] = []  # that belong to no checkpoint

    def scan_paths(self, paths: Sequence[str]) -> Iterator[CheckpointReport]:
        local = [path for path in paths if not is_url(path)]
        if self.progress or not self.header_only:
            self.expect(discover(local, []))
        checkpoints = discover(paths, self.gaps)
        if self.reference:
            checkpoints = self.reference.with_absent_parts(paths, checkpoints)
        return self.scan_checkpoints(checkpoints, self.threads if len(local) < len(paths) else 0)

    def expect(self, checkpoints: Iterable[Checkpoint]) -> None:
        """Learns how much there is to read, and which of these local files will be reached more than once."""
        met: defaultdict[int, array[int]] = defaultdict(lambda: array("q"))  # 8 bytes to a file, where a set takes 80
        visits: Counter[Hashable] = Counter()
        for path in (path for checkpoint in checkpoints for path in checkpoint.files):
            with suppress(OSError, ValueError):  # opening it will say why
                edition = LocalEdition(path, os.stat(path))
                self.total += edition.size
                key = hash(identity := edition.identity)
                if key in (bucket := met[key % BUCKETS]):
                    visits[identity] = visits.get(identity, 1) + 1
                else:
                    bucket.append(key)
        self.knowledge.visits = visits

    def scan_checkpoints(self, checkpoints: Iterable[Checkpoint], requests: int = 0) -> Iterator[CheckpointReport]:
        """`requests` says how many headers to ask for at once."""
        all_headers = map(self.counted, read_headers(checkpoints, self.selection, requests))
        if self.header_only:
            yield from (self.inspect(headers, None) for headers in all_headers)
            return
        device = str(self.choice) if self.cluster else self.device
        pipeline = Pipeline(device, self.pool, self.knowledge, self.advance, lambda: self.total)
        with closing(pipeline.run(all_headers)) as work:
            for headers, readings in work:
                yield self.inspect(headers, readings)

    def counted(self, headers: Headers) -> Headers:
        if headers.checkpoint.storage is not LOCAL:
            self.total += sum(member.size for member in headers.members)
        return headers

    def inspect(self, headers: Headers, readings: Iterator[Reading] | None) -> CheckpointReport:
        checkpoint, done_after = headers.checkpoint, self.done + sum(member.size for member in headers.members)
        inspection = Inspection(checkpoint.path, headers.tensors, self.policy, headers.findings, headers.not_checked)
        if readings is None:
            for member in headers.members:
                _record(member, inspection, False)
        else:
            for reading in readings:
                self.take(reading, inspection)
        config = _config(checkpoint, inspection) if headers.is_whole else {}
        self.advance(done_after - self.done)
        return inspection.conclude(headers.homes, headers.is_whole, config, self.model_for(checkpoint, inspection))

    def take(self, reading: Reading, inspection: Inspection) -> None:
        member, known = reading.member, reading.known
        values = Remembered(SecondLook(member.edition, self.cluster or Threads(self.threads)), known)
        try:
            inspection.take(reading.measurements, values, member.path)
            member.edition.verify()
        except ReadError as error:
            known.failure = error.with_traceback(None)
            reason = _cause(member, f"it can be read here, but on a worker: {error}" if self.cluster else str(error))
            inspection.discard(NotChecked(path=member.path, reason=reason, blocking=True))
        else:
            self.knowledge.keep(known)
            _record(member, inspection, known.is_cached)

    def model_for(self, checkpoint: Checkpoint | None, inspection: Inspection) -> Mapping[str, Tensor] | None:
        if not self.reference or not inspection.tensors:
            return None
        if isinstance(model := self.reference.model_for(checkpoint), NotChecked):
            inspection.not_checked.append(model)
            return None
        return model

    def advance(self, size: int) -> None:
        self.done += size
        if self.progress:
            self.progress(self.done, max(self.total, self.done))

    def report(self, checkpoints: Iterable[CheckpointReport], is_whole: bool = True) -> ScanReport:
        """Unless it `is_whole`, it holds only the first checkpoint that fails, so that memory does not grow."""
        kept: list[CheckpointReport] = []
        gaps: list[NotChecked] = []
        suppressed: tuple[Suppressed, ...] = ()
        unmatched = [glob for scope in self.policy.scopes for glob in scope.globs]
        nothing: str | None = "nothing to check was given"
        for checkpoint in checkpoints:
            if is_whole or (not kept and any(map(checkpoint.fails_on, checkpoint.findings))):
                kept.append(checkpoint)
            gaps += checkpoint.not_checked
            suppressed = add_up((*suppressed, *checkpoint.suppressed)) if checkpoint.suppressed else suppressed
            unmatched = [glob for glob in unmatched if not _has_a_match(checkpoint, glob)]
            nothing = "no tensor could be checked" if nothing and checkpoint.is_skipped else None
        gaps += *dict.fromkeys(self.gaps), *self.selection.gaps()
        if nothing and not any(gap.blocking for gap in gaps):
            gaps.append(NotChecked(path=None, reason=nothing, blocking=True))
        if self.header_only:
            gaps.append(NotChecked(path=None, reason="the values: only headers were read", blocking=False))
        for glob in unmatched:
            reason = f"its settings for '{glob}', which matches no tensor"
            gaps.append(NotChecked(path=self.policy.path, reason=reason, blocking=False))
        return ScanReport(
            checkpoints=tuple(kept),
            files=tuple(file for checkpoint in kept for file in checkpoint.files),
            findings=tuple(finding for checkpoint in kept for finding in checkpoint.findings),
            not_checked=(*gaps, *(self.reference.gaps() if self.reference else ())),
            strict=self.policy.strict,
            suppressed=suppressed,
            values_read=not self.header_only,
            policy=self.policy.path,
            npu=self.device.npu_report(),
        )


def _has_a_match(checkpoint: CheckpointReport, glob: str) -> bool:
    return any(matches(tensor.name, glob) for file in checkpoint.files for tensor in file.tensors)


def _record(member: Member, inspection: Inspection, is_cached: bool) -> None:
    inspection.record(member.path, member.size, member.selected, is_cached)
    if unread := len(member.selected) - len(member.tensors):
        reason = f"the values of {unread:,} of {len(member.selected):,} tensors, whose bytes are missing or misplaced"
        inspection.not_checked.append(NotChecked(path=member.path, reason=reason, blocking=False))


def _cause(member: Member, complaint: str) -> str:
    """A file that has changed explains any failure to read it."""
    try:
        member.edition.verify()
    except ReadError as own:
        return str(own)
    return complaint


def _config(checkpoint: Checkpoint, inspection: Inspection) -> Mapping[str, Any]:
    """The config.json beside it, unless this is an adapter or some other companion of the model."""
    folder, name = os.path.split(checkpoint.files[0])
    path = os.path.join(folder, saves.CONFIG)
    if not saves.DESCRIBED_BY_CONFIG.fullmatch(stem_of(name)) or not checkpoint.storage.exists(path):
        return {}
    if isinstance(config := read_config(checkpoint.storage, path), NotChecked):
        inspection.not_checked.append(config)
        return {}
    return config
