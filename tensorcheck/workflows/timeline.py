"""A run's checkpoints in the order of their steps, and where it went wrong."""

import math
import os
import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

from tensorcheck.dtypes import DTYPES
from tensorcheck.errors import TensorcheckError
from tensorcheck.formats.saves import TRAINING_STATE
from tensorcheck.formats.steps import role_of, save_of
from tensorcheck.records import CheckpointReport, Finding, NotChecked, Report, Suppressed, Tensor
from tensorcheck.records.comparisons import Step, TimelineReport
from tensorcheck.rules import growth
from tensorcheck.rules.policy import Policy, add_up
from tensorcheck.words import listed
from tensorcheck.workflows.checkpoints import find_checkpoints
from tensorcheck.workflows.scanner import Scanner
from tensorcheck.workflows.survey import Checkpoint

ABSENT = -1.0  # in place of a norm
_WRAPPER = re.compile(r"\A(?:module\.|_orig_mod\.)*")  # which a run may gain when it resumes


@dataclass
class _Save:
    """A part's role, such as `unet`, tells its tensors from those of the same name in another."""

    path: str
    step: int | None
    parts: list[tuple[str, Checkpoint]] = field(default_factory=list)


def timeline(run: str, scanner: Scanner) -> TimelineReport:
    if os.path.isfile(run):
        raise TensorcheckError(f"{run} is a file; name the folder that holds a run's checkpoints")
    checkpoints, gaps = find_checkpoints([run])
    history = _History(scanner.policy, saves := _saves(run, checkpoints))
    scanner.expect(checkpoints)
    reports = scanner.scan_checkpoints([checkpoint for save in saves for _, checkpoint in save.parts])
    steps = [history.add(save, list(islice(reports, len(save.parts)))) for save in saves]
    bad = next((i for i, step in enumerate(steps) if step.verdict == "fail"), len(steps))
    return TimelineReport(
        run=run,
        steps=tuple(steps),
        last_good=next((step for step in reversed(steps[:bad]) if step.verdict == "pass"), None),
        first_bad=steps[bad] if bad < len(steps) else None,
        went_first={label: history.norms_of(label) for label in history.went_first or ()},
        policy=scanner.policy.path,
        findings=tuple(finding for step in steps for finding in step.findings),
        not_checked=(*history.gaps, *gaps, *scanner.selection.gaps()),
        strict=scanner.policy.strict,
        suppressed=add_up(history.suppressed),
        npu=scanner.device.npu_report(),
    )


def _saves(run: str, checkpoints: Iterable[Checkpoint]) -> list[_Save]:
    """What has no step, as the final model has not, comes last."""
    numbered: dict[tuple[int, int], _Save] = {}
    others: list[_Save] = []
    folders: set[str] = set()
    for checkpoint in checkpoints:
        role = role_of(os.path.relpath(next(iter(checkpoint.files), checkpoint.path), run))
        if save := save_of(os.path.relpath(checkpoint.path, run)):
            path = os.path.join(run, save.path)
            folders.add(os.path.dirname(path))
            known = numbered.setdefault((save.epoch, save.step), _Save(path, save.step))
            known.path = min(known.path, path, key=len)
            known.parts.append((role, checkpoint))
        else:
            others.append(_Save(checkpoint.path, None, [(role, checkpoint)]))
    if len(folders) > 1:
        raise TensorcheckError(f"{run} holds several runs; name one of {listed(sorted(folders))}")
    if any(os.path.exists(save.path) for save in others) and not numbered:
        raise TensorcheckError(f"no checkpoint in {run} has a step in its name; `tensorcheck scan` checks any folder")
    by_epoch = all(epoch for epoch, _ in numbered) or len({step for _, step in numbered}) < len(numbered)
    return [numbered[key] for key in sorted(numbered, key=lambda key: key if by_epoch else key[1:])] + others


class _History:
    """Of each checkpoint it keeps only the findings and the norms."""

    def __init__(self, policy: Policy, saves: Iterable[_Save]) -> None:
        self.policy, self.steps = policy, 0
        self.has_parts = any(sum(not _is_training_state(role) for role, _ in save.parts) > 1 for save in saves)
        self.norms: dict[str, array[float]] = defaultdict(lambda: array("d"))
        self.ends: dict[str, tuple[float, float]] = {}  # the first and the latest of each tensor's finite norms
        self.shapes: dict[str, tuple[int, ...]] = {}  # at the latest step that had no error
        self.went_first: list[str] | None = None
        self.gaps: list[NotChecked] = []
        self.suppressed: list[Suppressed] = []

    def add(self, save: _Save, reports: Sequence[CheckpointReport]) -> Step:
        findings: list[Finding] = []
        norms: list[float | None] = []
        culprits: list[str] = []
        shapes: dict[str, tuple[int, ...]] = {}
        for (role, _), report in zip(save.parts, reports, strict=True):
            learned = [] if _is_training_state(role) else list(_learned(report))
            wrapper = min((_WRAPPER.findall(tensor.name)[0] for tensor, _, _ in learned), key=len, default="")
            label = partial(_label, role if self.has_parts else "", wrapper)
            norms += (norm for _, _, norm in learned)
            shapes |= {label(tensor.name): tensor.shape for tensor, _, _ in learned}
            grown = (self.follow(label(tensor.name), tensor, path, norm) for tensor, path, norm in learned)
            findings += (own := (*report.findings, *self.judge(grown)))
            culprits += (label(f.tensor) for f in own if f.tensor is not None and report.fails_on(f))
            self.suppressed += report.suppressed
        if all(reports):
            findings += self.judge([growth.tensors_lost(save.path, self.shapes, shapes)])
            self.shapes = shapes
        gaps = tuple(gap for report in reports for gap in report.not_checked)
        outcome = Report(findings=tuple(findings), not_checked=gaps, strict=self.policy.strict)
        verdict = "fail" if any(map(outcome.fails_on, findings)) else outcome.verdict
        if verdict == "fail" and self.went_first is None:
            self.went_first = sorted(culprits, key=self.growth_of, reverse=True)
        self.gaps += gaps
        self.steps += 1
        l2 = math.hypot(*(norm or 0 for norm in norms)) if norms and None not in norms else None
        return Step(path=save.path, step=save.step, verdict=verdict, l2=l2, findings=outcome.findings)

    def judge(self, findings: Iterable[Finding | None]) -> Sequence[Finding]:
        kept, suppressed = self.policy.judge(filter(None, findings))
        self.suppressed += suppressed
        return kept

    def follow(self, label: str, tensor: Tensor, path: str | None, now: float | None) -> Finding | None:
        if now is None:
            return None
        norms = self.norms[label]
        norms[self.steps :] = array("d", [ABSENT] * (self.steps - len(norms)) + [now])
        if not math.isfinite(now):
            return None
        first, before = self.ends.get(label, (now, now))
        self.ends[label] = first, now
        return growth.blow_up(tensor, path, first, before, now, self.policy.settings(tensor.name))

    def growth_of(self, label: str) -> float:
        """Of its last finite norm over the one before. Where all turn NaN at once, this tells which led the way."""
        finite = [norm for norm in self.norms[label] if 0 < norm < math.inf]
        return finite[-1] / finite[-2] if len(finite) > 1 else 1

    def norms_of(self, label: str) -> list[float | None]:
        norms = [None if norm == ABSENT else norm for norm in self.norms[label]]
        return norms + [None] * (self.steps - len(norms))


def _label(role: str, wrapper: str, name: str) -> str:
    return f"{role}/" * bool(role) + name.removeprefix(wrapper)


def _is_training_state(role: str) -> bool:
    return bool(TRAINING_STATE.fullmatch(f"{role.rpartition('/')[2]}."))


def _learned(report: CheckpointReport) -> Iterator[tuple[Tensor, str | None, float | None]]:
    """Each weight, with its file and its norm."""
    for file in report.files:
        for found in file.tensors:
            if growth.is_learned(tensor := Tensor(found.name, DTYPES[found.dtype], found.shape, 0)):
                infinite = found.posinf or found.neginf
                yield tensor, file.path, math.nan if found.nan else math.inf if infinite else found.l2
