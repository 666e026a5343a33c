"""Shortens a file that is too long, but only where it can be shown which bytes do not belong."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from tensorcheck.checkpoints.checkpoint import CheckpointFile
from tensorcheck.commands.repair import insertions
from tensorcheck.commands.repair.copies import read_at, whole
from tensorcheck.commands.repair.diagnosis import Fault
from tensorcheck.commands.repair.expected import CLEAR_LEAD, Read, SourceImage, TensorLayout, first_difference, likeness
from tensorcheck.commands.repair.insertions import Insertion
from tensorcheck.commands.repair.repairer import Repairer
from tensorcheck.commands.repair.source import Unavailable
from tensorcheck.commands.repair.sums import SumLists
from tensorcheck.errors import ReadError
from tensorcheck.formats import pytorch_layout, tails
from tensorcheck.words import counted

MAX_CUTS = 1000
MAX_INSERTIONS, MAX_TRIED = 10_000, 16  # that are considered, and that are tested against a sum
PROBE_BYTES, SEARCH_BYTES = 64, 8 << 20
UNSETTLED = (
    "nothing shows whether they were appended, or were inserted earlier and have shifted the values. "
    "--from with a sound copy, a seal or a SHA256SUMS of the original would settle it"
)


class Cuts(NamedTuple):
    spans: Sequence[range]
    evidence: str


def mend(repairer: Repairer, sums: SumLists, faults: Iterable[Fault]) -> set[str]:
    """Gives the files that stay too long. No value may be written to those, since its place is not known."""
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
    try:
        with twin.open() as theirs:
            if not 0 < theirs.size < size or surplus not in (0, size - theirs.size):
                return None
            spans = _cuts_to(file.path, lambda span: theirs.read(span.start, len(span)), range(theirs.size), size)
    except ReadError as error:
        raise error.at(twin.path) from None
    is_a_prefix = spans == [range(theirs.size, size)]  # as a copy that was cut short is too
    return Cuts(spans, f"the rest is {twin.path}") if spans and (surplus or not is_a_prefix) else None


def _by_values(repairer: Repairer, file: CheckpointFile) -> Cuts | None:
    """SOURCE may have another format, or be an earlier save. Then its last values still show where ours lie."""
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
    found = list(islice(insertions.search(path, surplus, TensorLayout(file.header.tensors)), MAX_INSERTIONS))
    if file.header.surplus:
        with whole(path) as part:
            is_foreign = tails.is_foreign(part, file.header)
        if not any(one.is_evident and one.span.stop + insertions.SLACK >= size for one in found):
            found.insert(0, Insertion(range(size - surplus, size), "are plainly no values", is_foreign))
    for one in sorted(found, key=lambda one: not one.is_evident)[:MAX_TRIED]:
        if origin := sums.confirms_without(path, one.span):
            return Cuts([one.span], f"the rest matches {origin}")
    evident = [one for one in found if one.is_evident]
    if len(evident) == 1 and len(found) < MAX_INSERTIONS:
        return Cuts([evident[0].span], f"they {evident[0].kind}, and the file was too long by just so many")
    return None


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
