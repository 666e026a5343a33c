"""Shortens a file that is too long, but only where it can be shown which bytes do not belong."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import numpy as np

from tensorcheck.checkpoints.checkpoint import CheckpointFile
from tensorcheck.commands.repair.diagnosis import Fault
from tensorcheck.commands.repair.expected import CLEAR_LEAD, Read, SourceImage, TensorLayout, first_difference, likeness
from tensorcheck.commands.repair.file_bytes import read_at, whole
from tensorcheck.commands.repair.places import errors_at
from tensorcheck.commands.repair.repairer import Repairer
from tensorcheck.commands.repair.source import Unavailable
from tensorcheck.commands.repair.sums import SumLists
from tensorcheck.formats import pytorch_layout, tails
from tensorcheck.words import counted

MAX_CUTS = 1000
MAX_INSERTIONS, MAX_TRIED = 10_000, 16  # that are considered, and that are tested against a sum
PROBE_BYTES, SEARCH_BYTES = 64, 8 << 20
PIECE = 4 << 20
MIN_BYTES = 32  # since shorter ranges of any of these kinds turn up by chance
SLACK = 16  # neighbouring bytes that may fit the kind by chance
MIN_DISTINCT_BYTES = 16  # in a range that is no mask or constant
IS_TEXT = bytes(32 <= byte < 127 or byte in b"\t\n\r" for byte in range(256))
UNSETTLED = (
    "nothing shows whether they were appended, or were inserted earlier and have shifted the values. "
    "--from with a sound copy, a seal or a SHA256SUMS of the original would settle it"
)


class Cuts(NamedTuple):
    spans: Sequence[range]
    evidence: str


class Insertion(NamedTuple):
    span: range
    kind: str  # in words
    is_evident: bool  # or else it may be the model's own, and only a checksum can tell


def mend(repairer: Repairer, sums: SumLists, faults: Iterable[Fault]) -> set[str]:
    """Drops surplus bytes, and gives the files that stay too long, in which no value's place is known."""
    unsettled = set()
    for file in {fault.file.path: fault.file for fault in faults}.values():
        with whole(file.path) as part:
            surplus = file.header.surplus or pytorch_layout.surplus(part)
        cuts = _by_a_copy(repairer, file, surplus)
        if surplus and not cuts:
            cuts = _by_values(repairer, file) or _by_a_search(sums, file, surplus)
        if cuts:
            repairer.copy.drop(file.path, *cuts)
        elif surplus:
            repairer.copy.leave(file.path, f"{counted(surplus, 'byte')} too many: {UNSETTLED}")
            unsettled.add(file.path)
    return unsettled


def _by_a_copy(repairer: Repairer, file: CheckpointFile, surplus: int) -> Cuts | None:
    """Finds the cuts that leave SOURCE's file. This needs no header, so it works for any format."""
    source, size = repairer.source, file.version.size
    if not source or not (twin := source.copy_of(repairer.copy.name_of(file.path), size - surplus)):
        return None
    with errors_at(twin.path), twin.open() as theirs:
        if not 0 < theirs.size < size or surplus not in (0, size - theirs.size):
            return None
        spans = _cuts_to(file.path, lambda span: theirs.read(span.start, len(span)), range(theirs.size), size)
    is_a_prefix = spans == [range(theirs.size, size)]  # as a copy that was cut short is too
    return Cuts(spans, f"the rest is {twin.path}") if spans and (surplus or not is_a_prefix) else None


def _by_values(repairer: Repairer, file: CheckpointFile) -> Cuts | None:
    """Finds the cuts that leave SOURCE's values. Even an earlier save's last values show where ours lie."""
    if not repairer.source or not (surplus := file.header.surplus):
        return None
    expected, path, size = SourceImage(repairer, file), file.path, file.version.size

    def lies_in_place(span: range) -> bool:
        theirs, shifted = expected.read(span), range(span.start + surplus, span.stop + surplus)
        return likeness(read_at(path, span), theirs) > likeness(read_at(path, shifted), theirs) + CLEAR_LEAD

    with suppress(Unavailable):
        if spans := _cuts_to(path, expected.read, range(expected.start, size - surplus), size):
            return Cuts(spans, "the rest has SOURCE's values")
        if all(lies_in_place(expected.before(size - surplus, length)) for length in (256, 4096)):
            return Cuts([range(size - surplus, size)], "SOURCE shows that the last values are in their place")
    return None


def _by_a_search(sums: SumLists, file: CheckpointFile, surplus: int) -> Cuts | None:
    """Takes the explanation that a sum confirms, or else the only one that is evident."""
    path, size = file.path, file.version.size
    found = list(islice(_insertions(file, surplus), MAX_INSERTIONS))
    if file.header.surplus:
        with whole(path) as part:
            is_foreign = tails.is_foreign(part, file.header)
        if not any(one.is_evident and one.span.stop + SLACK >= size for one in found):
            found.insert(0, Insertion(range(size - surplus, size), "are plainly no values", is_foreign))
    for one in sorted(found, key=lambda one: not one.is_evident)[:MAX_TRIED]:
        if origin := sums.confirms_without(path, one.span):
            return Cuts([one.span], f"the rest matches {origin}")
    evident = [one for one in found if one.is_evident]
    if len(evident) == 1 and len(found) < MAX_INSERTIONS:
        return Cuts([evident[0].span], f"they {evident[0].kind}, and the file was too long by just so many")
    return None


def _insertions(file: CheckpointFile, length: int) -> Iterator[Insertion]:
    """Gives each range of this length that repeats the bytes before it, is text, or is one byte over and over."""
    if length < MIN_BYTES:
        return
    path, size, layout = file.path, file.version.size, TensorLayout(file.header.tensors)
    first_value = layout.spans[0].start if layout.spans else 0

    def is_at_a_row_edge(offset: int) -> bool:
        """Whether a model's own equal rows or zeros could begin here, in their place or after the real insertion."""
        return any(layout.has_a_row_edge(at, at + SLACK) for at in (offset, offset - length))

    def repeats(distance: int) -> Callable[[range], bytes]:
        def marks(span: range) -> bytes:
            later = read_at(path, range(span.start + distance, span.stop + distance))
            return np.equal(np.frombuffer(read_at(path, span), np.uint8), np.frombuffer(later, np.uint8)).tobytes()

        return marks

    for run in _runs(repeats(length), range(size - length), length):
        span = range(run.start + length, run.start + 2 * length)
        is_varied = len(set(read_at(path, run[:PIECE]))) >= MIN_DISTINCT_BYTES
        may_be_rows = is_at_a_row_edge(run.start) and is_at_a_row_edge(span.start) and run.stop + length < size
        yield Insertion(span, "repeated the bytes before them", is_varied and not may_be_rows)
    for run in _runs(repeats(1), range(first_value, size - 1), length - 1):
        may_be_rows = is_at_a_row_edge(run.start) or is_at_a_row_edge(run.stop + 1 - SLACK)
        is_evident = len(run) < length + SLACK and not may_be_rows and run.stop + 1 < size
        yield Insertion(range(run.start, run.start + length), "were all one byte", is_evident)
    for run in _runs(lambda span: bytes(read_at(path, span).translate(IS_TEXT)), range(first_value, size), length):
        is_evident = len(run) == length and not is_at_a_row_edge(run.start) and run.stop < size
        for start in run[: len(run) - length + 1] if len(run) < length + SLACK else ():
            yield Insertion(range(start, start + length), "were text", is_evident)


def _runs(marks: Callable[[range], bytes], whole: range, least: int) -> Iterator[range]:
    """Gives the runs of at least so many offsets for which `marks` has a 1."""
    needle, start = b"\1" * min(least, PIECE), whole.start
    for offset in whole[::PIECE]:
        flags = marks(range(offset, min(offset + PIECE, whole.stop)))
        at, last = flags.find(0), flags.rfind(0)
        if at < 0:
            continue
        if offset + at - start >= least:
            yield range(start, offset + at)
        while (found := flags.find(needle, at, last)) >= 0:
            at = flags.find(0, found)
            yield range(offset + found, offset + at)
        start = offset + last + 1
    if whole.stop - start >= least:
        yield range(start, whole.stop)


def _cuts_to(path: str, read: Read, span: range, size: int) -> list[range] | None:
    """Gives the ranges without which a file of this size has the given bytes in the span, and ends there."""
    cuts, at, shift, surplus = list[range](), span.start, 0, size - span.stop
    while (at := first_difference(path, read, range(at, span.stop), shift)) < span.stop:
        probe = read(range(at, min(at + PROBE_BYTES, span.stop)))
        found = _find(path, probe, range(at + shift + 1, at + surplus + 1))
        if found is None or len(cuts) == MAX_CUTS:
            return None
        cuts.append(range(at + shift, found))
        shift = found - at
    return [*cuts, range(span.stop + shift, size)] if shift < surplus else cuts


def _find(path: str, data: bytes | bytearray, starts: range) -> int | None:
    for start in starts[::SEARCH_BYTES]:
        stop = min(start + SEARCH_BYTES, starts.stop) + len(data) - 1
        if (found := read_at(path, range(start, stop)).find(data)) >= 0:
            return start + found
    return None
