"""What a scan finds wrong with the copy as it now is, beside the headers that say where to mend it."""

from collections.abc import Container, Iterator
from dataclasses import replace
from typing import NamedTuple

from tensorcheck.checkpoints.checkpoint import Checkpoint, CheckpointFile
from tensorcheck.checkpoints.find import find, groups_of
from tensorcheck.checkpoints.load import load
from tensorcheck.checkpoints.select import Selection
from tensorcheck.commands.repair.copies import Copy
from tensorcheck.commands.repair.places import is_in_an_archive
from tensorcheck.commands.scan.scanner import Scanner
from tensorcheck.execution.cache import Cache
from tensorcheck.execution.run import Reader
from tensorcheck.records import Finding, Rule, ScanReport
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules.policy import Policy


class Fault(NamedTuple):
    """A finding, with the parts of the copy in which it lies."""

    finding: Finding
    checkpoint: Checkpoint
    file: CheckpointFile  # whose header describes the place
    tensor: Tensor | None  # as it is stored, so that a quantised weight's is its codes


def scan(path: str, reader: Reader, policy: Policy, header_only: bool = False) -> ScanReport:
    scanner = Scanner(reader, Cache(None), Selection(), policy, header_only)
    return scanner.report(scanner.scan_paths([path]))


class Diagnosis:
    """The faults of the copy. What the policy suppresses is not found, and so is not mended."""

    def __init__(self, copy: Copy, reader: Reader, policy: Policy, header_only: bool) -> None:
        self.copy, self.reader, self.policy, self.header_only = copy, reader, replace(policy, like=None), header_only
        self.changes_seen: int | None = None
        self.refresh()

    def refresh(self) -> None:
        """Scans the copy unless it is as it was last time, since a change may bring new values to light."""
        if self.changes_seen == len(self.copy.changes):
            return
        path, self.changes_seen = self.copy.path, len(self.copy.changes)
        self.findings = scan(path, self.reader, self.policy, self.header_only).findings
        groups = (group for group in groups_of(find([path]), []) if not is_in_an_archive(group.first.path))
        self.checkpoints = [part for one in load(groups, Selection()) for part in one.with_state]
        files = ((checkpoint, file) for checkpoint in self.checkpoints for file in checkpoint.files)
        self.owners = {version.path: (checkpoint, file) for checkpoint, file in files for version in file.versions}
        self.tensors: dict[tuple[str, str | None], Tensor] = {}
        for checkpoint, file in self.owners.values():
            weights = checkpoint.quantised.weights
            self.tensors |= {(file.path, t.name): t for t in file.header.tensors}
            self.tensors |= {(file.path, weights[t.name].name): t for t in file.header.tensors if t.name in weights}

    def faults(self, *rules: Rule, but: Container[str] = ()) -> Iterator[Fault]:
        """Gives the errors and warnings of these rules that lie in a file, but for some files. No rule means all."""
        names = {rule.name for rule in rules}
        for finding in self.findings:
            is_wanted = (finding.rule in names or not rules) and finding.severity != "note"
            if is_wanted and finding.path in self.owners and finding.path not in but:
                checkpoint, file = self.owners[finding.path]
                yield Fault(finding, checkpoint, file, self.tensors.get((file.path, finding.tensor)))
