"""The second stage: from a checkpoint's files to its tensors. Every command loads this way before it reads a value."""

from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import islice, tee

from tensorcheck.checkpoints.checkpoint import Checkpoint, CheckpointFile
from tensorcheck.checkpoints.group import FileGroup
from tensorcheck.checkpoints.names import saves
from tensorcheck.checkpoints.ranks import lost_neighbours
from tensorcheck.checkpoints.select import Selection, left_out, path_matcher
from tensorcheck.devices.runtime.threads import in_order
from tensorcheck.encodings.weights import may_hold_parts
from tensorcheck.errors import OtherFormatError, ReadError
from tensorcheck.formats.base import Claim, Format, Header
from tensorcheck.formats.registry import GGUF, read_header
from tensorcheck.formats.safetensors import EMPTY_FILE
from tensorcheck.patterns import regex
from tensorcheck.records import Cause, Finding, Flaw, NotChecked, Role
from tensorcheck.rules.catalog import finding_for
from tensorcheck.rules.contexts import Shards
from tensorcheck.rules.shards import MISSING_SHARD, shards_agree
from tensorcheck.rules.structure import BAD_HEADER, NO_TENSORS, UNSAFE_PICKLE
from tensorcheck.storage.base import FileVersion
from tensorcheck.storage.location import Location, Neighbours

HEADERS_AT_ONCE = 64
SPLIT_NUMBER, SPLIT_COUNT, SPLIT_TENSORS = "split.no", "split.count", "split.tensors.count"
WHOLE_NUMBER = regex(r"[0-9]{1,9}")
MISNAMED = "llama.cpp finds splits by their names. Give each its own name back, or fetch them all again, together."
BESIDE_WEIGHTS = "Other files here hold the weights, so there is nothing to do unless this one should have some too."

Opened = tuple[FileVersion, Format, Header]


def headers_at_once(is_remote: bool) -> int:
    """Reading headers ahead pays only at URLs."""
    return HEADERS_AT_ONCE if is_remote else 0


def load(groups: Iterable[FileGroup], selection: Selection, requests: int = 0) -> Iterator[Checkpoint]:
    """Gives each with its training state. `requests` says how many headers to read ahead."""
    ahead, behind = tee(groups)
    files = ((file, part.claim) for group in ahead for part in group.with_state for file in part.files)
    with closing(in_order(lambda pair: open_header(*pair), files, requests)) as opened:
        for group in behind:
            model, *state = (_checkpoint(part, islice(opened, len(part.files)), selection) for part in group.with_state)
            yield model.but(state=tuple(state)) if state else model


def open_header(location: Location, claim: Claim | None = None) -> Opened | ReadError:
    try:
        with location.open() as file:
            return file.version, *read_header(file, location.path, Neighbours(location), claim)
    except ReadError as error:
        return error.with_traceback(None)


def unless_read(gaps: Iterable[NotChecked], companions: Container[str | None]) -> list[NotChecked]:
    """Drops the gaps for files that were read after all by way of another, as ONNX's external data is."""
    return [gap for gap in gaps if gap.blocking or gap.path not in companions]


def _checkpoint(group: FileGroup, opened: Iterable[Opened | ReadError], selection: Selection) -> Checkpoint:
    files, findings, gaps = list[CheckpointFile](), list(group.findings), list(group.not_checked)
    is_whole = not findings and not gaps
    for location, result in zip(group.files, opened, strict=True):
        if isinstance(result, ReadError):
            is_missed = group.role is Role.WEIGHTS or not isinstance(result, OtherFormatError)
            gaps.append(NotChecked(path=location.path, reason=str(result), blocking=is_missed))
            is_whole = False
            continue
        file, skipped = _with_selection(location, *result, selection)
        if group.is_of_one_rank and not group.was_named:
            findings += lost_neighbours(location, file.header.world_sizes)
        flaws = _flaws(file, group)
        files.append(file)
        findings += (finding_for(flaw, file.path) for flaw in flaws)
        gaps += *skipped, *_gaps(file, group, flaws)
        is_whole &= _shows_all_its_tensors(file, flaws)

    held = {file.path: file.header.tensors for file in files if file.header.tensors}
    tensors = {tensor.name: tensor for own in held.values() for tensor in own}
    findings += shards_agree(Shards(group.index, held, is_whole))
    findings += _lost_splits(group, files, len(tensors)) if is_whole else ()
    if group.keras_contents and is_whole:
        findings += group.keras_contents.findings({file.location.name: file.header for file in files})
    checkpoint = Checkpoint(group.path, group, tuple(files), tensors, tuple(findings), tuple(gaps), is_whole)
    if may_hold_parts(tensors):
        from tensorcheck.checkpoints.quantisation import with_quantised_weights

        return with_quantised_weights(checkpoint, group, selection)
    return checkpoint


def _with_selection(
    location: Location, version: FileVersion, format_: Format, header: Header, selection: Selection
) -> tuple[CheckpointFile, list[NotChecked]]:
    """Gives a file with its selected tensors, and lists the files of its values that are left out."""
    selected = selection.of(header.tensors)
    skipped = list(filter(path_matcher(selection.skip_files), (source.path or "" for source in header.companions)))
    if skipped:
        selected = [tensor for tensor in selected if not any(e.source.path in skipped for e in tensor.extents)]
    file = CheckpointFile(location, version, format_, header, selected, [t for t in selected if t.is_readable])
    return file, list(map(left_out, skipped))


def _flaws(file: CheckpointFile, group: FileGroup) -> list[Flaw]:
    """Gives those that matter where the file lies."""
    header, name = file.header, file.location.name
    flaws = []
    for flaw in header.flaws:
        if flaw.rule == UNSAFE_PICKLE.name and flaw.severity == "note":
            if not group.was_named and saves.LOADED_BY_TRAINERS.fullmatch(name):
                continue
        elif flaw.rule == NO_TENSORS.name and file.format.is_pickled:
            if group.may_be_empty:
                continue
            if group.has_neighbours and not saves.SURELY_WEIGHTS.fullmatch(name) and not saves.NUMBERED.search(name):
                flaw = flaw._replace(severity="note", advice=BESIDE_WEIGHTS)
        elif not file.version.size:
            flaw = flaw._replace(cause=Cause.CUT_SHORT)
        flaws.append(flaw)
    is_reported = any(flaw.rule == NO_TENSORS.name for flaw in flaws)
    if _lacks_its_tensors(file, group, flaws) and not header.skipped and not is_reported:
        flaws.append(EMPTY_FILE)
    return flaws


def _gaps(file: CheckpointFile, group: FileGroup, flaws: Sequence[Flaw]) -> Iterator[NotChecked]:
    if file.version.caveat:
        yield NotChecked(path=file.path, reason=file.version.caveat, blocking=False)
    if lost := len(file.selected) - len(file.tensors):
        reason = f"the values of {lost:,} of {len(file.selected):,} tensors, whose bytes are missing or misplaced"
        yield NotChecked(path=file.path, reason=reason, blocking=False)
    has_no_array = bool(file.format.write) and _is_blank(file, flaws)  # in a format that is for nothing else
    for reason, has_numbers in file.header.skipped:
        may_be_weights = has_numbers or has_no_array or _lacks_its_tensors(file, group, flaws)
        is_missed = group.role is not Role.DATA and may_be_weights
        yield NotChecked(path=file.path, reason=reason, blocking=is_missed)
    if file.header.strays:
        from tensorcheck.checkpoints.trees import gap_for_a_stray

        yield from (gap_for_a_stray(file.location.parent / way, start) for way, start in file.header.strays.items())


def _is_blank(file: CheckpointFile, flaws: Sequence[Flaw]) -> bool:
    """Whether it has no tensor and no error."""
    return not file.header.tensors and all(flaw.severity for flaw in flaws)


def _lacks_its_tensors(file: CheckpointFile, group: FileGroup, flaws: Sequence[Flaw]) -> bool:
    """Whether it is blank, though it should have tensors.

    A pickle may well hold only settings, and GGUF only a vocabulary, so their place decides. Other formats say it
    themselves.
    """
    if not _is_blank(file, flaws):
        return False
    name = file.location.name
    if file.format is GGUF:
        return SPLIT_TENSORS not in file.header.metadata and "vocab" not in name
    was_trained = any(state.location.name.lower().startswith("optim") for state in group.state)
    is_of_weights = was_trained or bool(saves.SURELY_WEIGHTS.fullmatch(name))
    return file.format.is_pickled and not group.may_be_empty and is_of_weights


def _shows_all_its_tensors(file: CheckpointFile, flaws: Sequence[Flaw]) -> bool:
    header = file.header
    if any(flaw.rule == BAD_HEADER.name for flaw in flaws) or any(skipped.has_numbers for skipped in header.skipped):
        return False
    return bool(header.tensors) or (SPLIT_TENSORS in header.metadata and not flaws)


def _lost_splits(group: FileGroup, files: Sequence[CheckpointFile], found: int) -> Iterator[Finding]:
    """Reports a split GGUF model with too few or too many tensors, whatever its files were renamed to.

    If the tensors are all there, each file must still be the split that its name says.
    """
    counts = {file.header.metadata.get(SPLIT_TENSORS) for file in files if file.format is GGUF}
    if wrong := counts - {None, str(found)}:
        problem = f"It is split, with {wrong.pop()} tensors in all, and {found:,} are here"
        yield MISSING_SHARD.finding(problem, group.path)
    elif counts and not group.is_in_a_store:
        yield from _misnamed_splits(files)


def _misnamed_splits(files: Sequence[CheckpointFile]) -> Iterator[Finding]:
    places = {file.location: _place_of(file.header) for file in files}
    if not any(places.values()):
        return
    for file, place in places.items():
        if not place:
            yield MISSING_SHARD.finding("By its header it is no split, unlike the others", file.path, advice=MISNAMED)
        elif not file.name.endswith(f"-{place}.gguf"):
            problem = f"By its header it is split {place}, and its name does not end so"
            yield MISSING_SHARD.finding(problem, file.path, advice=MISNAMED)


def _place_of(header: Header) -> str | None:
    """Gives a split's number and their count as its name should. A file that was merged again has a count of 0."""
    number, count = (header.metadata.get(key, "") for key in (SPLIT_NUMBER, SPLIT_COUNT))
    is_a_split = WHOLE_NUMBER.fullmatch(number) and WHOLE_NUMBER.fullmatch(count) and int(count) > 1
    return f"{int(number) + 1:05}-of-{int(count):05}" if is_a_split else None
