"""Compares a mended file with SOURCE, since damage may reach further than a scan can see.

Training changes whole tensors or rows, and damage begins and ends anywhere. So if all the differences look like damage,
SOURCE is a copy of the same save. Those that belong to a fault are then taken, and any other fails the repair. A few
rows that differ may be either, and leave the repair incomplete.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from contextlib import suppress
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from tensorcheck.checkpoints.checkpoint import CheckpointFile
from tensorcheck.commands.repair import losses
from tensorcheck.commands.repair.copies import PAGE
from tensorcheck.commands.repair.diagnosis import Diagnosis, Fault
from tensorcheck.commands.repair.expected import SourceImage, TensorLayout
from tensorcheck.commands.repair.file_bytes import overlap, read_at
from tensorcheck.commands.repair.patches import Replacement
from tensorcheck.commands.repair.repairer import Repairer, span_of, unmendable_kind
from tensorcheck.commands.repair.source import Unavailable
from tensorcheck.execution.reread import statistics_of
from tensorcheck.records import NotChecked
from tensorcheck.records.tensors import Member, Tensor
from tensorcheck.rules.finiteness import INF, NAN
from tensorcheck.rules.repairs import UNPROVEN_REPAIR
from tensorcheck.rules.structure import CHECKSUM_MISMATCH
from tensorcheck.words import joined, listed

PIECE = 4 << 20
MAX_RANGES = 16  # that damage leaves in one file
FEW_BYTES = 64  # that may differ anywhere, as after some flipped bits
VALUE_BYTES = 8  # at most, of one value
LONG_BYTES = 32 << 20  # after which a range that began with a row is taken for training, however it ends
ANOTHER_SAVE = "SOURCE is another save, so what was taken is approximate, and only the scan vouches for the rest"


class Difference(NamedTuple):
    """Values that differ, each within a page of the next. `size` counts their bytes, and `near` those of the ones
    that have kept their highest byte, and so their sign and their rough size.
    """

    span: range
    size: int
    near: int

    @property
    def is_slight(self) -> bool:
        """Whether its values have only drifted. Of unrelated weights, about a fifth share their highest byte."""
        return self.near > 0.6 * self.size

    def joined(self, later: "Difference") -> "Difference":
        span = range(self.span.start, max(self.span.stop, later.span.stop))
        return Difference(span, self.size + later.size, self.near + later.near)


class Cause(Enum):
    NEXT_TO_NOTHING = auto()  # a few values, which flipped bits or training may have changed
    DAMAGE = auto()
    EITHER = auto()
    TRAINING = auto()


def mend(repairer: Repairer, diagnosis: Diagnosis, vouched_for: Container[str]) -> set[str]:
    """Compares the files for which no checksum vouches, and gives those of which SOURCE has the same save."""
    faults = defaultdict(list)
    for fault in diagnosis.faults():
        faults[fault.file.path].append(fault)
    files = (file for checkpoint in diagnosis.checkpoints for file in checkpoint.files if file.path not in vouched_for)
    return {file.path for file in files if not unmendable_kind(file) and _mend(repairer, file, faults[file.path])}


def _mend(repairer: Repairer, file: CheckpointFile, faults: Sequence[Fault]) -> bool:
    copy, path, expected = repairer.copy, file.path, SourceImage(repairer, file)
    assert repairer.source
    if not repairer.source.location.is_local and not _may_reach_further(repairer, expected, path, faults):
        reason = "whether the values in which no fault was found are SOURCE's, since that would fetch them all"
        copy.not_checked.append(NotChecked(path=copy.final(path), reason=reason, blocking=False))
        return True
    differences = _differences(repairer, expected.layout, _in_doubt(repairer, file, faults))
    causes = {one: _cause_of(one, path, expected.layout, repairer.replaced[path]) for one in differences or ()}
    if differences is None or {Cause.EITHER, Cause.TRAINING}.intersection(causes.values()):
        copy.not_checked += _undecided(causes, copy.final(path))
        if any(change.action == "taken" and change.path == copy.final(path) for change in copy.changes):
            copy.findings.append(UNPROVEN_REPAIR.finding(ANOTHER_SAVE, copy.final(path), severity="note"))
        return False
    edits, unexplained = list(repairer.replaced[path]), []
    faulty = [span_of(tensor) for *_, tensor in faults if tensor]
    for difference in differences:
        span, damaged = difference.span, edits if difference.is_slight else [*edits, *faulty]
        with suppress(Unavailable):
            if _is_a_hole(expected.read(span[:PAGE])):
                continue  # in SOURCE
        nearby = range(span.start - FEW_BYTES, span.stop + FEW_BYTES)
        if _is_a_hole(read_at(path, span[:PAGE])) or any(overlap(nearby, other) for other in damaged):
            losses.take(repairer, file, losses.LostRange(path, span, "in a damaged range"))
        else:
            unexplained.append(span)
    if unexplained:
        problem = f"SOURCE is a copy of this save but for {_in_words(unexplained)}, so one of them is damaged there"
        copy.findings.append(UNPROVEN_REPAIR.finding(problem, copy.final(path)))
    return True


def _undecided(causes: Mapping[Difference, Cause], path: str) -> Iterator[NotChecked]:
    """Lists the ranges that training does not explain. Changed rows are no surprise beside a trained tensor."""
    suspect = {Cause.DAMAGE} if Cause.TRAINING in causes.values() else {Cause.DAMAGE, Cause.EITHER}
    if spans := [one.span for one, cause in causes.items() if cause in suspect]:
        reason = (
            f"whether training or damage made {_in_words(spans)} differ from SOURCE's; they were kept, "
            "and `tensorcheck diff` shows their tensors"
        )
        yield NotChecked(path=path, reason=reason, blocking=True)


def _in_words(spans: Sequence[range]) -> str:
    return "bytes " + listed([f"{span.start:,} to {span.stop - 1:,}" for span in spans])


def _may_reach_further(repairer: Repairer, expected: SourceImage, path: str, faults: Sequence[Fault]) -> bool:
    """Whether a fault is left, or the neighbours of the replaced values differ from SOURCE's."""
    if any(finding.rule not in (NAN.name, INF.name) for finding, *_ in faults):
        return True
    edges = (edge for span in repairer.replaced[path][:MAX_RANGES] for edge in (span.start, span.stop))
    margins = (range(edge - FEW_BYTES, edge + FEW_BYTES) for edge in edges)
    parts = (overlap(margin, own) for margin in margins for own, _ in expected.layout.within(margin))
    with suppress(Unavailable):
        return any(read_at(path, part) != expected.read(part) for part in parts)
    return True


def _in_doubt(repairer: Repairer, file: CheckpointFile, faults: Sequence[Fault]) -> set[Tensor]:
    """Gives the tensors for which no CRC vouches, but for those that were filled since SOURCE's were no better."""
    path = repairer.copy.final(file.path)
    filled = {change.tensor for change in repairer.copy.changes if change.action == "zeroed" and change.path == path}
    failed = {t.extents[0].source for finding, *_, t in faults if t and finding.rule == CHECKSUM_MISMATCH.name}

    def is_in_doubt(tensor: Tensor) -> bool:
        source = tensor.extents[0].source
        has_no_crc = not isinstance(source, Member) or source.crc is None
        return has_no_crc or source in failed or repairer.copy.is_edited(file.path, span_of(tensor))

    return {tensor for tensor in file.tensors if is_in_doubt(tensor) and tensor.name not in filled}


def _differences(repairer: Repairer, layout: TensorLayout, in_doubt: Collection[Tensor]) -> list[Difference] | None:
    """Gives the ranges that differ from SOURCE, or None as soon as they show that it is another save."""
    found, has_compared = list[Difference](), False
    for tensor in filter(in_doubt.__contains__, layout.tensors):
        with suppress(Unavailable):
            for one in _in_a_tensor(repairer, repairer.replacement_for(tensor)):
                found.append(found.pop().joined(one) if found and one.span.start - found[-1].span.stop < PAGE else one)
                span = found[-1].span
                is_long = len(span) > LONG_BYTES and layout.has_a_row_edge(span.start - FEW_BYTES, span.start)
                if is_long or len(found) > MAX_RANGES:
                    return None
            has_compared = True
    return found if has_compared else None


def _in_a_tensor(repairer: Repairer, replacement: Replacement) -> Iterator[Difference]:
    """Gives the ranges in which a tensor differs. Raises Unavailable if it does, and SOURCE's is not finite."""
    patch, is_checked = replacement.patch, False
    step = PIECE // patch.unit_bytes * patch.unit_bytes
    for start in patch.span[::step]:
        piece = range(start, min(start + step, patch.span.stop))
        if any(piece.start in span and piece.stop - 1 in span for span in repairer.lost[patch.path]):
            continue
        own, theirs = read_at(patch.path, piece), replacement.read(piece)
        if own == theirs:
            continue
        if not is_checked:
            if statistics_of(replacement.tensor.as_stored(), repairer.reader).not_finite:
                raise Unavailable("SOURCE's tensor is not finite")
            is_checked = True
        unit = np.dtype((np.void, patch.unit_bytes))
        offsets = np.flatnonzero(np.frombuffer(own, unit) != np.frombuffer(theirs, unit)) * patch.unit_bytes
        for some in np.split(offsets, np.flatnonzero(np.diff(offsets) > PAGE)[: MAX_RANGES + 1] + 1):
            highest = some + patch.unit_bytes - 1
            near = np.count_nonzero(np.frombuffer(own, np.uint8)[highest] == np.frombuffer(theirs, np.uint8)[highest])
            span = range(start + int(some[0]), start + int(highest[-1]) + 1)
            yield Difference(span, len(some) * patch.unit_bytes, int(near) * patch.unit_bytes)


def _cause_of(difference: Difference, path: str, layout: TensorLayout, edits: Sequence[range]) -> Cause:
    """Training leaves a range that is slight, sparse or of whole rows, and that as a rule reaches an end of its tensor.

    Values that were replaced may hide an end of the range. Rows of zeros that the scan has let pass were pruned.
    """
    span, size, _ = difference
    if len(span) <= VALUE_BYTES or (size <= FEW_BYTES and not difference.is_slight):
        return Cause.NEXT_TO_NOTHING
    unchanged = 1 - size / len(span)
    is_sparse = unchanged > 0.5
    slack = PAGE if is_sparse else 4 * math.ceil(32 * unchanged)  # bytes at an edge that may have stayed as they were
    widened = range(span.start - slack, span.stop + slack)
    reach = next(some for some in joined([widened, *edits]) if span.start in some)
    ends = (reach.start, span.start), (span.stop, reach.stop)
    if not (is_sparse or difference.is_slight) and not all(layout.has_a_row_edge(*end) for end in ends):
        return Cause.DAMAGE
    is_pruned = not any(read_at(path, span[:PAGE]))
    return Cause.TRAINING if is_pruned or any(layout.has_a_tensor_edge(*end) for end in ends) else Cause.EITHER


def _is_a_hole(data: bytes | bytearray) -> bool:
    """Whether it is all one byte, but for its first and last value, which may be torn."""
    return len(data) >= FEW_BYTES and len(set(data[8:-8])) == 1
