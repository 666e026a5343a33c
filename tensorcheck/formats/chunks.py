"""Reads the chunks of a distributed save, of which there may be 100,000. Each is a small PyTorch archive.

Chunks of one shape differ only in their values, the CRC of those, and an id. So the first is parsed, and the bytes
around the values of the others are compared with its own, which is twenty times as quick.
"""

import re
from dataclasses import replace
from typing import NamedTuple

from zlib_ng import zlib_ng

from tensorcheck.formats import pytorch
from tensorcheck.formats.base import Header
from tensorcheck.formats.parts import FilePart
from tensorcheck.records.tensors import Member, Tensor

MAX_FRAME_BYTES = 8 << 10
ID = re.compile(rb"\d{40}|\Z")  # the member `.data/serialization_id`, which older files lack


class ChunkReader:
    def __init__(self) -> None:
        self.frames: dict[object, _Frame] = {}

    def read(self, part: FilePart, name: str, shape: tuple[int, ...] | None) -> Header:
        """Gives the header of one chunk. `shape` is None for an object that is no tensor."""
        if (frame := self.frames.get((part.size, shape))) and (tensor := frame.tensor_in(part, name)):
            return Header([tensor])
        header, _ = pytorch.read_part(part, name)
        is_sound = shape is not None and len(header.tensors) == 1 and not header.flaws and not header.skipped
        if is_sound and (frame := _Frame.around(header.tensors[0], part)):
            self.frames[part.size, shape] = frame
        return header


class _Frame(NamedTuple):
    """The bytes before and after the values of a sound chunk, and the places in the latter that vary."""

    tensor: Tensor
    before: bytes
    after: bytes
    crc: slice
    id: slice

    @classmethod
    def around(cls, tensor: Tensor, part: FilePart) -> "_Frame | None":
        member = tensor.extents[0].source
        if not isinstance(member, Member) or not member.is_plain or part.size - member.size > MAX_FRAME_BYTES:
            return None
        start, crc = member.offset - part.offset, _spelled(member.crc or 0)
        before, after = bytes(part.read(0, start)), bytes(part.read(start + member.size, MAX_FRAME_BYTES))
        found = ID.search(after)
        if not found or after.count(crc) != 2:  # it follows the values, and is in the directory
            return None
        place = after.index(crc)
        return cls(tensor, before, after, slice(place, place + len(crc)), slice(*found.span()))

    def tensor_in(self, part: FilePart, name: str) -> Tensor | None:
        """Gives the tensor of another chunk, or None unless that has the same bytes around its values."""
        after = bytes(part.read(part.size - len(self.after), len(self.after)))
        own_id, other_id = self.after[self.id], after[self.id]
        expected = self.after.replace(self.after[self.crc], after[self.crc])
        if own_id:
            own_crc, other_crc = (_spelled(zlib_ng.crc32(text)) for text in (own_id, other_id))
            expected = expected.replace(own_id, other_id).replace(own_crc, other_crc)
        if after != expected or part.read(0, len(self.before)) != self.before:
            return None
        size, crc = part.size - len(self.before) - len(after), int.from_bytes(after[self.crc], "little")
        member = part.part(len(self.before), size).member(size, None, crc)
        return replace(self.tensor, name=name, extents=(self.tensor.extents[0]._replace(source=member),))


def _spelled(crc: int) -> bytes:
    return crc.to_bytes(4, "little")
