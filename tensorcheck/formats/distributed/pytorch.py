"""The saves of `torch.distributed.checkpoint`, whose `.metadata` says in which rank's file each chunk lies.

A chunk is a small PyTorch file, and so is each object that is no tensor.
"""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, pairwise
from typing import Any, NamedTuple

from tensorcheck.dtypes import U8, dtype_named
from tensorcheck.errors import ReadError
from tensorcheck.formats import impostors, limits, pieces, safetensors
from tensorcheck.formats.base import Claim, Format, Header, Names, Neighbourhood, OpenFile, Skipped, cut_off, damage
from tensorcheck.formats.chunks import ChunkReader
from tensorcheck.formats.distributed import NO_METADATA, found_in, read_metadata, read_ranks
from tensorcheck.formats.limits import Budget
from tensorcheck.formats.parts import FilePart, for_each
from tensorcheck.formats.pickles.standins import Key, StandIn, fields
from tensorcheck.formats.pickles.views import sizes
from tensorcheck.records import Breach, Flaw
from tensorcheck.records.tensors import Tensor
from tensorcheck.words import listed, natural

OWN_METADATA = re.compile(r"__\d+\.metadata")  # each rank writes one if the save used no collectives
LAST_RANK = "whether the last rank is lost, where its chunks were not needed: no file says how many there were"
SIGNATURE = re.compile(rb"(?s)\x80.{2,12}torch\.distributed\.checkpoint\.metadata.{1,4}Metadata")


class _StoredChunk(NamedTuple):
    """A piece of a tensor, and its bytes in a rank's file. `shape` is None for an object that is no tensor."""

    name: str
    offsets: tuple[int, ...]
    shape: tuple[int, ...] | None
    start: int
    size: int


def claim(folder: Neighbourhood, names: Sequence[str]) -> Claim:
    """Claims a whole save of PyTorch's, for any of its files."""
    own = (name for name in names if name.endswith(".metadata"))
    entry = next(filter(folder.has, chain((".metadata", "__0.metadata"), own)), None)
    return Claim(FORMAT, entry, flaws=() if entry else (NO_METADATA,))


def read_file(file: OpenFile, start: bytes, folder: Neighbourhood) -> Header:
    if not FORMAT.recognises(start):
        return impostors.header_of(FORMAT.name, start)
    names = folder.names()
    save = _TorchSave(folder, file, ranks=sum(name.endswith(".distcp") for name in names))
    read_metadata(file, save.header, save.budget, save.note)
    own = os.path.basename(file.version.path or "")
    if OWN_METADATA.fullmatch(own):
        save.describe_other_ranks(own, names)
    if all(flaw.severity for flaw in save.header.flaws if flaw.rule != Breach.MISSING_SHARD):
        for name in read_ranks(folder, save.chunks, save.header, save.read_rank):
            save.spoiled.update(chunk.name for chunk in save.chunks[name])
        save.join()
    limits.check_views(save.header.tensors, save.stored)
    return save.header


FORMAT = Format("the metadata of a distributed checkpoint", (), SIGNATURE.match, read_file, is_pickled=True)


class _TorchSave:
    """Gathers the chunks of each tensor from the files of all ranks."""

    def __init__(self, folder: Neighbourhood, file: OpenFile, ranks: int) -> None:
        self.folder, self.header, self.names = folder, Header(), Names()
        self.stored = 0  # bytes in the ranks' files
        self.nowhere = FilePart.whole(file).extent()
        self.budget = Budget(min(max(ranks, 1), limits.MAX_METADATA_SCALE))
        self.wholes: dict[str, Tensor] = {}  # as the metadata describes them
        self.chunks: dict[str, list[_StoredChunk]] = defaultdict(list)  # by their files
        self.pieces: dict[str, dict[tuple[int, ...], pieces.Piece]] = defaultdict(dict)  # by names and offsets
        self.spoiled: set[str] = set()  # tensors of which a flaw has been noted
        self.is_by_rank, self.reader = False, ChunkReader()

    def describe_other_ranks(self, own: str, names: list[str]) -> None:
        self.is_by_rank = True
        others = [name for name in names if OWN_METADATA.fullmatch(name) and name != own]
        for name in sorted(others, key=natural):
            with self.folder.open(name) as file:
                read_metadata(file, self.header, self.budget, self.note)
                self.header.companions.append(file.version)
        ranks = {int(found[1]) for name in (own, *names) if (found := re.match(r"__(\d{1,6})[._]", name))}
        expected = (f"__{rank}.metadata" for rank in range(max(ranks, default=0) + 1))
        if lost := [name for name in expected if name not in (own, *others)]:
            self.header.flaws.append(Flaw(Breach.MISSING_SHARD, f"The save lacks {listed(lost)}"))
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
                offsets, lengths = _size(chunk["offsets"]), _size(chunk["sizes"])
                if not len(offsets) == len(lengths) == len(self.wholes[name].shape):
                    raise ValueError
                shapes[name, offsets] = lengths
        for key, entry in metadata["storage_data"].items():
            index, place = fields(key.value if type(key) is Key else None), fields(entry)
            name, offsets = index["fqn"], () if index.get("offset") is None else _size(index["offset"])
            if type(name) is not str or type(place["relative_path"]) is not str:
                raise TypeError
            if place.get("transform_descriptors"):
                raise ReadError("its chunks are compressed or encrypted, which tensorcheck does not undo")
            start, size = sizes([place["offset"], place["length"]])
            self.chunks[place["relative_path"]].append(
                _StoredChunk(name, offsets, shapes.pop((name, offsets)), start, size)
            )
        if any(shape is None or 0 not in shape for shape in shapes.values()):
            raise ValueError

    def read_rank(self, name: str, file: OpenFile) -> None:
        chunks = sorted(self.chunks[name], key=lambda chunk: chunk.start)
        whole, last = FilePart.whole(file), chunks[-1]
        self.stored += file.size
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

    def _read_safetensors(self, name: str, part: FilePart, start: bytes, chunks: list[_StoredChunk]) -> None:
        """Takes the chunks of `SerializationFormat.SAFETENSORS`, which are in one such file after the other objects."""
        inner = safetensors.read_file(part, start, self.folder)
        self.header.flaws += found_in(name, inner.flaws)
        for tensor in inner.tensors:
            tensor.extents = (tensor.extents[0]._replace(offset=part.offset + tensor.extents[0].offset),)
        tensors = {tensor.name: [tensor] for tensor in inner.tensors}
        for chunk in chunks:
            if chunk.start == part.offset and (chunk.name in tensors or not inner.flaws):
                self._take(name, chunk, Header(tensors.get(chunk.name, [])))
            elif chunk.start == part.offset:
                self.spoiled.add(chunk.name)

    def _take(self, file: str, chunk: _StoredChunk, inner: Header) -> None:
        header = self.header
        header.flaws += (flaw._replace(tensor=flaw.tensor or chunk.name) for flaw in found_in(file, inner.flaws))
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
            flaw = Flaw(Breach.MISSING_SHARD, f"{problem}, so a rank is lost", gapped[0])
            self.header.flaws.append(flaw if self.is_by_rank else damage(problem, gapped[0]))
        elif not self.wholes and not self.chunks:
            self.header.flaws.append(Flaw(Breach.NO_TENSORS, "The save is well formed, but holds nothing"))


def _size(node: Any) -> tuple[int, ...]:
    """Gives the numbers of a `torch.Size`."""
    return sizes(node.arguments[0] if isinstance(node, StandIn) and node.arguments else node)


def _fits(tensor: Tensor, shape: tuple[int, ...]) -> bool:
    """Whether a chunk has the described shape, but for axes of length 1, which Megatron adds for the layer."""
    has_same_axes = [n for n in tensor.shape if n != 1] == [n for n in shape if n != 1]
    return tensor.shape == shape or (has_same_axes and tensor.is_dense)
