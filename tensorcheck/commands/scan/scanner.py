"""One job's way from paths to the reports of its checkpoints."""

import os
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import TYPE_CHECKING, NamedTuple

from tensorcheck.checkpoints.checkpoint import Checkpoint, CheckpointFile
from tensorcheck.checkpoints.discover import discover
from tensorcheck.checkpoints.group import FileGroup
from tensorcheck.checkpoints.load import load, unless_read
from tensorcheck.checkpoints.scout import Scout
from tensorcheck.checkpoints.select import Selection
from tensorcheck.commands.scan.reference import Reference, load_base
from tensorcheck.commands.scan.runner import RuleRunner
from tensorcheck.errors import ReadError
from tensorcheck.execution import measure
from tensorcheck.execution.cache import Cache, CachedValues, CacheEntry
from tensorcheck.execution.forecast import Forecast, summarise_and_search
from tensorcheck.execution.plan import Order, is_sequential
from tensorcheck.execution.run import Reader
from tensorcheck.records import CheckpointReport, NotChecked, ScanReport, Suppressed
from tensorcheck.records.columns import column_of
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules import roles
from tensorcheck.rules.cast import flush_bands
from tensorcheck.rules.policy import Policy, add_up
from tensorcheck.rules.sheets import Measurements
from tensorcheck.storage.files import LOCAL, LocalVersion
from tensorcheck.storage.urls import is_url
from tensorcheck.words import matcher

if TYPE_CHECKING:
    from tensorcheck.commands.scan.audit import Auditor
    from tensorcheck.commands.scan.claims import Claim

BUCKETS = 1 << 12  # so that a search among ten million files is still quick beside reading one


class _Visit(NamedTuple):
    """A file's turn. It has no tensors to measure if its entry will have them by then."""

    file: CheckpointFile
    entry: CacheEntry
    tensors: list[Tensor] | None
    aliases: measure.Aliases
    claims: "Sequence[Claim]"  # of seals and checksums


class Scanner:
    def __init__(
        self,
        reader: Reader,
        cache: Cache,
        selection: Selection,
        policy: Policy,
        header_only: bool = False,
        verify: bool = False,
    ) -> None:
        self.reader, self.cache, self.selection, self.policy = reader, cache, selection, policy
        self.header_only, self.meter = header_only, reader.meter
        self.reference = None if policy.like is None else Reference(policy.like, selection)
        self.base, self.has_met_an_adapter = None if policy.base is None else load_base(policy.base), False
        self.gaps: list[NotChecked] = []  # that belong to no checkpoint
        self.companions: set[str | None] = set()  # files that were read by way of another
        self.verify, self.scout = verify, Scout(with_checksums=verify)
        self.bands = flush_bands(policy.cast) if policy.cast else {}
        self._auditor: Auditor | None = None

    @property
    def auditor(self) -> "Auditor":
        """A scan that meets no seal does without."""
        if not self._auditor:
            from tensorcheck.commands.scan.audit import Auditor

            self._auditor = Auditor(
                self.reader, self.cache, self.scout.ledger, self.selection, self.header_only, self.verify
            )
        return self._auditor

    @property
    def has_claims(self) -> bool:
        return self.verify or bool(self.scout.ledger.pages)

    def scan_paths(self, paths: Sequence[str]) -> Iterator[CheckpointReport]:
        local = [path for path in paths if not is_url(path)]
        if self.meter.progress or not self.header_only:
            self.expect(discover(local, [], self.selection.skip_files))
        groups = discover(paths, self.gaps, self.selection.skip_files, self.scout.see)
        if self.reference:
            groups = self.reference.with_absent_parts(paths, groups)
        yield from (report for _, report in self._scan(groups, is_remote=len(local) < len(paths)))
        self.gaps += self.scout.gaps
        for report in self.audit_the_rest():
            self.gaps += report.not_checked
            yield from [replace(report, not_checked=())] if report.findings or report.suppressed else ()

    def audit_the_rest(self, inside: str | None = None) -> Iterator[CheckpointReport]:
        """Judges the files of no checkpoint that seals and checksums speak of: all, or those `inside` a folder."""
        for path, outcome in self.auditor.audit_the_rest(inside) if self.has_claims else ():
            findings, suppressed = self.policy.judge(outcome.findings)
            report = CheckpointReport(path=path, files=(), findings=findings, not_checked=tuple(outcome.gaps))
            yield replace(report, strict=self.policy.strict, suppressed=suppressed)

    def expect(self, groups: Iterable[FileGroup]) -> None:
        """Learns how much there is to read of local files, and which of them will be reached more than once."""
        met: defaultdict[int, array[int]] = defaultdict(lambda: array("q"))  # 8 bytes to a file, where a set takes 80
        for path in (path for group in _with_state(groups) if group.storage is LOCAL for path in group.files):
            with suppress(OSError, ValueError):  # opening it will say why
                version = LocalVersion(path, os.stat(path))
                self.meter.total += version.size
                key = hash(identity := version.identity)
                if key in (bucket := met[key % BUCKETS]):
                    self.cache.visits[identity] = self.cache.visits.get(identity, 1) + 1
                else:
                    bucket.append(key)

    def scan(self, groups: Iterable[FileGroup], is_remote: bool) -> Iterator[tuple[Checkpoint, CheckpointReport]]:
        """For groups that the caller has found. Each call looks anew for the seals of their folders."""
        self.scout, self._auditor = Scout(), None
        return self._scan(self.scout.visit(groups), is_remote)

    def _scan(self, groups: Iterable[FileGroup], is_remote: bool) -> Iterator[tuple[Checkpoint, CheckpointReport]]:
        """The report of a checkpoint covers the training state that was saved with it."""
        requests = self.reader.threads if is_remote else 0
        checkpoints = self.scout.follow(load(_with_state(groups), self.selection, requests), requests)
        size = self.reader.device.task_bytes()
        orders = chain.from_iterable(self._orders(checkpoint, size) for checkpoint in checkpoints)
        work = partial(summarise_and_search, self.bands) if self.bands else measure.summarise
        growth = 1 if is_remote else self.reader.device.tasks_at_once  # requests should not wait behind each other
        with closing(self.reader.stream(work, orders, size, growth)) as stream:
            for model, _ in stream:
                assert isinstance(model, Checkpoint)
                report = self._run(model, stream).conclude(self.model_for(model), None, self.base_for(model))
                for state, _ in islice(stream, len(model.group.state) if model.group else 0):
                    assert isinstance(state, Checkpoint)
                    report = _joined(report, self._run(state, stream).conclude(None, model))
                yield model, report

    def _run(self, checkpoint: Checkpoint, stream: Iterator[tuple[Checkpoint | _Visit, measure.Results]]) -> RuleRunner:
        runner, companions = RuleRunner(checkpoint, self.policy), checkpoint.companions
        versions = *(file.version for file in checkpoint.files), *companions
        done_after = self.meter.done + sum(version.size for version in versions)
        claimed = []
        for visit, results in islice(stream, len(checkpoint.files)):
            assert isinstance(visit, _Visit)
            self._judge(visit, results, runner)
            claimed += [visit] if visit.claims else []
        for version in companions:
            runner.record(version.path, version.size, (), any(file.cached for file in runner.files[:1]))
            self.companions.add(version.path)
        self.meter.advance(done_after - self.meter.done)
        if claimed or self.has_claims:
            self._audit(claimed, runner)
        return runner

    def _audit(self, visits: Sequence[_Visit], runner: RuleRunner) -> None:
        self.auditor.drop(claim for visit in visits if visit.entry.failure for claim in visit.claims)
        claims = [claim for visit in visits if not visit.entry.failure for claim in visit.claims]
        outcome = self.auditor.audit(runner.checkpoint, claims)
        runner.findings += outcome.findings
        runner.compared += outcome.compared
        runner.checkpoint.not_checked = list(dict.fromkeys((*runner.checkpoint.not_checked, *outcome.gaps)))
        damaged = {finding.path for finding in outcome.findings if finding.severity == "error"}
        for visit in visits:
            if any(claim.entry.path in damaged for claim in visit.claims):
                self.cache.forget(visit.entry)

    def _orders(self, checkpoint: Checkpoint, size: int) -> Iterator[Order[Checkpoint | _Visit]]:
        """Gives an order that announces the checkpoint, and then one for each of its files."""
        self.meter.total += sum(file.version.size for file in checkpoint.files if file.version.is_remote)
        self.meter.total += sum(version.size for version in checkpoint.companions)
        yield Order(checkpoint, ())
        for file in checkpoint.files:
            entry, must_read = (CacheEntry(), False) if self.header_only else self.cache.entry_for(file)
            tensors, aliases = measure.distinct(file.to_measure) if file.format.is_pickled else (file.to_measure, {})
            claims = self.auditor.claims(checkpoint, file, entry.is_cached) if self.has_claims else ()
            hashings = self.auditor.hashings(claims) if claims else {}
            in_order = measure.in_file_order if is_sequential(hashings) else measure.ordered
            if must_read and not entry.is_wanted and len(tensors) == len(file.selected):
                tensors = measure.in_bundles(tensors, size)
            in_turn = in_order(tensors) if must_read else None
            measure.prepare(self.reader, in_turn or [])
            tiles = measure.tiles_of(in_turn or (), size, roles.is_token_table)
            unread = len(file.header.tensors) - len(in_turn or ())
            yield Order(_Visit(file, entry, in_turn, aliases, claims), tiles, unread, hashings)

    def _judge(self, visit: _Visit, results: measure.Results, runner: RuleRunner) -> None:
        file, entry, tensors, aliases, _ = visit
        if not self.header_only:
            values = Forecast(self.reader, bands=self.bands)
            try:
                measured = self._measurements(visit, values.sift(results) if self.bands else results)
                runner.take(measured, CachedValues(values, entry), file.path)
                if tensors:
                    entry.mismatches = self.reader.verify(file.tensors if aliases or file.weights else tensors)
                self.reader.confirm(file.versions if file.header.companions or not tensors else ())
                self.reader.confirm(file.sibling_versions)
            except ReadError as error:
                entry.failure = error.with_traceback(None)
                runner.discard(NotChecked(path=file.path, reason=self._cause(file, error), blocking=True))
                return
            if entry.mismatches:
                runner.reject(
                    [replace(f, path=f.path if file.header.companions else file.path) for f in entry.mismatches]
                )
            self.cache.keep(entry)
        runner.record(file.path, file.version.size, file.selected, entry.is_cached)

    def _measurements(self, visit: _Visit, results: measure.Results) -> Iterable[Measurements]:
        file, entry, tensors, aliases, _ = visit
        if tensors is None:
            return [entry.recall(file.measured)]
        if entry.is_wanted or aliases:
            measured = measure.merged(self.reader, tensors, results, roles.is_token_table)
            return [entry.learn(measure.with_aliases(measured, aliases))]
        return measure.merged_in_bundles(self.reader, tensors, results)

    def _cause(self, file: CheckpointFile, error: ReadError) -> str:
        """A file that has changed explains any failure to read it."""
        try:
            file.version.verify()
        except ReadError as own:
            return str(own)
        if error.path not in (None, file.path) and file.header.companions and not self.reader.cluster:
            return f"{os.path.basename(error.path or '')}: {error}"
        return f"it can be read here, but on a worker: {error}" if self.reader.cluster else str(error)

    def model_for(self, checkpoint: Checkpoint) -> Mapping[str, Tensor] | None:
        return self.reference.model_for(checkpoint) if self.reference and checkpoint.tensors else None

    def base_for(self, checkpoint: Checkpoint) -> Mapping[str, Tensor] | None:
        self.has_met_an_adapter |= self.base is not None and any(map(roles.is_lora, checkpoint.tensors.values()))
        return self.base

    def report(self, checkpoints: Iterable[CheckpointReport], is_whole: bool = True) -> ScanReport:
        """Unless it `is_whole`, it holds only the first checkpoint that fails, so that memory does not grow."""
        kept: list[CheckpointReport] = []
        gaps: list[NotChecked] = []
        suppressed: tuple[Suppressed, ...] = ()
        unmatched = [glob for scope in self.policy.scopes for glob in scope.globs]
        nothing: str | None = "nothing to check was given"
        nothing = "--skip-files leaves nothing to check" if self.selection.skip_files else nothing
        for checkpoint in checkpoints:
            if is_whole or (not kept and any(map(checkpoint.fails_on, checkpoint.findings))):
                kept.append(checkpoint)
            gaps += checkpoint.not_checked
            suppressed = add_up((*suppressed, *checkpoint.suppressed)) if checkpoint.suppressed else suppressed
            unmatched = [glob for glob in unmatched if not _has_a_match(checkpoint, glob)]
            nothing = "no tensor could be checked" if nothing and checkpoint.is_skipped else None
        gaps += (
            *unless_read(dict.fromkeys(self.gaps), self.companions),
            *self.selection.gaps(),
            *self.policy.not_applied,
        )
        if nothing and not any(gap.blocking for gap in gaps):
            gaps.append(NotChecked(path=None, reason=nothing, blocking=True))
        if self.base is not None and not self.has_met_an_adapter:
            gaps.append(NotChecked(path=None, reason="--base was given, and no LoRA adapter was found", blocking=True))
        if self.header_only:
            gaps.append(NotChecked(path=None, reason="the values: only headers were read", blocking=False))
        for glob in unmatched:
            reason = f"its settings for '{glob}', which matches no tensor"
            gaps.append(NotChecked(path=self.policy.path, reason=reason, blocking=False))
        return ScanReport(
            checkpoints=tuple(kept),
            files=tuple(file for checkpoint in kept for file in checkpoint.files),
            findings=tuple(finding for checkpoint in kept for finding in checkpoint.findings),
            not_checked=(*dict.fromkeys(gaps), *(self.reference.gaps() if self.reference else ())),
            strict=self.policy.strict,
            suppressed=suppressed,
            values_read=not self.header_only,
            policy=self.policy.path,
            npu=self.reader.npu_report(),
        )


def _with_state(groups: Iterable[FileGroup]) -> Iterator[FileGroup]:
    return (part for group in groups for part in (group, *group.state))


def _joined(report: CheckpointReport, state: CheckpointReport) -> CheckpointReport:
    return replace(
        report,
        files=report.files + state.files,
        findings=report.findings + state.findings,
        not_checked=report.not_checked + state.not_checked,
        suppressed=add_up(report.suppressed + state.suppressed),
    )


def _has_a_match(checkpoint: CheckpointReport, glob: str) -> bool:
    return any(any(map(matcher(glob), column_of(file.tensors, "name"))) for file in checkpoint.files)
