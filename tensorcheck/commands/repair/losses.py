"""Takes from SOURCE the values that are cut off, lie in a hole, or fail a CRC."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from tensorcheck.checkpoints.checkpoint import CheckpointFile
from tensorcheck.commands.repair import archives
from tensorcheck.commands.repair.diagnosis import Fault
from tensorcheck.commands.repair.expected import CLEAR_LEAD, SourceImage, first_difference, likeness
from tensorcheck.commands.repair.file_bytes import long_runs, overlap, read_at
from tensorcheck.commands.repair.patches import MAX_WRITE, Patch
from tensorcheck.commands.repair.repairer import ChangedValues, Repairer, lies_in_its_file, span_of, unmendable_kind
from tensorcheck.commands.repair.source import Unavailable
from tensorcheck.execution.tables import distinct
from tensorcheck.execution.values import Values
from tensorcheck.formats.gguf import ALIGNMENT, DEFAULT_ALIGNMENT
from tensorcheck.formats.registry import GGUF, PYTORCH
from tensorcheck.records.tensors import Member
from tensorcheck.rules import garbage
from tensorcheck.rules.holes import ZERO_HOLE
from tensorcheck.rules.structure import TRUNCATED
from tensorcheck.words import counted

NEAR = 4096  # bytes after a hole's first zero value, within which its zero bytes begin
MIN_COMPARED = 256  # bytes, from which on a likeness is no chance
CUT_OFF, IN_A_HOLE = "past the cut", "in a hole"


class LostRange(NamedTuple):
    path: str
    span: range
    what: str  # how it was lost, in words


def make_room(repairer: Repairer, faults: Sequence[Fault]) -> Iterator[LostRange]:
    """Gives a cut file its full length, and an archive its headers, but only if SOURCE has all that is lost.

    Otherwise the file would load, with zeros in place of those values.
    """
    not_only_cut = {fault.file.path for fault in faults if fault.finding.rule != TRUNCATED.name}
    for file in {fault.file.path: fault.file for fault in faults}.values():
        is_cut = file.path not in not_only_cut
        if is_cut and repairer.source:
            repairer.require_mendable(file)
        try:
            if file.format is PYTORCH and not unmendable_kind(file) and (is_cut or repairer.source):
                yield from _in_an_archive(repairer, file, is_cut)
            elif is_cut and repairer.source:
                _require_replacements(repairer, file)
                yield _lengthened(repairer, file)
        except (Unavailable, ValueError) as reason:
            repairer.copy.leave(file.path, f"it was not made whole, since {reason}")


def _in_an_archive(repairer: Repairer, file: CheckpointFile, is_cut: bool) -> Iterator[LostRange]:
    if not repairer.source and not (file.header.tensors and all(t.is_readable for t in file.header.tensors)):
        return
    _require_replacements(repairer, file)
    restore, what = (archives.restore_ending, CUT_OFF) if is_cut else (archives.reframe, IN_A_HOLE)
    yield from (LostRange(file.path, span, what) for span in restore(repairer.copy, file.path))


def _require_replacements(repairer: Repairer, file: CheckpointFile) -> None:
    if not file.header.tensors:
        raise Unavailable("its header is lost, and can be restored only with a seal")
    if file.header.skipped:
        raise Unavailable(f"some of its contents are unknown: {file.header.skipped[0].reason}")
    for tensor in file.header.tensors:
        if not tensor.is_readable and tensor.count:
            try:
                repairer.replacement_for(tensor)
            except Unavailable as reason:
                raise Unavailable(f"{tensor.name} is lost, and {reason}") from None


def _lengthened(repairer: Repairer, file: CheckpointFile) -> LostRange:
    end = max(tensor.extents[0].offset + tensor.size for tensor in file.header.tensors)
    padding = -end % int(file.header.metadata.get(ALIGNMENT, DEFAULT_ALIGNMENT)) if file.format is GGUF else 0
    start = _start_of_the_loss(repairer, file, end + padding)
    repairer.copy.resize(file.path, end + padding)
    added = end + padding - file.version.size
    repairer.copy.note("rebuilt", file.path, f"its length, with {counted(added, 'byte')} more", count=added)
    return LostRange(file.path, range(start, end), CUT_OFF)


def _start_of_the_loss(repairer: Repairer, file: CheckpointFile, end: int) -> int:
    """Gives the offset from which a short file is wrong: its end, or where a range was dropped from its middle.

    The latter leaves it the right last values. Raises Unavailable if SOURCE does not show where the range was.
    """
    expected, path, size = SourceImage(repairer, file), file.path, file.version.size
    last, missing = expected.before(size, NEAR), end - size
    try:
        in_place = likeness(read_at(path, last), expected.read(last))
        shifted = likeness(read_at(path, last), expected.read(range(last.start + missing, end)))
    except Unavailable:
        return size
    if shifted <= in_place + CLEAR_LEAD or len(last) < MIN_COMPARED:
        return size
    gap = first_difference(path, expected.read, range(expected.start, size))
    if first_difference(path, expected.read, range(gap + missing, end), -missing) < end:
        raise Unavailable("bytes were dropped from its middle, and only a copy of the same save can show where")
    return gap


def holes(repairer: Repairer, faults: Iterable[Fault]) -> Iterator[LostRange]:
    """Gives the holes behind the faults. Mend each before asking for the next, as one may have several findings."""
    for finding, _, file, tensor in faults:
        repairer.require_mendable(file)
        assert tensor
        patch = Patch(repairer.copy, tensor)
        if finding.rule == ZERO_HOLE.name:
            first = patch.offset_of(finding.index or ())
            runs = [run for run, byte in long_runs(file.path, range(first, first + NEAR), NEAR) if not byte]
        else:  # a hole of 0xFF is found as NaN
            runs = [run for run, byte in long_runs(file.path, patch.span, int(garbage.MIN_BYTES.least)) if byte]
        yield from (LostRange(file.path, run, IN_A_HOLE) for run in runs)


def take(repairer: Repairer, file: CheckpointFile, loss: LostRange) -> None:
    """Takes each value that has a byte in the loss."""
    hit = (tensor for tensor in file.tensors if overlap(span_of(tensor), loss.span))
    for tensor in distinct(filter(lies_in_its_file, hit), set())[0]:
        try:
            replacement = repairer.replacement_for(tensor)
        except Unavailable as reason:
            repairer.copy.leave(file.path, f"its values {loss.what}: {reason}", tensor.name)
            continue
        patch, is_changed = replacement.patch, False
        changed_values = ChangedValues(repairer, patch)
        for units in patch.units_in(loss.span):
            rows = replacement.rows(units)
            is_changed |= bool((patch.swap(units, rows) != rows).any())
            changed_values.add(units, most_indices=1)
        if is_changed or loss.what == CUT_OFF:
            changed_values.note("taken", loss.what, replacement.tensor.path)
    repairer.lost[file.path].append(loss.span)


def restore_storages(repairer: Repairer, faults: Iterable[Fault]) -> None:
    """Restores exactly each storage that fails its CRC, if SOURCE has one of that CRC."""
    done: set[Member] = set()
    for _, _, file, tensor in faults:
        member = tensor and tensor.extents[0].source
        if tensor and file.format is PYTORCH and isinstance(member, Member) and member.is_plain and member not in done:
            with suppress(Unavailable):
                replacement = repairer.replacement_for(tensor)
                twin = replacement.tensor.extents[0].source
                if isinstance(twin, Member) and (twin.size, twin.crc) == (member.size, member.crc):
                    _copy_member(repairer, twin, member, file.path)
                    description = f"its storage of {counted(twin.size, 'byte')}, from {twin.path}"
                    repairer.copy.note("restored", file.path, description, tensor=tensor.name, count=tensor.count)
                    done.add(member)


def _copy_member(repairer: Repairer, twin: Member, member: Member, path: str) -> None:
    with Values() as values:
        for start in range(0, member.size, MAX_WRITE):
            data, offset = bytearray(min(MAX_WRITE, member.size - start)), member.offset + start
            values.fill(twin, memoryview(data), start)
            if data != read_at(path, range(offset, offset + len(data))):
                repairer.copy.write(path, offset, data)
