"""The scan, which joins the stages: find, load, measure, judge and report."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from tensorcheck import devices
from tensorcheck.checkpoints.checkpoint import Checkpoint
from tensorcheck.checkpoints.documents import with_documents
from tensorcheck.checkpoints.find import find, groups_of, likely_files
from tensorcheck.checkpoints.group import FileGroup
from tensorcheck.checkpoints.load import headers_at_once, load, unless_read
from tensorcheck.checkpoints.manifest import Manifest
from tensorcheck.checkpoints.select import Selection
from tensorcheck.commands.scan.judge import judge
from tensorcheck.commands.scan.reference import References
from tensorcheck.commands.scan.report import report_of
from tensorcheck.errors import OptionError
from tensorcheck.execution.cache import Cache
from tensorcheck.execution.measure import Measurer, Statistics, Wanted
from tensorcheck.execution.run import Reader
from tensorcheck.records import CheckpointReport, NotChecked, ScanReport
from tensorcheck.rules import roles
from tensorcheck.rules.cast import flush_bands
from tensorcheck.rules.policy import Policy
from tensorcheck.storage.location import Location


def check_options(header_only: bool, verify: bool, cast: str | None) -> None:
    """A policy's cast may go with `header_only`, as all its rules for values do. One that is asked for may not."""
    if header_only and cast:
        raise OptionError("--cast needs the values, so it cannot go with --header-only")
    if header_only and verify:
        raise OptionError("--verify needs every byte, so it cannot go with --header-only")


class Scanner:
    """One job. Take the checkpoints' reports from a `scan_` method as they come, and pass them to `report`."""

    def __init__(
        self,
        reader: Reader,
        cache: Cache,
        selection: Selection,
        policy: Policy,
        header_only: bool = False,
        verify: bool = False,
    ) -> None:
        self.reader, self.selection, self.policy = reader, selection, policy
        self.wanted = Wanted(
            roles.token_tables, flush_bands(policy.cast) if policy.cast else {}, not header_only, verify
        )
        self.measurer = Measurer(reader, cache, selection, self.wanted)
        self.references = References(policy, selection)
        self.manifest = Manifest(with_checksums=verify)
        self.gaps: list[NotChecked] = []  # that belong to no checkpoint
        self.companions: set[str | None] = set()  # files that were read by way of another

    def scan_paths(self, paths: Sequence[str]) -> Iterator[CheckpointReport]:
        if self.wanted.values or self.reader.counter.progress:
            self.measurer.expect(likely_files(paths, self.selection.skip_files))
        inventories = self.manifest.noting(find(paths, self.selection.skip_files))
        groups = self.references.with_absent_parts(paths, groups_of(inventories, self.gaps))
        for _, report in self._scan(groups):
            yield report
        for report in self.scan_the_rest():
            self.gaps += report.not_checked
            if report.findings or report.suppressed:
                yield replace(report, not_checked=())
        self.gaps += self.manifest.gaps

    def scan_found(self, groups: Sequence[FileGroup]) -> Iterator[tuple[Checkpoint, CheckpointReport]]:
        """Scans groups that the caller has found. Each call looks anew for the seals of their folders."""
        parts = [part for group in groups for part in group.with_state]
        self.measurer.expect(file.path for part in parts for file in part.files if file.is_local)
        self.manifest = Manifest()
        return self._scan(self.manifest.entering(groups))

    def _scan(self, groups: Iterable[FileGroup]) -> Iterator[tuple[Checkpoint, CheckpointReport]]:
        requests = headers_at_once(self.reader.is_remote)
        checkpoints = map(with_documents, self.manifest.attach(load(groups, self.selection, requests), requests))
        for checkpoint, statistics in self.measurer.measure(checkpoints):
            yield checkpoint, self.judge(checkpoint, statistics)

    def scan_the_rest(self, inside: Location | None = None) -> Iterator[CheckpointReport]:
        """Verifies the files of no checkpoint that seals and sums speak of. It gives a report for each folder."""
        for path, expected in self.manifest.take_the_rest(inside):
            folder = Checkpoint(path, expected=tuple(expected), is_whole=False)
            yield self.judge(folder, self.measurer.hash(folder))

    def scan_arrays(self, live: Checkpoint, choice: devices.Choice) -> CheckpointReport:
        from tensorcheck.execution.live import measure_arrays

        selected = self.selection.of(list(live.tensors.values()))
        return self.judge(live, measure_arrays(selected, self.reader, choice, self.wanted))

    def judge(self, checkpoint: Checkpoint, statistics: Statistics) -> CheckpointReport:
        self.companions.update(version.path for part in checkpoint.with_state for version in part.companions)
        return judge(checkpoint, statistics, self.policy, self.references.of(checkpoint), self.wanted.checksums)

    def report(self, checkpoints: Iterable[CheckpointReport], keeps_all: bool = True) -> ScanReport:
        """Gives the job's report. Unless it `keeps_all`, it keeps only the first checkpoint that fails, for memory."""

        def gaps() -> Iterator[NotChecked]:  # which are known once the checkpoints have all come
            yield from unless_read(self.gaps, self.companions)
            yield from self.selection.gaps()
            yield from self.references.gaps()

        report = report_of(checkpoints, gaps(), self.policy, self.selection, self.wanted.values, keeps_all)
        return replace(report, npu=self.reader.npu_report())
