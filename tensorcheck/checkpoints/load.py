"""From a checkpoint's files to its tensors. Every command loads checkpoints this way, before it reads any value."""

import os
from collections.abc import Container, Iterable, Iterator
from contextlib import closing
from itertools import islice, tee

from tensorcheck.checkpoints.checkpoint import Checkpoint, CheckpointFile
from tensorcheck.checkpoints.group import FileGroup, Role
from tensorcheck.checkpoints.names import saves
from tensorcheck.checkpoints.select import SKIPPED, Selection, path_matcher
from tensorcheck.devices.runtime.threads import in_order
from tensorcheck.encodings.folding import may_hold_parts
from tensorcheck.errors import OtherFormatError, ReadError
from tensorcheck.formats.base import Format, Header
from tensorcheck.formats.registry import GGUF, read_header
from tensorcheck.records import Finding, Flaw, NotChecked
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules.catalog import finding_for
from tensorcheck.rules.shards import MISSING_SHARD
from tensorcheck.rules.structure import BAD_HEADER, NO_TENSORS, UNSAFE_PICKLE
from tensorcheck.rules.subjects import Shards, each_loading
from tensorcheck.storage.base import FileVersion, Storage
from tensorcheck.storage.neighbours import Neighbours

SPLIT_TENSORS = "split.tensors.count"
Opened = tuple[FileVersion, Format, Header] | ReadError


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
    if may_hold_parts(checkpoint.tensors):
        from tensorcheck.checkpoints import quantisation

        quantisation.fold(checkpoint, group, selection)
    return checkpoint


def _lost_splits(checkpoint: Checkpoint) -> Iterator[Finding]:
    """Each split of a GGUF model says how many tensors all have, whatever the files were renamed to."""
    counts = {file.header.metadata.get(SPLIT_TENSORS) for file in checkpoint.files if file.format is GGUF} - {None}
    if checkpoint.is_whole and (wrong := counts - {str(len(checkpoint.tensors))}):
        problem = f"It is split, with {wrong.pop()} tensors in all, and {len(checkpoint.tensors):,} are here"
        yield MISSING_SHARD.finding(problem, checkpoint.path)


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
    is_partial = SPLIT_TENSORS in file.header.metadata or "vocab" in os.path.basename(file.path)
    if file.format.write or (file.format is GGUF and not is_partial):
        return True
    is_state = group.role is Role.STATE or group.is_training_state or group.is_of_one_rank
    was_trained = any(os.path.basename(state.path).lower().startswith("optim") for state in group.state)
    is_named_so = bool(saves.SURELY_WEIGHTS.fullmatch(os.path.basename(file.path)))
    return not is_state and file.format.is_pickled and (is_named_so or was_trained)
