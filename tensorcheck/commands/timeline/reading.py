"""Scans saves, and keeps of each only what a timeline needs: its findings, its norms and its log."""

import os
import re
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress, islice, repeat
from operator import attrgetter
from typing import NamedTuple

from tensorcheck.checkpoints.checkpoint import Checkpoint
from tensorcheck.checkpoints.documents.files import ConfigFiles
from tensorcheck.checkpoints.find import without_skipped
from tensorcheck.checkpoints.select import path_matcher
from tensorcheck.commands.scan.scanner import Scanner
from tensorcheck.commands.timeline.arrivals import Stamps
from tensorcheck.commands.timeline.saves import SaveFiles, SavePart
from tensorcheck.formats.limits import MAX_LOG_BYTES
from tensorcheck.formats.registry import is_checkpoint_name
from tensorcheck.formats.trainer_state import Recorded, TrainerState, parse_trainer_state, recorded_in
from tensorcheck.records import CheckpointReport, Finding, NotChecked, Role, Suppressed, TensorReport, whole_norm
from tensorcheck.records.columns import column_of
from tensorcheck.records.documents import TRAINER_STATE, Logged
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules import roles
from tensorcheck.rules.catalog import POLICY_RULES
from tensorcheck.rules.documents import BAD_CONFIG
from tensorcheck.rules.masks import masks_among
from tensorcheck.rules.structure import CHECKSUM_MISMATCH
from tensorcheck.storage.files import LOCAL
from tensorcheck.storage.location import Location
from tensorcheck.words import counted

UNREAD = -1.0  # in place of a norm
_WRAPPER = re.compile(r"\A(?:module\.|_orig_mod\.)*")  # which a run may gain when it resumes


class Weight(NamedTuple):
    """`name` is the one by which it is followed from step to step. The tensor has no storage."""

    name: str
    tensor: Tensor


class ModelNorms(NamedTuple):
    """The weights of one part of a save."""

    role: str
    file: str
    weights: Sequence[Weight]
    paths: Sequence[str]
    norms: Sequence[float]
    culprits: Sequence[str]  # the names of its tensors that failed the scan


@dataclass(eq=False)
class SaveReading:
    """What was found in one save by itself."""

    save: SaveFiles
    recorded: Recorded | None = None
    log: Sequence[Logged] = ()  # from where the log of the save before it ends
    models: list[ModelNorms] = field(default_factory=list)
    culprits: list[str] = field(default_factory=list)  # in its training state
    findings: list[Finding] = field(default_factory=list)
    gaps: list[NotChecked] = field(default_factory=list)
    suppressed: list[Suppressed] = field(default_factory=list)
    has_optimizer: bool = False
    has_moments: bool = False  # or other tensors of an optimizer
    is_clean: bool = True  # whether every scan passed
    stamps: Stamps = field(default_factory=dict)  # of its files when it was read, in a run that is going on
    is_gone: bool = False  # deleted or replaced since

    def include(self, report: CheckpointReport) -> None:
        self.findings += report.findings
        self.gaps += report.not_checked
        self.suppressed += report.suppressed
        self.is_clean &= report.passed


@dataclass
class _LearnedWeights:
    """The weights among a checkpoint's tensors, with the file and the norm of each."""

    tensors: list[Tensor] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)
    norms: list[float] = field(default_factory=list)

    def add(
        self, tensors: Sequence[Tensor], paths: Iterable[str], norms: Iterable[float], unwanted: set[Tensor]
    ) -> None:
        is_taken = [tensor not in unwanted for tensor in tensors]
        self.tensors += compress(tensors, is_taken)
        self.paths += compress(paths, is_taken)
        self.norms += compress(norms, is_taken)


class SaveReader:
    def __init__(self) -> None:
        self.weights: dict[object, list[Weight]] = {}  # of each kind of model once, however many saves have it

    def read(self, saves: Sequence[SaveFiles], scanner: Scanner, known: Sequence[SaveReading]) -> list[SaveReading]:
        """Scans the saves. Each keeps only the part of its log that the `known` ones and those before it lack."""
        readings, logged = (
            [SaveReading(save) for save in saves],
            [reading.log[-1].step for reading in known if reading.log],
        )
        parts = [_to_scan(reading, scanner.selection.skip_files) for reading in readings]
        scanned = scanner.scan_found([part.group for some in parts for part in some])
        for reading, some in zip(readings, parts, strict=True):
            has_tensors = False
            for part, (checkpoint, report) in zip(some, islice(scanned, len(some)), strict=True):
                self._take(reading, part, checkpoint, _without_rotation(reading.save, report))
                has_tensors |= any(file.tensors for file in report.files)
            if not has_tensors and scanner.selection.is_narrow and any(part.is_model for part in reading.save.parts):
                reason = "the selection leaves no tensor of it to check"
                reading.gaps.append(NotChecked(path=reading.save.path, reason=reason, blocking=True))
            if state := _trainer_state(reading, scanner):
                reading.recorded = state.recorded or reading.recorded
                end = state.log[-1].step if state.log else 0
                start = max((step for step in logged if step < end), default=-1)
                reading.log = [entry for entry in state.log if entry.step > start]
                logged.append(end)
        for reading in readings:
            for report in scanner.scan_the_rest(reading.save.location) if reading.save.folder else ():
                reading.include(report)
        return readings

    def read_live(self, step: int, live: Checkpoint, report: CheckpointReport) -> SaveReading:
        path = f"step {step}"
        reading = SaveReading(SaveFiles(Location(LOCAL, path), None), Recorded(step))
        reading.include(replace(report, findings=tuple(replace(finding, path=path) for finding in report.findings)))
        reading.has_optimizer = reading.has_moments = any(roles.optimizer_states(list(live.tensors.values())))
        learned = _LearnedWeights()
        for file in report.files:
            tensors = [live.tensors[name] for name in column_of(file.tensors, "name")]
            unwanted = roles.unlearned(tensors) | masks_among(tensors, file.tensors)
            learned.add(tensors, repeat(path), _norms(file.tensors), unwanted)
        reading.models.append(self._model("", path, learned, _culprits(report), is_named=True))
        return reading

    def _take(self, reading: SaveReading, part: SavePart, checkpoint: Checkpoint, report: CheckpointReport) -> None:
        save = reading.save
        reading.include(report)
        reading.has_moments |= _has_moments(part, checkpoint, report)
        reading.has_optimizer |= (
            reading.has_moments
            or any(file.header.optimised for file in checkpoint.files)
            or any("opt" in kind for kind in save.state)
        )
        if part.is_model or part.group.role is Role.COPY:
            reading.recorded = reading.recorded or recorded_by(checkpoint)
        if part.is_model:
            file = save.name_of(part.group.first.path)
            is_named = checkpoint.names_tensors or bool(save.folder)  # or else after its file, and so after the step
            learned = _learned(checkpoint, report)
            reading.models.append(self._model(part.role, file, learned, _culprits(report), is_named))
        else:
            reading.culprits += _culprits(report)

    def _model(self, role: str, file: str, learned: _LearnedWeights, culprits: list[str], is_named: bool) -> ModelNorms:
        names = [tensor.name for tensor in learned.tensors]
        ends = min(names, default=""), max(names, default="")  # all names share what these two do
        wrapper = min((_WRAPPER.findall(name)[0] for name in ends), key=len)

        def followed(name: str) -> str:
            return name.removeprefix(wrapper) if is_named else ""

        layout = tuple(names), *(tuple(map(attrgetter(part), learned.tensors)) for part in ("dtype", "shape"))
        weights = self.weights.setdefault((layout, is_named), [])
        if not weights:
            weights += map(Weight, map(followed, names), map(Tensor, *layout))
        return ModelNorms(role, file, weights, learned.paths, array("d", learned.norms), list(map(followed, culprits)))


def _without_rotation(save: SaveFiles, report: CheckpointReport) -> CheckpointReport:
    """Makes a gap of each sealed save that has gone from beside this one, which is no fault of this one."""
    own = {file.path for part in save.parts for file in (part.group.location, *part.group.files)}
    sealed = (f for f in report.findings if f.rule == CHECKSUM_MISMATCH.name and f.path and f.path not in own)
    gone = [f for f in sealed if not save.folder and is_checkpoint_name(os.path.basename(f.path or ""))]
    gaps = (NotChecked(path=finding.path, reason="it was sealed, and has gone", blocking=False) for finding in gone)
    findings = tuple(finding for finding in report.findings if finding not in gone)
    return replace(report, findings=findings, not_checked=(*report.not_checked, *gaps))


def _culprits(report: CheckpointReport) -> list[str]:
    """Names the tensors that went wrong in training, as against those that were cut off or damaged on disk."""
    failures = (finding for finding in report.findings if report.fails_on(finding))
    return [f.tensor for f in failures if f.tensor is not None and not POLICY_RULES[f.rule].is_damage]


def _has_moments(part: SavePart, checkpoint: Checkpoint, report: CheckpointReport) -> bool:
    own = {file.path for file in part.group.files}
    beside = (file for file in report.files if file.path not in own or not part.is_model)
    has_a_file = any(file.tensors and "opt" in os.path.basename(file.path or "").lower() for file in beside)
    return has_a_file or any(roles.optimizer_states(list(checkpoint.tensors.values())))


def recorded_by(checkpoint: Checkpoint) -> Recorded | None:
    return next(filter(None, (recorded_in(file.header.metadata) for file in checkpoint.files)), None)


def _to_scan(reading: SaveReading, skip_files: Sequence[str]) -> list[SavePart]:
    """Gives the parts to scan. An optimizer's files go with the weights, so that a finding can name a parameter."""
    parts, leaves_out = reading.save.parts, path_matcher(skip_files)
    if skip_files:
        kept = ((part, without_skipped(part.group, leaves_out, reading.gaps)) for part in parts)
        parts = [part._replace(group=group) for part, groups in kept for group in groups]
    models = [part for part in parts if part.is_model and part.group.files]
    if len(models) != 1:
        return parts
    state = tuple(part.group for part in parts if part.group.role is Role.STATE)
    owner = models[0]._replace(group=replace(models[0].group, state=state))
    return [owner if part is models[0] else part for part in parts if part.group.role is not Role.STATE]


def _learned(checkpoint: Checkpoint, report: CheckpointReport) -> _LearnedWeights:
    """Gives each weight that the report has. A quantised one takes the place of its codes and scales."""
    reports, quantised, learned = {file.path: file for file in report.files}, checkpoint.quantised, _LearnedWeights()
    for file in checkpoint.files:
        if found := reports.get(file.path):
            tensors, norms = file.selected, _norms(found.tensors)
            unwanted = roles.unlearned(tensors) | masks_among(tensors, found.tensors)
            if quantised.uses:
                unwanted.update(tensor for tensor in tensors if tensor.name in quantised.uses)
                decoded = dict(zip(column_of(found.decoded, "name"), _norms(found.decoded), strict=True))
                tensors = [quantised.weights.get(tensor.name, tensor) for tensor in tensors]
                norms = [decoded.get(tensor.name, norm) for tensor, norm in zip(tensors, norms, strict=True)]
            paths = (tensor.path or file.path for tensor in tensors) if file.header.companions else repeat(file.path)
            learned.add(tensors, paths, norms, unwanted)
    return learned


def _norms(found: Sequence[TensorReport]) -> list[float]:
    columns = (column_of(found, field) for field in ("nan", "posinf", "neginf", "l2"))
    return [
        whole_norm(nan, posinf, neginf, UNREAD if l2 is None else l2)
        for nan, posinf, neginf, l2 in zip(*columns, strict=True)
    ]


def _trainer_state(reading: SaveReading, scanner: Scanner) -> TrainerState | None:
    """Reads the log. What it finds wrong with that file replaces what the scan said, which looked less far."""
    save = reading.save
    if not save.log_folder:
        return None
    files, path = ConfigFiles(save.log_folder), (save.log_folder / TRAINER_STATE).path
    state = files.read(TRAINER_STATE, parse_trainer_state, MAX_LOG_BYTES)
    reading.gaps = [gap for gap in reading.gaps if gap.path != path] + files.gaps
    if state and state.unusable:
        reason = f"{counted(state.unusable, 'item')} of its log_history, whose step or loss is not a number"
        reading.gaps.append(NotChecked(path=path, reason=reason, blocking=False))
    if not any(finding.path == path and finding.rule == BAD_CONFIG.name for finding in reading.findings):
        findings, suppressed = scanner.policy.judge(files.findings)
        reading.findings += findings
        reading.suppressed += (item for item in suppressed if item not in reading.suppressed)
    return state
