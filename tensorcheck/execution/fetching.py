"""Says which bytes of remote files some tiles will need."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import product

from tensorcheck.encodings.quantised import Quantised
from tensorcheck.execution.plan import Hashings, Tile
from tensorcheck.records.tensors import Hashing, Member, Source, Tensor
from tensorcheck.storage.prefetch import requests_for


def requests_of(tiles: Sequence[Tile], hashings: Hashings) -> tuple[dict[Source, list[range]], bool]:
    """Gives the requests for each file, and says whether those are all that the tiles need.

    What is strided, packed or derived is fetched as it is read.
    """
    spans, are_all = defaultdict(list), True
    for tensor, run in _runs(tiles):
        source, offset, _, _ = tensor.extents[0]
        if isinstance(source, Member) and source.is_plain:
            offset += source.offset
            source = source.file
        if not source.is_remote:
            continue
        is_packed = isinstance(source, Member) or (source.member and source.member.packing)
        if is_packed or not tensor.is_one_span:
            are_all = False
        elif (stop := offset + tensor.bytes_for(run.stop)) > source.held:
            span = _widened(range(offset + tensor.bytes_for(run.start), stop), hashings.get(source, ()))
            spans[source].append(range(max(span.start, source.held), span.stop))
    return {source: requests_for(own) for source, own in spans.items()}, are_all


def _runs(tiles: Sequence[Tile]) -> Iterator[tuple[Tensor, range]]:
    for tile in (tile for tile in tiles if tile.length):
        for tensor, run in product(tile.tensors, tile.runs()):
            if isinstance(tensor.encoding, Quantised):
                yield from tensor.encoding.spans(tensor, run)
            else:
                yield tensor, run


def _widened(span: range, hashings: Sequence[Hashing]) -> range:
    """Adds the rest of a hashed block that begins in the span, which would otherwise take a request of its own."""
    stop = span.stop
    for hashing in hashings:
        last = hashing.span((span.stop - 1) // hashing.block_bytes)
        stop = max(stop, last.stop) if last.start in span else stop
    return range(span.start, stop)
