"""From a checkpoint's files to its tensors. Every command loads checkpoints this way, before it reads any value."""

import os
from collections import Counter
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice, tee
from typing import Any, NamedTuple, cast

from tensorcheck.checkpoints.group import FileGroup, Role
from tensorcheck.checkpoints.names import saves
from tensorcheck.checkpoints.select import SKIPPED, Selection, path_matcher
from tensorcheck.checkpoints.survey import read_config
from tensorcheck.devices.runtime.threads import in_order
from tensorcheck.encodings.folding import Folding, matrix_of, may_be_a_part
from tensorcheck.errors import OtherFormatError, ReadError
from tensorcheck.formats.base import Format, Header
from tensorcheck.formats.registry import GGUF, read_header
from tensorcheck.records import Finding, Flaw, NotChecked
from tensorcheck.records.tensors import Member, Tensor
from tensorcheck.rules import roles
from tensorcheck.rules.catalog import finding_for
from tensorcheck.rules.shards import MISSING_SHARD
from tensorcheck.rules.structure import BAD_HEADER, NO_TENSORS, UNSAFE_PICKLE
from tensorcheck.rules.subjects import Shards, each_loading
from tensorcheck.storage.base import FileVersion, Storage
from tensorcheck.storage.neighbours import Neighbours
from tensorcheck.words import counted

SPLIT_TENSORS = "split.tensors.count"
Opened = tuple[FileVersion, Format, Header] | ReadError


class CheckpointFile(NamedTuple):
    """One file, with its tensors in the order of their data."""

    path: str
    version: FileVersion
    format: Format
    header: Header
    selected: list[Tensor]
    tensors: list[Tensor]  # those of them that can be read
    weights: Sequence[Tensor] = ()  # that are quantised, and whose codes are among those

    @property
    def to_measure(self) -> list[Tensor]:
        """A weight takes the place of its codes, since one pass measures both."""
        if not self.weights:
            return self.tensors
        weights = {matrix_of(weight).stored["codes"].name: weight for weight in self.weights}
        return [weights.get(tensor.name, tensor) for tensor in self.tensors]

    @property
    def measured(self) -> list[Tensor]:
        codes = [matrix_of(weight).stored["codes"] for weight in self.weights]
        return [*self.to_measure, *codes] if codes else self.tensors

    @property
    def sibling_versions(self) -> list[FileVersion]:
        """The other files on which its weights depend."""
        sources = (e.source for weight in self.weights for t in matrix_of(weight).siblings for e in t.extents)
        files = dict.fromkeys(source.file if isinstance(source, Member) else source for source in sources)
        return [cast(FileVersion, file) for file in files if file not in self.versions]

    @property
    def versions(self) -> list[FileVersion]:
        """Itself, and the files that hold its tensors' values."""
        return [self.version, *cast(list[FileVersion], self.header.companions)]


@dataclass
class Checkpoint:
    """Tensors that are loaded together. Arrays in memory have no path, group or files."""

    path: str | None
    group: FileGroup | None = None
    files: list[CheckpointFile] = field(default_factory=list)
    tensors: dict[str, Tensor] = field(default_factory=dict)  # selected or not
    findings: list[Finding] = field(default_factory=list)
    not_checked: list[NotChecked] = field(default_factory=list)
    is_whole: bool = True  # whether every tensor that it has is known
    folding: Folding = field(default_factory=Folding)

    @property
    def role(self) -> Role:
        return self.group.role if self.group else Role.WEIGHTS

    @property
    def names_tensors(self) -> bool:
        """Whether its tensors have names of their own, and not their files'."""
        return all(file.header.names_tensors for file in self.files)

    @property
    def companions(self) -> list[FileVersion]:
        """The files that are read only by way of its own."""
        own = {file.path for file in self.files}
        return [version for file in self.files for version in file.versions[1:] if version.path not in own]

    @property
    def is_sound(self) -> bool:
        """Whether all that was asked for is there to be read."""
        is_blocked = any(gap.blocking for gap in self.not_checked)
        return not is_blocked and all(finding.severity != "error" for finding in self.findings)

    def spare_state(self, others: Collection[Tensor]) -> set[str]:
        """Names what is pickled among its weights and is none of them, unless the other model has that kind too."""
        if not any(file.format.is_pickled for file in self.files):
            return set()
        kinds = [kind for kind in (roles.is_training_state, roles.is_copy_of_a_rank) if not any(map(kind, others))]
        spare = {name for name, tensor in self.tensors.items() if any(kind(tensor) for kind in kinds)}
        return spare | {name for name, t in self.tensors.items() if t.is_constant} - {t.name for t in others}

    def config(self) -> Mapping[str, Any]:
        """Reads the config.json beside it, unless this is an adapter or some other companion of the model."""
        if not self.group or not self.is_whole:
            return {}
        folder, stem = self.group.place
        path = os.path.join(folder, saves.CONFIG)
        if not saves.DESCRIBED_BY_CONFIG.fullmatch(stem) or not self.group.storage.exists(path):
            return {}
        if isinstance(config := read_config(self.group.storage, path), NotChecked):
            self.not_checked.append(config)
            return {}
        return config


def load(groups: Iterable[FileGroup], selection: Selection, requests: int = 0) -> Iterator[Checkpoint]:
    """`requests` says how many headers to read ahead at once, which pays at URLs."""
    ahead, behind = tee(groups)
    files = ((group.storage, path) for group in ahead for path in group.files)
    with closing(in_order(_open, files, requests)) as opened:
        for group in behind:
            yield _checkpoint(group, islice(opened, len(group.files)), selection)


def unless_read(gaps: Iterable[NotChecked], companions: Container[str | None]) -> list[NotChecked]:
    """A search cannot tell that a file will be read by way of another, as an ONNX model's external data is."""
    return [gap for gap in gaps if gap.blocking or gap.path not in companions]


def _open(place: tuple[Storage, str]) -> Opened:
    storage, path = place
    try:
        with storage.open(path) as file:
            return file.version, *read_header(file, path, Neighbours(storage, path))
    except ReadError as error:
        return error.with_traceback(None)


def _checkpoint(group: FileGroup, files: Iterable[Opened], selection: Selection) -> Checkpoint:
    checkpoint = Checkpoint(group.path, group, findings=list(group.findings), not_checked=list(group.not_checked))
    checkpoint.is_whole = not group.findings and not group.not_checked
    opened: dict[str, tuple[FileVersion, Format, Header]] = {}
    for path, file in zip(group.files, files, strict=True):
        if isinstance(file, ReadError):
            is_missed = group.role is Role.WEIGHTS or not isinstance(file, OtherFormatError)
            checkpoint.not_checked.append(NotChecked(path=path, reason=str(file), blocking=is_missed))
            checkpoint.is_whole = False
        else:
            opened[path] = file
    if opened and (group.is_joined or group.is_of_one_rank):
        _check_ranks(checkpoint, group, [(version, header) for version, _, header in opened.values()])
    for path, (version, format_, header) in opened.items():
        selected = selection.of(header.tensors)
        if selection.skip_files and header.companions:
            selected = _outside_skipped_files(checkpoint, header, selected, selection)
        readable = [tensor for tensor in selected if tensor.is_readable]
        _add(checkpoint, CheckpointFile(path, version, format_, header, selected, readable), group)
    held = {file.path: file.header.tensors for file in checkpoint.files if file.header.tensors}
    shards = Shards(group.index, held, checkpoint.is_whole)
    checkpoint.findings += (finding for check in each_loading for finding in check(shards))
    checkpoint.tensors = {tensor.name: tensor for tensors in held.values() for tensor in tensors}
    checkpoint.findings += _lost_splits(checkpoint)
    if any(map(may_be_a_part, checkpoint.tensors.values())):
        _fold(checkpoint, group, selection)
    return checkpoint


def _lost_splits(checkpoint: Checkpoint) -> Iterator[Finding]:
    """Each split of a GGUF model says how many tensors all have, whatever the files were renamed to."""
    counts = {file.header.metadata.get(SPLIT_TENSORS) for file in checkpoint.files if file.format is GGUF} - {None}
    if checkpoint.is_whole and (wrong := counts - {str(len(checkpoint.tensors))}):
        problem = f"It is split, with {wrong.pop()} tensors in all, and {len(checkpoint.tensors):,} are here"
        yield MISSING_SHARD.finding(problem, checkpoint.path)


def _fold(checkpoint: Checkpoint, group: FileGroup, selection: Selection) -> None:
    """Gives each file its quantised weights, which a selection takes by their own names or by those of their codes."""
    from tensorcheck.checkpoints import quantisation

    tensors = checkpoint.tensors
    try:
        checkpoint.folding = folding = quantisation.fold(group, tensors, checkpoint.is_whole)
    except ReadError as error:
        checkpoint.not_checked.append(NotChecked(path=group.path, reason=str(error), blocking=True))
        return
    checkpoint.findings += (
        finding_for(flaw, (flaw.tensor and tensors[flaw.tensor].path) or group.path) for flaw in folding.flaws
    )
    for cause, count in Counter(filter(None, folding.undecoded.values())).items():
        reason = f"{counted(count, 'quantised weight')} not decoded, and taken as stored: {cause}"
        checkpoint.not_checked.append(NotChecked(path=group.path, reason=reason, blocking=False))
    disguised = {
        name for name in folding.undecoded if not tensors[name].dtype.is_integer and tensors[name].dtype.bits > 8
    }
    for i, file in enumerate(checkpoint.files if folding.weights or disguised else ()):
        chosen = {tensor.name for tensor in file.selected}
        weights = {t.name: folding.weights[t.name] for t in file.header.tensors if t.name in folding.weights}
        chosen |= {codes for codes, weight in weights.items() if selection.takes_too(weight.name, codes)}
        selected = [tensor for tensor in file.header.tensors if tensor.name in chosen]
        whole = [weight for codes, weight in weights.items() if codes in chosen and weight.is_readable]
        unread = disguised | {
            c for c, w in weights.items() if not w.is_readable and folding.uses[c].dtype is not tensors[c].dtype
        }
        readable = [tensor for tensor in selected if tensor.is_readable and tensor.name not in unread]
        checkpoint.files[i] = file._replace(selected=selected, tensors=readable, weights=whole)


def _outside_skipped_files(
    checkpoint: Checkpoint, header: Header, tensors: list[Tensor], selection: Selection
) -> list[Tensor]:
    skipped = list(filter(path_matcher(selection.skip_files), (source.path or "" for source in header.companions)))
    checkpoint.not_checked += (NotChecked(path=path, reason=SKIPPED, blocking=False) for path in skipped)
    return [tensor for tensor in tensors if not any(extent.source.path in skipped for extent in tensor.extents)]


def _check_ranks(checkpoint: Checkpoint, group: FileGroup, files: list[tuple[FileVersion, Header]]) -> None:
    from tensorcheck.checkpoints import ranks

    if group.is_joined:
        try:
            ranks.join_pieces(files, checkpoint.is_whole)
        except ReadError as error:
            checkpoint.not_checked.append(NotChecked(path=group.path, reason=str(error), blocking=True))
    elif group.was_found:
        checkpoint.findings += ranks.lost_neighbours(group.storage, group.files[0], files[0][1].world_sizes)


def _add(checkpoint: Checkpoint, file: CheckpointFile, group: FileGroup) -> None:
    header, notes = file.header, [file.version.caveat] if file.version.caveat else []
    if lost := len(file.selected) - len(file.tensors):
        notes.append(f"the values of {lost:,} of {len(file.selected):,} tensors, whose bytes are missing or misplaced")
    checkpoint.files.append(file)
    checkpoint.not_checked += (NotChecked(path=file.path, reason=note, blocking=False) for note in notes)
    flaws = [flaw for flaw in header.flaws if _matters(flaw, file, group)]
    checkpoint.findings += [finding_for(flaw, file.path) for flaw in flaws]
    is_blank = not header.tensors and not group.is_joined and all(flaw.severity for flaw in flaws)
    for reason, has_numbers in header.skipped:
        is_missed = group.role is not Role.DATA and (has_numbers or (is_blank and _must_hold_tensors(file, group)))
        checkpoint.not_checked.append(NotChecked(path=file.path, reason=reason, blocking=is_missed))
    if is_blank and not header.skipped and _must_hold_tensors(file, group):
        checkpoint.findings.append(NO_TENSORS.finding("The file is well formed, but holds no tensors", file.path))
    is_parsed = all(flaw.rule != BAD_HEADER.name for flaw in flaws)
    has_tensors = bool(header.tensors) or ((group.is_joined or SPLIT_TENSORS in header.metadata) and not flaws)
    checkpoint.is_whole &= is_parsed and has_tensors and not any(has for _, has in header.skipped)


def _matters(flaw: Flaw, file: CheckpointFile, group: FileGroup) -> bool:
    if flaw.rule == UNSAFE_PICKLE.name and flaw.severity == "note":
        return not (group.was_found and saves.LOADED_BY_TRAINERS.fullmatch(os.path.basename(file.path)))
    is_state = group.role is Role.STATE or group.is_training_state or group.is_of_one_rank
    return flaw.rule != NO_TENSORS.name or not (is_state and file.format.is_pickled)


def _must_hold_tensors(file: CheckpointFile, group: FileGroup) -> bool:
    """A pickle may well hold only settings or a vocabulary, and a model in ONNX only operators."""
    if file.format.write or (file.format is GGUF and SPLIT_TENSORS not in file.header.metadata):
        return True
    is_state = group.role is Role.STATE or group.is_training_state or group.is_of_one_rank
    was_trained = any(os.path.basename(state.path).lower().startswith("optim") for state in group.state)
    is_named_so = bool(saves.SURELY_WEIGHTS.fullmatch(os.path.basename(file.path)))
    return not is_state and file.format.is_pickled and (is_named_so or was_trained)
