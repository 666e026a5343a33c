"""Finds the lost ranks of a distributed save, and joins the pieces of its tensors."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile

from tensorcheck.checkpoints.names.ranks import PIECES, axes_of
from tensorcheck.formats import pieces
from tensorcheck.formats.base import Header, Skipped, damage
from tensorcheck.records import Finding, Flaw
from tensorcheck.records.tensors import Source, Tensor
from tensorcheck.rules.shards import MISSING_SHARD
from tensorcheck.storage.base import Storage
from tensorcheck.words import counted, listed

MAX_TRIED = 1024  # neighbours on each side
OFFSETS = "DCP_SHARDING_INFO"  # a key of the metadata
LAST_RANK = "whether its last rank is lost: these files give no whole shapes, so compare with --like"


def lost_neighbours(storage: Storage, path: str, world_sizes: Mapping[str, int]) -> Iterator[Finding]:
    """Each rank tells of those that are missing just before it. The last one that is there tells of those after it."""
    lost = []
    for axis in axes_of(path):
        size = axis.size or world_sizes.get(axis.name, 0)
        before, after = range(axis.number)[::-1][:MAX_TRIED], range(axis.number + 1, size)[:MAX_TRIED]
        earlier, later = (
            list(takewhile(lambda other: not storage.exists(other), map(axis.path_of, side)))
            for side in (before, after)
        )
        lost += earlier[::-1] + (later if len(later) == len(after) else [])
    if lost:
        names = [os.path.relpath(other, os.path.dirname(path)).removeprefix("../") for other in lost]
        yield MISSING_SHARD.finding(f"The save lacks {counted(len(lost), 'other rank')}: {listed(names)}", path)


def join_pieces(files: Sequence[tuple[Source, Header]], is_every_file: bool) -> None:
    """Puts the whole tensors in the first header, in place of the pieces that `HuggingFaceStorageWriter` wrote."""
    first, found = files[0][1], defaultdict[str, list[pieces.Piece]](list)
    for _, header in files:
        try:
            for name, piece in list(_pieces(header)):
                found[name].append(piece)
        except (ValueError, LookupError, TypeError, RecursionError):
            header.flaws.append(damage(f"Its metadata does not give each tensor's offsets in {OFFSETS}"))
        header.tensors = []
    is_sound = is_every_file and not any(header.flaws for _, header in files)
    first.tensors = [_joined(name, parts) for name, parts in found.items()]
    first.companions += (source for source, _ in files[1:])
    first.skipped.append(Skipped(LAST_RANK))
    ranks = {int(PIECES.findall(source.path or "")[-1]) for source, _ in files}
    if is_sound and (gapped := [tensor.name for tensor in first.tensors if not tensor.is_readable]):
        absent = [str(rank) for rank in range(1, max(ranks)) if rank not in ranks]
        problem = f"The pieces leave a gap in {listed(gapped)}, or overlap"
        first.flaws.append(
            Flaw("missing-shard", f"{problem}; no file has the rank {listed(absent)}" if absent else problem)
        )


def _pieces(header: Header) -> Iterator[tuple[str, pieces.Piece]]:
    places = json.loads(header.metadata[OFFSETS]) if header.tensors else {}
    for tensor in header.tensors:
        offsets = tuple(places[tensor.name]["saved_offsets"])
        if len(offsets) != len(tensor.shape) or not all(type(n) is int and 0 <= n < 1 << 63 for n in offsets):
            raise ValueError
        yield tensor.name, pieces.Piece(offsets, tensor)


def _joined(name: str, parts: list[pieces.Piece]) -> Tensor:
    if len({len(piece.offsets) for piece in parts}) > 1:
        return Tensor(name, parts[0].tensor.dtype, parts[0].tensor.shape, parts[0].tensor.extents, is_readable=False)
    boxes = [piece.box for piece in parts if piece.tensor.count] or [parts[0].box]
    return pieces.join(name, tuple(max(axis.stop for axis in axes) for axes in zip(*boxes, strict=True)), parts)
