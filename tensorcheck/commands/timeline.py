"""A run's checkpoints in the order of their steps, and where it went wrong."""

import math
import os
import re
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import NamedTuple

from tensorcheck.checkpoints.checkpoint import Checkpoint
from tensorcheck.checkpoints.discover import discover, not_weights
from tensorcheck.checkpoints.group import FileGroup, Role
from tensorcheck.checkpoints.load import unless_read
from tensorcheck.checkpoints.names.saves import is_training_state
from tensorcheck.checkpoints.names.steps import role_of, save_of
from tensorcheck.commands.scan.scanner import Scanner
from tensorcheck.errors import TensorcheckError
from tensorcheck.records import CheckpointReport, NotChecked, Report, Suppressed
from tensorcheck.records.comparisons import Step, TimelineReport
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules import roles
from tensorcheck.rules.catalog import each_save
from tensorcheck.rules.policy import Policy, add_up
from tensorcheck.rules.shards import MISSING_WEIGHTS
from tensorcheck.rules.subjects import Save, Trend
from tensorcheck.storage.locate import locate
from tensorcheck.storage.urls import is_url
from tensorcheck.words import below, listed

ABSENT = -1.0  # in place of a norm
_WRAPPER = re.compile(r"\A(?:module\.|_orig_mod\.)*")  # which a run may gain when it resumes


class _Part(NamedTuple):
    """A checkpoint of a save. Its role, such as `unet`, tells its tensors from those of the same name in another."""

    role: str
    group: FileGroup

    @property
    def is_training_state(self) -> bool:
        return self.group.role is not Role.WEIGHTS or is_training_state(self.role.rpartition("/")[2])


@dataclass
class _Save:
    path: str
    step: int | None
    parts: list[_Part] = field(default_factory=list)


def timeline(run: str, scanner: Scanner) -> TimelineReport:
    (storage, folder), gaps = locate(run), list[NotChecked]()
    if os.path.isfile(run) or (is_url(run) and not storage.is_folder(folder) and storage.exists(folder)):
        raise TensorcheckError(f"{folder} is a file; name the folder that holds a run's checkpoints")
    groups = list(_of_the_run(discover([run], gaps, scanner.selection.skip_files), folder, gaps))
    history = _History(scanner.policy, saves := _saves(folder, groups))
    scanner.expect(groups)
    scanned = scanner.scan([part.group for save in saves for part in save.parts], is_url(run))
    steps = [history.add(save, list(islice(scanned, len(save.parts)))) for save in saves]
    bad = next((i for i, step in enumerate(steps) if step.verdict == "fail"), len(steps))
    return TimelineReport(
        run=folder,
        steps=tuple(steps),
        last_good=next((step for step in reversed(steps[:bad]) if step.verdict == "pass"), None),
        first_bad=steps[bad] if bad < len(steps) else None,
        went_first={label: history.norms_of(label) for label in history.went_first or ()},
        policy=scanner.policy.path,
        findings=tuple(finding for step in steps for finding in step.findings),
        not_checked=(*history.gaps, *unless_read(gaps, scanner.companions), *scanner.selection.gaps()),
        strict=scanner.policy.strict,
        suppressed=add_up(history.suppressed),
        npu=scanner.reader.npu_report(),
    )


def _of_the_run(groups: Iterable[FileGroup], run: str, gaps: list[NotChecked]) -> Iterator[FileGroup]:
    """A copy counts if it lies in a save, as DeepSpeed's does, or is one, like `step-100.pt` by a final model."""
    for group in groups:
        is_in_a_save = group.role is Role.COPY and save_of(below(group.path, run))
        if group.role in (Role.WEIGHTS, Role.STATE) or is_in_a_save:
            yield group
        else:
            gaps.append(not_weights(group))


def _saves(run: str, groups: Iterable[FileGroup]) -> list[_Save]:
    """Sorts the checkpoints into saves. What has no step, as the final model has not, comes last."""
    numbered: dict[tuple[int, int], _Save] = {}
    others: list[_Save] = []
    folders: set[str] = set()
    for group in groups:
        part = _Part(role_of(below(next(iter(group.files), group.path), run)), group)
        if save := save_of(below(group.path, run)):
            path = os.path.join(run, save.path)
            folders.add(os.path.dirname(path))
            known = numbered.setdefault((save.epoch, save.step), _Save(path, save.step))
            known.path = min(known.path, path, key=len)
            known.parts.append(part)
        else:
            others.append(_Save(group.path, None, [part]))
    for whole in numbered.values():
        if all(part.group.role is not Role.WEIGHTS for part in whole.parts):
            whole.parts = [_as_weights(part) for part in whole.parts]
    if len(folders) > 1:
        raise TensorcheckError(f"{run} holds several runs; name one of {listed(sorted(folders))}")
    if not numbered and any(group.storage.exists(group.path) for save in others for _, group in save.parts):
        raise TensorcheckError(f"no checkpoint in {run} has a step in its name; `tensorcheck scan` checks any folder")
    by_epoch = all(epoch for epoch, _ in numbered) or len({step for _, step in numbered}) < len(numbered)
    for other in [save for save in others if save.parts[0].group.role is Role.STATE]:
        if owner := next((save for save in others if _is_beside(save, other)), None):
            owner.parts += other.parts
            others.remove(other)
    return [numbered[key] for key in sorted(numbered, key=lambda key: key if by_epoch else key[1:])] + others


def _is_beside(weights: _Save, state: _Save) -> bool:
    group = weights.parts[0].group
    return group.role is Role.WEIGHTS and group.place[0] == state.parts[0].group.place[0]


def _as_weights(part: _Part) -> _Part:
    return part._replace(group=replace(part.group, role=Role.WEIGHTS)) if part.group.role is Role.COPY else part


class _History:
    """Follows a run from save to save. Of each it keeps only the findings and the norms."""

    def __init__(self, policy: Policy, saves: Sequence[_Save]) -> None:
        self.policy, self.steps = policy, 0
        self.has_weights = any(not part.is_training_state for save in saves for part in save.parts)
        self.has_parts = any(sum(not part.is_training_state for part in save.parts) > 1 for save in saves)
        self.norms: dict[str, array[float]] = defaultdict(lambda: array("d"))
        self.ends: dict[str, tuple[float, float]] = {}  # the first and the latest of each tensor's finite norms
        self.shapes: dict[str, tuple[int, ...]] = {}  # at the latest step that had no error
        self.went_first: list[str] | None = None
        self.gaps: list[NotChecked] = []
        self.suppressed: list[Suppressed] = []

    def add(self, save: _Save, scanned: Sequence[tuple[Checkpoint, CheckpointReport]]) -> Step:
        reports = [report for _, report in scanned]
        weights: list[tuple[str, Tensor, float | None]] = []
        culprits: list[str] = []
        for part, (checkpoint, report) in zip(save.parts, scanned, strict=True):
            learned = [] if part.is_training_state else list(_learned(checkpoint, report))
            label = self.labeller(save, part, checkpoint, [tensor.name for tensor, _ in learned])
            weights += ((label(tensor.name), tensor, norm) for tensor, norm in learned)
            culprits += (label(f.tensor) for f in report.findings if f.tensor is not None and report.fails_on(f))
            self.suppressed += report.suppressed
        trends = [trend for weight in weights if (trend := self.follow(*weight))]
        shapes = {label: tensor.shape for label, tensor, _ in weights}
        subject = Save(save.path, trends, shapes, self.shapes if all(reports) else {}, self.policy)
        found = [finding for check in each_save for finding in check(subject)]
        if self.has_weights and all(reports) and all(part.is_training_state for part in save.parts):
            found = [MISSING_WEIGHTS.finding("This save has the state of its training, and no weights", save.path)]
        own, suppressed = self.policy.judge(found)
        gaps = tuple(gap for report in reports for gap in report.not_checked)
        findings = *(finding for report in reports for finding in report.findings), *own
        outcome = Report(findings=findings, not_checked=gaps, strict=self.policy.strict)
        verdict = "fail" if any(map(outcome.fails_on, findings)) else outcome.verdict
        if verdict == "fail" and self.went_first is None:
            failed = {(finding.path, finding.tensor) for finding in own if outcome.fails_on(finding)}
            culprits += (label for label, tensor, _ in weights if (tensor.path, tensor.name) in failed)
            self.went_first = sorted(culprits, key=self.growth_of, reverse=True)
        self.shapes = shapes if all(reports) else self.shapes
        self.suppressed += suppressed
        self.gaps += gaps
        self.steps += 1
        norms = [norm for _, _, norm in weights]
        l2 = math.hypot(*(norm or 0 for norm in norms)) if norms and None not in norms else None
        return Step(path=save.path, step=save.step, verdict=verdict, l2=l2, findings=findings)

    def labeller(self, save: _Save, part: _Part, checkpoint: Checkpoint, names: Iterable[str]) -> Callable[[str], str]:
        """Makes the function that gives a tensor the name by which it is followed from step to step."""
        if not checkpoint.names_tensors and os.path.dirname(part.group.path) == os.path.dirname(save.path):
            return lambda name: part.role or "array"  # its file's name changes with the step
        wrapper = min((_WRAPPER.findall(name)[0] for name in names), key=len, default="")
        role = f"{part.role}/" if self.has_parts and part.role else ""
        return lambda name: role + name.removeprefix(wrapper)

    def follow(self, label: str, tensor: Tensor, now: float | None) -> Trend | None:
        if now is None:
            return None
        norms = self.norms[label]
        norms[self.steps :] = array("d", [ABSENT] * (self.steps - len(norms)) + [now])
        if not math.isfinite(now):
            return None
        first, before = self.ends.get(label, (now, now))
        self.ends[label] = first, now
        return Trend(tensor, first, before, now)

    def growth_of(self, label: str) -> float:
        """Divides its last finite norm by the one before. Where all turn NaN at once, this tells which led the way."""
        finite = [norm for norm in self.norms[label] if 0 < norm < math.inf]
        return finite[-1] / finite[-2] if len(finite) > 1 else 1

    def norms_of(self, label: str) -> list[float | None]:
        norms = [None if norm == ABSENT else norm for norm in self.norms[label]]
        return norms + [None] * (self.steps - len(norms))


def _learned(checkpoint: Checkpoint, report: CheckpointReport) -> Iterator[tuple[Tensor, float | None]]:
    """Gives each weight that the report has, with its norm."""
    reports = {file.path: file.tensors for file in report.files}
    for file in checkpoint.files:
        for tensor, found in zip(file.selected, reports.get(file.path, ()), strict=False):
            if roles.is_learned(tensor):
                yield tensor, math.nan if found.nan else math.inf if found.posinf or found.neginf else found.l2
