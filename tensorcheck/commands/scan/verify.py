"""Compares the hashes that were found with those that seals and checksums expect."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from tensorcheck.checkpoints.checkpoint import Checkpoint, Expected
from tensorcheck.checkpoints.select import SKIPPED, left_out
from tensorcheck.execution.hashing import HashedFile
from tensorcheck.paths import relative
from tensorcheck.records import Finding, NotChecked, Role
from tensorcheck.records.documents import Compared
from tensorcheck.records.tensors import Member
from tensorcheck.rules.structure import CHECKSUM_MISMATCH, UNSEALED_FILE
from tensorcheck.storage.base import CHANGED
from tensorcheck.words import counted, joined, listed

UNCOVERED = "--verify finds no checksum, CRC or seal that covers it"
SEAL_ADVICE = (
    "The file was damaged or changed after it was sealed. `tensorcheck repair --from` fetches only the damaged "
    "blocks from another copy. If the change was meant, seal it again with `tensorcheck seal --force`."
)
SUM_ADVICE = "The file was damaged or changed after its checksum was taken. Fetch it again."

Places = Mapping[str, Sequence[range]]  # the bytes of each tensor in a file


def verify(
    checkpoint: Checkpoint, files: Sequence[HashedFile], needs_checksums: bool
) -> Iterator[Finding | NotChecked | Compared]:
    held = Counter[str]()  # in full, to each origin
    for file in files:
        if file.skip_reason == SKIPPED:
            yield left_out(file.path)
            continue
        if file.error and not file.version:
            yield from _not_opened(file.expected, str(file.error))
            continue
        yield from _not_listed(file.expected)
        if file.error:
            yield NotChecked(path=file.path, reason=str(file.error), blocking=True)
        elif file.version:
            yield from _against_the_seal(file, checkpoint)
            yield from _against_the_sums(file)
            held.update(["the seal"] * file.is_hashed_in_full + [checksum.origin for checksum in file.checksums])
        if needs_checksums and _is_uncovered(file):
            yield NotChecked(path=file.path, reason=UNCOVERED, blocking=checkpoint.role is not Role.DATA)
    yield from (Compared(f"{origin}: {counted(count, 'file')}") for origin, count in held.items())


def _not_opened(expected: Expected, reason: str) -> Iterator[Finding | NotChecked]:
    """Reports a file that could not be opened. It may be absent if only sums list it, which often cover more."""
    path = expected.location.path
    if expected.new_block_bytes or expected.location.exists():
        yield NotChecked(path=path, reason=reason, blocking=True)
    elif expected.sealed:
        problem = f"It was sealed with {counted(expected.sealed.size, 'byte')}, and is gone"
        yield CHECKSUM_MISMATCH.finding(problem, path, advice=SEAL_ADVICE)
    else:
        for origin in dict.fromkeys(checksum.origin for checksum in expected.checksums):
            yield NotChecked(path=path, reason=f"listed in {origin}, and not here", blocking=False)


def _not_listed(expected: Expected) -> Iterator[Finding | NotChecked]:
    if expected.seal_gap:
        yield expected.seal_gap
    elif expected.seal and not (expected.sealed or expected.new_block_bytes):
        yield UNSEALED_FILE.finding(f"It is not listed in {relative(expected.seal)}", expected.location.path)


def _against_the_seal(file: HashedFile, checkpoint: Checkpoint) -> Iterator[Finding | NotChecked]:
    if not (sealed := file.expected.sealed):
        return
    changed = file.changed_blocks()
    places = file.places(file.owner.header.tensors) if file.owner and (changed or file.size != sealed.size) else {}
    if file.size != sealed.size:
        yield _resized(file.path, file.size, sealed.size, places)
    if changed:
        yield from _changed_blocks(file.path, changed, places)
    if not file.is_hashed_in_full:
        yield NotChecked(path=checkpoint.path, reason=file.skip_reason or CHANGED, blocking=not file.skip_reason)


def _resized(path: str, size: int, sealed: int, places: Places) -> Finding:
    problem = f"It has {counted(size, 'byte')}, and was sealed with {sealed:,}"
    if cut := [name for name, spans in places.items() if any(size < span.stop <= sealed for span in spans)]:
        problem += f"; the missing end holds {listed(cut)}"
    return CHECKSUM_MISMATCH.finding(problem, path, advice=SEAL_ADVICE)


def _changed_blocks(path: str, blocks: Sequence[range], places: Places) -> Iterator[Finding]:
    """Gives a finding for each tensor that has bytes in the blocks, and one for the blocks that hold no tensor.

    A hash cannot tell where in its block the change is, so a finding names whole blocks, and says who shares them.
    """
    starts, stops = [block.start for block in blocks], [block.stop for block in blocks]

    def touched(span: range) -> Sequence[range]:
        return blocks[bisect_right(stops, span.start) : bisect_left(starts, span.stop)]

    touching = ((name, {block for span in spans if span for block in touched(span)}) for name, spans in places.items())
    hit = {name: own for name, own in touching if own}
    holders = Counter(block for own in hit.values() for block in own)
    header = min((span.start for spans in places.values() for span in spans if span), default=0)
    if bare := [block for block in blocks if block not in holders]:
        problem = _differ(bare) + ("; they hold no tensor's values" if places else "")
        yield CHECKSUM_MISMATCH.finding(problem, path, advice=SEAL_ADVICE)
    for name, own in hit.items():
        others = ["the header"] if any(block.start < header for block in own) else []
        others += ["other tensors"] if any(holders[block] > 1 for block in own) else []
        problem = _differ(list(own)) + (f"; that range also holds {' and '.join(others)}" if others else "")
        yield CHECKSUM_MISMATCH.finding(problem, path, name, advice=SEAL_ADVICE)


def _differ(blocks: Sequence[range]) -> str:
    spans = [f"{span.start:,} to {span.stop - 1:,}" for span in joined(blocks)]
    return f"Bytes {listed(spans)} of the file do not match the seal"


def _against_the_sums(file: HashedFile) -> Iterator[Finding]:
    for checksum in file.checksums:
        if (found := file.digest(checksum)) != checksum.digest:
            problem = f"Its {checksum.algorithm} is {found.hex()}, and {checksum.origin} has {checksum.digest.hex()}"
            yield CHECKSUM_MISMATCH.finding(problem, file.path, advice=SUM_ADVICE)


def _is_uncovered(file: HashedFile) -> bool:
    """Whether some of the values that were asked for lie in this file, and nothing vouches for them."""
    if file.expected.sealed or file.expected.seal_gap or file.checksums or not file.owner:
        return False
    if file.version and file.version.has_checksum:
        return False
    sources = (extent.source for tensor in file.owner.selected if tensor.size for extent in tensor.extents)
    bare = (source.file if isinstance(source, Member) and source.crc is None else source for source in sources)
    return any(source is file.version for source in bare)
