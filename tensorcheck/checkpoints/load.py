"""From a checkpoint's files to its tensors. Every command loads checkpoints this way, before it reads any value."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice, tee
from typing import Any, NamedTuple

from tensorcheck.checkpoints.group import FileGroup, Role
from tensorcheck.checkpoints.names import saves
from tensorcheck.checkpoints.select import Selection
from tensorcheck.checkpoints.survey import read_config
from tensorcheck.devices.runtime.threads import in_order
from tensorcheck.errors import ReadError
from tensorcheck.formats.base import Format, Header
from tensorcheck.formats.registry import read_header
from tensorcheck.records import Finding, NotChecked
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules.structure import BAD_HEADER, finding_for
from tensorcheck.rules.subjects import Shards, each_loading
from tensorcheck.storage.base import FileVersion, Storage

Opened = tuple[FileVersion, Format, Header] | ReadError


class CheckpointFile(NamedTuple):
    """One file, with its tensors in the order of their data."""

    path: str
    version: FileVersion
    format: Format
    header: Header
    selected: list[Tensor]
    tensors: list[Tensor]  # those of them that can be read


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

    @property
    def role(self) -> Role:
        return self.group.role if self.group else Role.WEIGHTS

    @property
    def names_tensors(self) -> bool:
        """Whether its tensors have names of their own, and not their files'."""
        return all(file.format.names_tensors for file in self.files)

    @property
    def is_sound(self) -> bool:
        """Whether all that was asked for is there to be read."""
        is_blocked = any(gap.blocking for gap in self.not_checked)
        return not is_blocked and all(finding.severity != "error" for finding in self.findings)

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


def _open(place: tuple[Storage, str]) -> Opened:
    storage, path = place
    try:
        with storage.open(path) as file:
            return file.version, *read_header(file, path)
    except ReadError as error:
        return error.with_traceback(None)


def _checkpoint(group: FileGroup, files: Iterable[Opened], selection: Selection) -> Checkpoint:
    checkpoint = Checkpoint(group.path, group, findings=list(group.findings), not_checked=list(group.not_checked))
    checkpoint.is_whole = not group.findings and not group.not_checked
    for path, opened in zip(group.files, files, strict=True):
        if isinstance(opened, ReadError):
            checkpoint.not_checked.append(NotChecked(path=path, reason=str(opened), blocking=True))
            checkpoint.is_whole = False
        else:
            selected = selection.of(opened[2].tensors)
            readable = [tensor for tensor in selected if tensor.is_readable]
            _add(checkpoint, CheckpointFile(path, *opened, selected, readable), group.role)
    held = {file.path: file.header.tensors for file in checkpoint.files if file.header.tensors}
    shards = Shards(group.index, held, checkpoint.is_whole)
    checkpoint.findings += (finding for check in each_loading for finding in check(shards))
    checkpoint.tensors = {tensor.name: tensor for tensors in held.values() for tensor in tensors}
    return checkpoint


def _add(checkpoint: Checkpoint, file: CheckpointFile, role: Role) -> None:
    header, notes = file.header, [file.version.caveat] if file.version.caveat else []
    if lost := len(file.selected) - len(file.tensors):
        notes.append(f"the values of {lost:,} of {len(file.selected):,} tensors, whose bytes are missing or misplaced")
    checkpoint.files.append(file)
    checkpoint.not_checked += (NotChecked(path=file.path, reason=note, blocking=False) for note in notes)
    for reason, has_numbers in header.skipped:
        is_missed = role is not Role.DATA and (has_numbers or not (header.tensors or header.flaws))
        checkpoint.not_checked.append(NotChecked(path=file.path, reason=reason, blocking=is_missed))
    checkpoint.findings += [finding_for(flaw, file.path) for flaw in header.flaws]
    is_parsed = all(flaw.rule != BAD_HEADER.name for flaw in header.flaws)
    checkpoint.is_whole &= is_parsed and bool(header.tensors) and not any(has for _, has in header.skipped)
