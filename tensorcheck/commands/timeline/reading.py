"""Scans saves, and keeps of each only what a timeline needs: its findings, its norms and its log."""

import math
import os
import re
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import NamedTuple

from tensorcheck.checkpoints.checkpoint import Checkpoint
from tensorcheck.checkpoints.discover import without_skipped
from tensorcheck.checkpoints.documents import Shelf
from tensorcheck.checkpoints.group import Role
from tensorcheck.checkpoints.select import path_matcher
from tensorcheck.commands.scan.scanner import Scanner
from tensorcheck.commands.timeline.saves import Part, SaveFiles
from tensorcheck.formats.limits import MAX_LOG_BYTES
from tensorcheck.formats.trainer_state import Recorded, TrainerState, parse_trainer_state, recorded_in
from tensorcheck.records import CheckpointReport, Finding, NotChecked, Suppressed, TensorReport
from tensorcheck.records.documents import Logged
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules import roles
from tensorcheck.rules.documents import BAD_CONFIG
from tensorcheck.rules.resuming import CLOSING_FILE
from tensorcheck.storage.files import LOCAL
from tensorcheck.words import counted

UNREAD = -1.0  # in place of a norm
_WRAPPER = re.compile(r"\A(?:module\.|_orig_mod\.)*")  # which a run may gain when it resumes


class Weight(NamedTuple):
    """`name` is the one by which it is followed from step to step. The tensor has no storage."""

    name: str
    tensor: Tensor


class Model(NamedTuple):
    """The weights of one part of a save."""

    role: str
    file: str
    weights: Sequence[Weight]
    paths: Sequence[str]
    norms: Sequence[float]
    culprits: Sequence[str]  # the names of its tensors that failed the scan


@dataclass(eq=False)
class Reading:
    """What was found in one save by itself."""

    save: SaveFiles
    recorded: Recorded | None = None
    log: Sequence[Logged] = ()  # from where the log of the save before it ends
    models: list[Model] = field(default_factory=list)
    culprits: list[str] = field(default_factory=list)  # in its training state
    findings: list[Finding] = field(default_factory=list)
    gaps: list[NotChecked] = field(default_factory=list)
    suppressed: list[Suppressed] = field(default_factory=list)
    has_optimizer: bool = False
    has_moments: bool = False  # or other tensors of an optimizer
    is_clean: bool = True  # whether every scan passed


class SaveReader:
    def __init__(self) -> None:
        self.weights: dict[object, Weight] = {}  # each once, however many saves have it

    def read(self, saves: Sequence[SaveFiles], scanner: Scanner, known: Sequence[Reading]) -> Iterator[Reading]:
        """`known` are the saves that were read before."""
        readings, logged = [Reading(save) for save in saves], [reading.log[-1].step for reading in known if reading.log]
        parts = [_to_scan(reading, scanner.selection.skip_files) for reading in readings]
        scanner.expect(groups := [part.group for some in parts for part in some])
        scanned = scanner.scan(groups, any(group.storage is not LOCAL for group in groups))
        for reading, some in zip(readings, parts, strict=True):
            for part, (checkpoint, report) in zip(some, islice(scanned, len(some)), strict=True):
                self.take(reading, part, checkpoint, report)
            if state := _trainer_state(reading, scanner):
                reading.recorded = state.recorded or reading.recorded
                end = state.log[-1].step if state.log else 0
                start = max((step for step in logged if step < end), default=-1)
                reading.log = [entry for entry in state.log if entry.step > start]
                logged.append(end)
            yield reading

    def take(self, reading: Reading, part: Part, checkpoint: Checkpoint, report: CheckpointReport) -> None:
        reading.findings += report.findings
        reading.gaps += report.not_checked
        reading.suppressed += report.suppressed
        reading.is_clean &= report.passed
        culprits = [f.tensor for f in report.findings if f.tensor is not None and report.fails_on(f)]
        files = [file for file in report.files if file.path not in part.group.files or not part.is_model]
        is_an_optimizer = any(file.header.optimised for file in checkpoint.files)
        reading.has_moments |= any(
            file.tensors and "opt" in os.path.basename(file.path or "").lower() for file in files
        )
        reading.has_moments |= any(map(roles.is_optimizer_state, checkpoint.tensors.values()))
        reading.has_optimizer |= (
            is_an_optimizer or reading.has_moments or any("opt" in kind for kind in reading.save.state)
        )
        if part.is_model or part.group.role is Role.COPY:
            reading.recorded = reading.recorded or recorded_by(checkpoint)
        if part.is_model:
            reading.models.append(self.model(reading.save, part, checkpoint, report, culprits))
        else:
            reading.culprits += culprits

    def model(
        self, save: SaveFiles, part: Part, checkpoint: Checkpoint, report: CheckpointReport, culprits: list[str]
    ) -> Model:
        learned = list(_learned(checkpoint, report))
        wrapper = min((_WRAPPER.findall(tensor.name)[0] for tensor, _, _ in learned), key=len, default="")
        goes_by_its_file = not checkpoint.names_tensors and not save.folder  # whose name changes with the step

        def followed(name: str) -> str:
            return "" if goes_by_its_file else name.removeprefix(wrapper)

        def weight(tensor: Tensor) -> Weight:
            if (
                key := (name := followed(tensor.name), tensor.name, tensor.dtype.name, tensor.shape)
            ) not in self.weights:
                self.weights[key] = Weight(name, Tensor(tensor.name, tensor.dtype, tensor.shape))
            return self.weights[key]

        return Model(
            role=part.role,
            file=save.name_of(next(iter(part.group.files), part.group.path)),
            weights=[weight(tensor) for tensor, _, _ in learned],
            paths=[path for _, path, _ in learned],
            norms=array("d", (_norm(found) for _, _, found in learned)),
            culprits=list(map(followed, culprits)),
        )


def recorded_by(checkpoint: Checkpoint) -> Recorded | None:
    return next(filter(None, (recorded_in(file.header.metadata) for file in checkpoint.files)), None)


def _to_scan(reading: Reading, skip_files: Sequence[str]) -> list[Part]:
    """An optimizer's files are scanned with the weights beside them, so that a finding can name its parameter."""
    parts, leaves_out = reading.save.parts, path_matcher(skip_files)
    if skip_files:
        kept = ((part, without_skipped(part.group, leaves_out, reading.gaps)) for part in parts)
        parts = [part._replace(group=group) for part, groups in kept for group in groups]
    if len(models := [part for part in parts if part.is_model and part.group.files]) != 1:
        return parts
    state = tuple(part.group for part in parts if part.group.role is Role.STATE)
    owner = models[0]._replace(group=replace(models[0].group, state=state))
    return [owner if part is models[0] else part for part in parts if part.group.role is not Role.STATE]


def _learned(checkpoint: Checkpoint, report: CheckpointReport) -> Iterator[tuple[Tensor, str, TensorReport]]:
    """Gives each weight that the report has. A quantised one takes the place of its codes and scales."""
    reports, folding = {file.path: file for file in report.files}, checkpoint.folding
    for file in checkpoint.files:
        if found := reports.get(file.path):
            decoded = {weight.name: weight for weight in found.decoded}
            for tensor, statistics in zip(file.selected, found.tensors, strict=False):
                if (weight := folding.weights.get(tensor.name)) and weight.name in decoded:
                    yield weight, file.path, decoded[weight.name]
                elif tensor.name not in folding.uses and roles.is_learned(tensor):
                    yield tensor, tensor.path or file.path, statistics


def _norm(found: TensorReport) -> float:
    if found.nan or found.posinf or found.neginf:
        return math.nan if found.nan else math.inf
    return UNREAD if found.l2 is None else found.l2


def _trainer_state(reading: Reading, scanner: Scanner) -> TrainerState | None:
    """Takes the place of what the scan has said of this file, since it looks further into it."""
    save = reading.save
    if not save.folder or (path := os.path.join(save.folder, CLOSING_FILE)) not in save.documents:
        return None
    shelf = Shelf(save.storage, save.folder)
    state = shelf.read(CLOSING_FILE, parse_trainer_state, MAX_LOG_BYTES)
    reading.gaps = [gap for gap in reading.gaps if gap.path != path] + shelf.gaps
    if state and state.unusable:
        reason = f"{counted(state.unusable, 'item')} of its log_history, whose step or loss is no number"
        reading.gaps.append(NotChecked(path=path, reason=reason, blocking=False))
    if not any(finding.path == path and finding.rule == BAD_CONFIG.name for finding in reading.findings):
        findings, suppressed = scanner.policy.judge(shelf.findings)
        reading.findings += findings
        reading.suppressed += (item for item in suppressed if item not in reading.suppressed)
    return state
