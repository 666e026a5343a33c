"""The safetensors of `HuggingFaceStorageWriter`: one for each rank, with the offsets of its pieces in its metadata."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain

from tensorcheck.errors import ReadError
from tensorcheck.formats import pieces, safetensors
from tensorcheck.formats.base import Claim, Header, Neighbourhood, OpenFile, Skipped, damage
from tensorcheck.formats.parts import for_each
from tensorcheck.records import Breach, Flaw
from tensorcheck.records.tensors import Source, Tensor
from tensorcheck.words import listed

PIECE_RANK, OFFSETS = re.compile(r"shard-(\d+)-"), "DCP_SHARDING_INFO"  # in a file's name, and in its metadata
NO_SHAPES = "whether its last rank is lost: these files give no whole shapes, so compare with --like"


def claim(folder: Neighbourhood, names: Sequence[str]) -> Claim | None:
    """Claims the safetensors of all ranks, unless just one of several was named."""
    if len(names) == 1 and sum(bool(PIECE_RANK.match(name)) for name in folder.names()) != 1:
        return None
    first, *others = sorted(names)
    return Claim(safetensors.FORMAT._replace(read=partial(_read_pieces, others)), first, "shard-*.safetensors")


def _read_pieces(others: Sequence[str], file: OpenFile, start: bytes, folder: Neighbourhood) -> Header:
    """Joins the safetensors of all ranks. `file` is the first, and `others` name the rest."""
    header, found = Header(), defaultdict[str, list[pieces.Piece]](list)

    def read(name: str) -> tuple[Source, Header] | Skipped:
        try:
            with folder.open(name) as other:
                return other.version, safetensors.read_file(other, bytes(other.read(0, len(start))), folder)
        except ReadError as error:
            return Skipped(f"{name}: {error}", has_numbers=True)

    for rank in chain([(file.version, safetensors.read_file(file, start, folder))], for_each(file, read, others)):
        if isinstance(rank, Skipped):
            header.skipped.append(rank)
            continue
        source, own = rank
        try:
            for name, piece in list(_pieces_in(own)):
                found[name].append(piece)
        except (ValueError, LookupError, TypeError, RecursionError):
            own.flaws.append(damage(f"Its metadata does not give each tensor's offsets in {OFFSETS}"))
        header.flaws += (flaw._replace(path=source.path) for flaw in own.flaws)
        if source is file.version:
            header.metadata = own.metadata
        else:
            header.companions.append(source)
    header.tensors = [_joined(name, parts) for name, parts in found.items()]
    gapped = [tensor.name for tensor in header.tensors if not tensor.is_readable]
    if gapped and not header.flaws and not header.skipped:
        ranks = {int(PIECE_RANK.findall(name)[-1]) for name in (file.version.path or "", *others)}
        absent = [str(rank) for rank in range(1, max(ranks)) if rank not in ranks]  # they count from 1
        problem = f"The pieces leave a gap in {listed(gapped)}, or overlap"
        header.flaws.append(
            Flaw(Breach.MISSING_SHARD, problem + (f"; no file has the rank {listed(absent)}" if absent else ""))
        )
    header.skipped.append(Skipped(NO_SHAPES))
    return header


def _pieces_in(header: Header) -> Iterator[tuple[str, pieces.Piece]]:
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
