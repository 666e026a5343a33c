"""Paddle's distributed saves, whose `N.metadata` says which piece of each tensor lies in the pickle `RANK_N.distcp`."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tensorcheck.formats import impostors, pieces, pytorch
from tensorcheck.formats.base import Claim, Format, Header, Neighbourhood, OpenFile, damage
from tensorcheck.formats.distributed import NO_METADATA, found_in, read_metadata, read_ranks
from tensorcheck.formats.limits import Budget
from tensorcheck.formats.pickles.standins import Key, fields
from tensorcheck.formats.pickles.views import sizes
from tensorcheck.words import listed

SIGNATURE = re.compile(rb"(?s)\x80.{2,12}paddle\.distributed\.[\w.]{0,60}metadata.{1,4}Metadata")


def claim(folder: Neighbourhood, names: Sequence[str]) -> Claim:
    """Claims the last of the saves in a folder, which is the one that Paddle loads."""
    number = max(int(name.partition(".")[0].rpartition("_")[2]) for name in names)
    entry = f"{number}.metadata"
    return Claim(FORMAT, entry) if folder.has(entry) else Claim(FORMAT, None, flaws=(NO_METADATA,))


def read_file(file: OpenFile, start: bytes, folder: Neighbourhood) -> Header:
    if not FORMAT.recognises(start):
        return impostors.header_of(FORMAT.name, start)
    save = _PaddleSave(folder)
    header = save.header
    if not read_metadata(file, header, Budget(), save.note):
        return header
    read_ranks(folder, save.places, header, save.read_rank)
    joined = [pieces.join(name, save.shapes[name], own) for name, own in save.pieces.items()]
    header.tensors[:0] = joined
    gapped = [tensor.name for tensor in joined if not tensor.is_readable]
    if gapped and not header.flaws and not any(skipped.has_numbers for skipped in header.skipped):
        header.flaws.append(damage(f"The pieces do not cover {listed(gapped)}", gapped[0]))
    return header


FORMAT = Format("the metadata of a distributed save of Paddle's", (), SIGNATURE.match, read_file, is_pickled=True)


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
        header.flaws += found_in(name, own.flaws)
        header.skipped += own.skipped
        for tensor in own.tensors:
            offsets = places.get(tensor.name)
            if offsets is None or len(offsets) != len(tensor.shape):
                header.tensors.append(replace(tensor, name=f"{tensor.name}#{name}"))
            else:
                self.pieces[tensor.name].append(pieces.Piece(offsets, tensor))
        if (lost := sorted(places.keys() - {tensor.name for tensor in own.tensors})) and not own.flaws:
            header.flaws.append(damage(f"{name} lacks {listed(lost)}, which the metadata places there", lost[0]))
