"""The saves of `torch.distributed.checkpoint` and of Paddle, in which each rank writes its pieces of every tensor.

In PyTorch's own form, `.metadata` says in which rank's file each chunk lies. A chunk is a small PyTorch file, and so is
each object that is no tensor. `HuggingFaceStorageWriter` writes safetensors, with offsets in their metadata. Paddle's
`N.metadata` says which piece of each tensor lies in the pickle `RANK_N.distcp`.
"""

import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, pairwise
from typing import Any, NamedTuple

from tensorcheck.dtypes import U8, dtype_named
from tensorcheck.errors import ReadError
from tensorcheck.formats import impostors, limits, pieces, pytorch, safetensors
from tensorcheck.formats.base import (
    Claim,
    Format,
    Header,
    Names,
    Neighbourhood,
    OpenFile,
    Skipped,
    cut_off,
    damage,
    leads_out,
)
from tensorcheck.formats.chunks import ChunkReader
from tensorcheck.formats.limits import Budget
from tensorcheck.formats.parts import FilePart, for_each
from tensorcheck.formats.pickles import dangers
from tensorcheck.formats.pickles.standins import Key, StandIn, fields
from tensorcheck.formats.pickles.unpickler import unpickle
from tensorcheck.formats.pickles.views import sizes
from tensorcheck.records import Flaw
from tensorcheck.records.tensors import Source, Tensor
from tensorcheck.words import counted, listed, natural

OWN_METADATA = re.compile(r"__\d+\.metadata")  # each rank writes one if the save used no collectives
LAST_RANK = "whether the last rank is lost, where its chunks were not needed: no file says how many there were"
SIGNATURE = re.compile(rb"(?s)\x80.{2,12}torch\.distributed\.checkpoint\.metadata.{1,4}Metadata")
PADDLE_SIGNATURE = re.compile(rb"(?s)\x80.{2,12}paddle\.distributed\.[\w.]{0,60}metadata.{1,4}Metadata")
NO_METADATA = "The save has no .metadata, which is written last and without which it cannot be loaded"
PIECE_RANK, OFFSETS = re.compile(r"shard-(\d+)-"), "DCP_SHARDING_INFO"  # in a file's name, and in its metadata
NO_SHAPES = "whether its last rank is lost: these files give no whole shapes, so compare with --like"


class Chunk(NamedTuple):
    """A piece of a tensor, and its bytes in a rank's file. `shape` is None for an object that is no tensor."""

    name: str
    offsets: tuple[int, ...]
    shape: tuple[int, ...] | None
    start: int
    size: int


def claim_chunks(folder: Neighbourhood, names: Sequence[str]) -> Claim:
    """Claims a whole save of PyTorch's, for any of its files."""
    own = (name for name in names if name.endswith(".metadata"))
    entry = next(filter(folder.has, chain((".metadata", "__0.metadata"), own)), None)
    return Claim(TORCH, entry, flaws=() if entry else (Flaw("missing-shard", NO_METADATA),))


def claim_pieces(folder: Neighbourhood, names: Sequence[str]) -> Claim | None:
    """Claims the safetensors of all ranks, unless just one of several was named."""
    if len(names) == 1 and sum(bool(PIECE_RANK.match(name)) for name in folder.names()) != 1:
        return None
    first, *others = sorted(names)
    return Claim(safetensors.FORMAT._replace(read=partial(_read_pieces, others)), first, "shard-*.safetensors")


def claim_paddle(folder: Neighbourhood, names: Sequence[str]) -> Claim:
    """Claims the last of the saves in a folder, which is the one that Paddle loads."""
    number = max(int(name.partition(".")[0].rpartition("_")[2]) for name in names)
    if folder.has(entry := f"{number}.metadata"):
        return Claim(PADDLE, entry)
    return Claim(
        PADDLE, None, flaws=(Flaw("missing-shard", "The save has no .metadata, without which it cannot be loaded"),)
    )


def _read_torch(file: OpenFile, start: bytes, folder: Neighbourhood) -> Header:
    if not TORCH.recognises(start):
        return impostors.header_of(TORCH.name, start)
    names = folder.names()
    save = _TorchSave(folder, file, ranks=sum(name.endswith(".distcp") for name in names))
    _read_metadata(file, save.header, save.budget, save.note)
    if OWN_METADATA.fullmatch(own := os.path.basename(file.version.path or "")):
        save.describe_other_ranks(own, names)
    if all(flaw.severity for flaw in save.header.flaws if flaw.rule != "missing-shard"):
        for name in _read_ranks(folder, save.chunks, save.header, save.read_rank):
            save.spoiled.update(chunk.name for chunk in save.chunks[name])
        save.join()
    limits.check_views(save.header.tensors, save.stored)
    return save.header


def _read_paddle(file: OpenFile, start: bytes, folder: Neighbourhood) -> Header:
    if not PADDLE.recognises(start):
        return impostors.header_of(PADDLE.name, start)
    save = _PaddleSave(folder)
    header = save.header
    if not _read_metadata(file, header, Budget(), save.note):
        return header
    _read_ranks(folder, save.places, header, save.read_rank)
    header.tensors[:0] = joined = [pieces.join(name, save.shapes[name], own) for name, own in save.pieces.items()]
    if (gapped := [t.name for t in joined if not t.is_readable]) and not header.flaws and not header.skipped:
        header.flaws.append(damage(f"The pieces do not cover {listed(gapped)}", gapped[0]))
    if earlier := [name for name in folder.names() if name.endswith(".distcp") and name not in save.places]:
        header.skipped.append(Skipped(f"{listed(earlier)}: of another save, or without a piece that is needed"))
    return header


TORCH = Format("the metadata of a distributed checkpoint", (), SIGNATURE.match, _read_torch, is_pickled=True)
PADDLE = Format(
    "the metadata of a distributed save of Paddle's", (), PADDLE_SIGNATURE.match, _read_paddle, is_pickled=True
)


def _read_metadata(file: OpenFile, header: Header, budget: Budget, note: Callable[[dict[Any, Any]], None]) -> bool:
    """Has `note` take in the fields of a save's pickled metadata. Says whether they were sound."""
    pickle = unpickle(FilePart.whole(file), 0, budget)
    header.flaws += dangers.harms(pickle.names)
    try:
        note(fields(pickle.root))
    except (ValueError, LookupError, TypeError, AttributeError):
        flaw = damage("The metadata does not describe tensors and their chunks")
        header.flaws.append(pickle.flaw(file.size) if pickle.error else flaw)
        return False
    return True


def _read_ranks(
    folder: Neighbourhood, names: Collection[str], header: Header, read: Callable[[str, OpenFile], None]
) -> set[str]:
    """Calls `read` with each file that the metadata names. Reports and gives those that could not be read."""
    unread, absent = set(names), []
    for name in sorted(names, key=natural):
        if leads_out(name):
            header.flaws.append(damage(f"The metadata names {name!r}, which is not a file in its folder"))
        elif not folder.has(name):
            absent.append(name)
        else:
            try:
                with folder.open(name) as file:
                    header.companions.append(file.version)
                    read(name, file)
                unread.remove(name)
            except ReadError as error:
                header.skipped.append(Skipped(f"{name}: {error}", has_numbers=True))
    if absent:
        problem = f"{len(absent):,} of the {counted(len(names), 'file')} that it names"
        problem += f" {'is' if len(absent) == 1 else 'are'} missing: {listed(absent)}"
        header.flaws.append(Flaw("missing-shard", problem))
    return unread


class _TorchSave:
    """Gathers the chunks of each tensor from the files of all ranks."""

    def __init__(self, folder: Neighbourhood, file: OpenFile, ranks: int) -> None:
        self.folder, self.header, self.stored, self.names = folder, Header(), 0, Names()
        self.nowhere = FilePart.whole(file).extent()
        self.budget = Budget(min(max(ranks, 1), limits.MAX_METADATA_SCALE))
        self.wholes: dict[str, Tensor] = {}  # as the metadata describes them
        self.chunks: dict[str, list[Chunk]] = defaultdict(list)  # by their files
        self.pieces: dict[str, dict[tuple[int, ...], pieces.Piece]] = defaultdict(dict)  # by names and offsets
        self.spoiled: set[str] = set()  # tensors of which a flaw has been noted
        self.is_by_rank, self.reader = False, ChunkReader()

    def describe_other_ranks(self, own: str, names: list[str]) -> None:
        self.is_by_rank = True
        others = [name for name in names if OWN_METADATA.fullmatch(name) and name != own]
        for name in sorted(others, key=natural):
            with self.folder.open(name) as file:
                _read_metadata(file, self.header, self.budget, self.note)
                self.header.companions.append(file.version)
        ranks = {int(found[1]) for name in (own, *names) if (found := re.match(r"__(\d{1,6})[._]", name))}
        expected = (f"__{rank}.metadata" for rank in range(max(ranks, default=0) + 1))
        if lost := [name for name in expected if name not in (own, *others)]:
            self.header.flaws.append(Flaw("missing-shard", f"The save lacks {listed(lost)}"))
        self.header.skipped.append(Skipped(LAST_RANK))

    def note(self, metadata: dict[Any, Any]) -> None:
        shapes: dict[tuple[str, tuple[int, ...]], tuple[int, ...] | None] = {}  # of the chunks that are called for
        for name, entry in metadata["state_dict_metadata"].items():
            if type(name) is not str:
                raise TypeError
            if "size" not in (described := fields(entry)):
                shapes[name, ()] = None
                continue
            properties = described["properties"]
            kind = properties.state[0] if type(properties.state) is tuple else fields(properties)["dtype"]
            dtype, shape = dtype_named(kind.maker) or U8, _size(described["size"])
            self.wholes.setdefault(name, Tensor(name, dtype, shape, (self.nowhere,), is_readable=False))
            self.budget.spend(len(described["chunks"]), 0)  # since lists may be shared
            for chunk in map(fields, described["chunks"]):
                shapes[name, offsets := _size(chunk["offsets"])] = _size(chunk["sizes"])
                if not len(offsets) == len(shapes[name, offsets] or ()) == len(self.wholes[name].shape):
                    raise ValueError
        for key, entry in metadata["storage_data"].items():
            index, place = fields(key.value if type(key) is Key else None), fields(entry)
            name, offsets = index["fqn"], () if index.get("offset") is None else _size(index["offset"])
            if type(name) is not str or type(place["relative_path"]) is not str:
                raise TypeError
            if place.get("transform_descriptors"):
                raise ReadError("its chunks are compressed or encrypted, which tensorcheck does not undo")
            start, size = sizes([place["offset"], place["length"]])
            self.chunks[place["relative_path"]].append(Chunk(name, offsets, shapes.pop((name, offsets)), start, size))
        if any(shape is None or 0 not in shape for shape in shapes.values()):
            raise ValueError

    def read_rank(self, name: str, file: OpenFile) -> None:
        chunks = sorted(self.chunks[name], key=lambda chunk: chunk.start)
        whole, last, self.stored = FilePart.whole(file), chunks[-1], self.stored + file.size
        if last.shape is not None and safetensors.recognises(start := bytes(file.read(last.start, 16))):
            self._read_safetensors(name, whole.part(last.start, file.size), start, chunks)
            chunks = [chunk for chunk in chunks if chunk.start < last.start]
        if any(a.start + a.size > b.start for a, b in pairwise(chunks)):
            self.header.flaws.append(damage(f"The metadata gives the same bytes of {name} to two chunks"))
            self.spoiled.update(chunk.name for chunk in chunks)
            return
        there = [chunk for chunk in chunks if chunk.start + chunk.size <= file.size]
        if cut := list(dict.fromkeys(chunk.name for chunk in chunks[len(there) :])):
            self.header.flaws.append(cut_off(name, file.size, last.start + last.size, cut))
            self.spoiled.update(cut)
        headers = for_each(file, lambda c: self.reader.read(whole.part(c.start, c.size), c.name, c.shape), there)
        for chunk, inner in zip(there, headers, strict=True):
            self._take(name, chunk, inner)

    def _read_safetensors(self, name: str, part: FilePart, start: bytes, chunks: list[Chunk]) -> None:
        """Takes the chunks of `SerializationFormat.SAFETENSORS`, which are in one such file after the other objects."""
        inner = safetensors.read_file(part, start, self.folder)
        self.header.flaws += (flaw._replace(problem=f"In {name}: {flaw.problem}") for flaw in inner.flaws)
        for tensor in inner.tensors:
            tensor.extents = (tensor.extents[0]._replace(offset=part.offset + tensor.extents[0].offset),)
        tensors = {tensor.name: [tensor] for tensor in inner.tensors}
        for chunk in chunks:
            if chunk.start == part.offset and (chunk.name in tensors or not inner.flaws):
                self._take(name, chunk, Header(tensors.get(chunk.name, [])))
            elif chunk.start == part.offset:
                self.spoiled.add(chunk.name)

    def _take(self, file: str, chunk: Chunk, inner: Header) -> None:
        header = self.header
        header.flaws += (
            f._replace(problem=f"In {file}: {f.problem}", tensor=f.tensor or chunk.name) for f in inner.flaws
        )
        header.skipped += inner.skipped
        tensors = inner.tensors
        if chunk.shape is None:
            header.tensors += (replace(tensor, name=self.names.unique(tensor.name)) for tensor in tensors)
        elif len(tensors) != 1 or not _fits(tensors[0], chunk.shape):
            if not inner.flaws and not inner.skipped:
                header.flaws.append(damage(f"Its chunk in {file} is not what the metadata describes", chunk.name))
            self.spoiled.add(chunk.name)
        elif (known := self.pieces[chunk.name].get(chunk.offsets)) and known.tensor.count:  # each rank saved its own
            header.tensors.append(replace(tensors[0], name=self.names.unique(f"{chunk.name}#{file}")))
        else:
            self.pieces[chunk.name][chunk.offsets] = pieces.Piece(chunk.offsets, replace(tensors[0], shape=chunk.shape))

    def join(self) -> None:
        joined, gapped = [], []
        for name, whole in self.wholes.items():
            parts = list(self.pieces[name].values())
            joined.append(pieces.join(name, whole.shape, parts) if parts and name not in self.spoiled else whole)
            if name not in self.spoiled and whole.count and not joined[-1].is_readable:
                gapped.append(name)
        self.header.tensors[:0] = joined
        if gapped and not self.header.flaws:
            problem = f"The chunks do not cover {listed(gapped)}"
            flaw = Flaw("missing-shard", f"{problem}, so a rank is lost", gapped[0])
            self.header.flaws.append(flaw if self.is_by_rank else damage(problem, gapped[0]))
        elif not self.wholes and not self.chunks:
            self.header.flaws.append(Flaw("no-tensors", "The save is well formed, but holds nothing"))


class _PaddleSave:
    """Gathers the pieces of each tensor from the pickles of all ranks."""

    def __init__(self, folder: Neighbourhood) -> None:
        self.folder, self.header = folder, Header()
        self.shapes: dict[str, tuple[int, ...]] = {}
        # By file and name, the offsets of a piece, or None if it is flattened.
        self.places: dict[str, dict[str, tuple[int, ...] | None]] = defaultdict(dict)
        self.pieces: dict[str, list[pieces.Piece]] = defaultdict(list)

    def note(self, metadata: dict[Any, Any]) -> None:
        for name, entries in metadata["state_dict_metadata"].items():
            own = [fields(entry) for entry in entries]
            # Older versions give no whole shapes, which the ends of the pieces then tell.
            ends = [map(sum, zip(sizes(p["global_offset"]), sizes(p["local_shape"]), strict=True)) for p in own]
            self.shapes[name] = sizes(own[0].get("global_shape") or [max(axis) for axis in zip(*ends, strict=True)])
        for key, file in metadata["storage_metadata"].items():
            index = fields(key.value if type(key) is Key else None)
            name, offsets = index["tensor_key"], sizes(index["global_offset"])
            if type(name) is not str or type(file) is not str or len(offsets) != len(self.shapes[name]):
                raise ValueError
            self.places[file][name] = None if index.get("is_flattened") else offsets

    def read_rank(self, name: str, file: OpenFile) -> None:
        header, places, own = self.header, self.places[name], pytorch.read_pickle(file, b"", self.folder)
        header.flaws += (flaw._replace(problem=f"In {name}: {flaw.problem}") for flaw in own.flaws)
        header.skipped += own.skipped
        for tensor in own.tensors:
            offsets = places.get(tensor.name)
            if offsets is None or len(offsets) != len(tensor.shape):
                header.tensors.append(replace(tensor, name=f"{tensor.name}#{name}"))
            else:
                self.pieces[tensor.name].append(pieces.Piece(offsets, tensor))
        if (lost := sorted(places.keys() - {tensor.name for tensor in own.tensors})) and not own.flaws:
            header.flaws.append(damage(f"{name} lacks {listed(lost)}, which the metadata places there", lost[0]))


def _size(node: Any) -> tuple[int, ...]:
    """Gives the numbers of a `torch.Size`."""
    return sizes(node.arguments[0] if isinstance(node, StandIn) and node.arguments else node)


def _fits(tensor: Tensor, shape: tuple[int, ...]) -> bool:
    """Whether a chunk has the described shape, but for axes of length 1, which Megatron adds for the layer."""
    has_same_axes = [n for n in tensor.shape if n != 1] == [n for n in shape if n != 1]
    return tensor.shape == shape or (has_same_axes and tensor.is_dense)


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
            Flaw("missing-shard", problem + (f"; no file has the rank {listed(absent)}" if absent else ""))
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
