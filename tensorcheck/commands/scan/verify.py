"""Compares the hashes that were found with those that seals and checksums expect."""

from collections import Counter
from collections.abc import Iterator, Sequence

from tensorcheck.checkpoints.checkpoint import Checkpoint, Expected
from tensorcheck.checkpoints.select import SKIPPED
from tensorcheck.execution.hashing import HashedFile
from tensorcheck.paths import relative
from tensorcheck.records import Finding, NotChecked, Role
from tensorcheck.records.documents import Compared
from tensorcheck.records.tensors import Member
from tensorcheck.rules import checksums
from tensorcheck.storage.base import CHANGED
from tensorcheck.words import counted

UNCOVERED = "--verify finds no checksum, CRC or seal that covers it"


def verify(
    checkpoint: Checkpoint, files: Sequence[HashedFile], needs_checksums: bool
) -> Iterator[Finding | NotChecked | Compared]:
    held = Counter[str]()  # in full, to each origin
    for file in files:
        if file.skip_reason == SKIPPED:
            yield NotChecked(path=file.path, reason=SKIPPED, blocking=False)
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
    """A list of sums often covers more than was downloaded, so only a seal's file can be missed."""
    path = expected.location.path
    if expected.new_block_bytes or expected.location.exists():
        yield NotChecked(path=path, reason=reason, blocking=True)
    elif expected.sealed:
        yield checksums.gone(path, expected.sealed.size)
    else:
        for origin in dict.fromkeys(checksum.origin for checksum in expected.checksums):
            yield NotChecked(path=path, reason=f"listed in {origin}, and not here", blocking=False)


def _not_listed(expected: Expected) -> Iterator[Finding | NotChecked]:
    if expected.seal_gap:
        yield expected.seal_gap
    elif expected.seal and not (expected.sealed or expected.new_block_bytes):
        yield checksums.added(expected.location.path, relative(expected.seal))


def _against_the_seal(file: HashedFile, checkpoint: Checkpoint) -> Iterator[Finding | NotChecked]:
    if not (sealed := file.expected.sealed):
        return
    changed = file.changed_blocks()
    places = file.places(file.owner.header.tensors) if file.owner and (changed or file.size != sealed.size) else {}
    if file.size != sealed.size:
        yield checksums.resized(file.path, file.size, sealed.size, places)
    if changed:
        yield from checksums.changed_blocks(file.path, changed, places)
    if not file.is_hashed_in_full:
        yield NotChecked(path=checkpoint.path, reason=file.skip_reason or CHANGED, blocking=not file.skip_reason)


def _against_the_sums(file: HashedFile) -> Iterator[Finding]:
    for checksum in file.checksums:
        if (found := file.digest(checksum)) != checksum.digest:
            yield checksums.wrong_sum(file.path, checksum.origin, checksum.algorithm, found, checksum.digest)


def _is_uncovered(file: HashedFile) -> bool:
    """Whether some of the values that were asked for lie in this file, and nothing vouches for them."""
    if file.expected.sealed or file.expected.seal_gap or file.checksums or not file.owner:
        return False
    sources = (extent.source for tensor in file.owner.selected if tensor.size for extent in tensor.extents)
    bare = (source.file if isinstance(source, Member) and source.crc is None else source for source in sources)
    return any(source is file.version for source in bare)
