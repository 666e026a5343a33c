"""The findings of seals and checksums, which name the bytes and the tensors."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from tensorcheck.records import Finding
from tensorcheck.rules.structure import CHECKSUM_MISMATCH, UNSEALED_FILE
from tensorcheck.words import counted, joined, listed

ADVICE = (
    "The file was damaged or changed after it was sealed. `tensorcheck repair --from` fetches only the damaged "
    "blocks from another copy. If the change was meant, seal it again with `tensorcheck seal --force`."
)
SUM_ADVICE = "The file was damaged or changed after its checksum was taken. Fetch it again."

Places = Mapping[str, Sequence[range]]  # the bytes of each tensor in a file


def gone(path: str, size: int) -> Finding:
    return CHECKSUM_MISMATCH.finding(f"It was sealed with {counted(size, 'byte')}, and is gone", path, advice=ADVICE)


def resized(path: str, size: int, sealed: int, places: Places) -> Finding:
    problem = f"It has {counted(size, 'byte')}, and was sealed with {sealed:,}"
    if cut := [name for name, spans in places.items() if any(size < span.stop <= sealed for span in spans)]:
        problem += f"; the missing end holds {listed(cut)}"
    return CHECKSUM_MISMATCH.finding(problem, path, advice=ADVICE)


def added(path: str, seal: str) -> Finding:
    return UNSEALED_FILE.finding(f"It is not listed in {seal}", path)


def wrong_sum(path: str, origin: str, algorithm: str, found: bytes, stated: bytes) -> Finding:
    problem = f"Its {algorithm} is {found.hex()}, and {origin} has {stated.hex()}"
    return CHECKSUM_MISMATCH.finding(problem, path, advice=SUM_ADVICE)


def changed_blocks(path: str, blocks: Sequence[range], places: Places) -> Iterator[Finding]:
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
        yield CHECKSUM_MISMATCH.finding(problem, path, advice=ADVICE)
    for name, own in hit.items():
        others = ["the header"] if any(block.start < header for block in own) else []
        others += ["other tensors"] if any(holders[block] > 1 for block in own) else []
        problem = _differ(list(own)) + (f"; that range also holds {' and '.join(others)}" if others else "")
        yield CHECKSUM_MISMATCH.finding(problem, path, name, advice=ADVICE)


def _differ(blocks: Sequence[range]) -> str:
    spans = [f"{span.start:,} to {span.stop - 1:,}" for span in joined(blocks)]
    return f"Bytes {listed(spans)} of the file do not match the seal"
