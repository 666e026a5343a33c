"""NumPy's .npz format: a zip archive of .npy files, each plain or deflated."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import BinaryIO, cast
from zipfile import ZipFile

from tensorcheck.formats import archives, npy
from tensorcheck.formats.base import Data, Header, Names, Neighbourhood, OpenFile, Skipped, damage
from tensorcheck.formats.limits import Budget
from tensorcheck.formats.parts import FilePart, for_each
from tensorcheck.records import Breach, Flaw
from tensorcheck.records.tensors import Tensor
from tensorcheck.words import counted

HEAD_BYTES = 256  # of a member, which hold the header of most arrays
MIN_BINARY_BYTES = 4096  # of a member that is neither an array nor text, from which it is taken to hold weights


def read_file(file: OpenFile, start: bytes, folder: Neighbourhood) -> Header:
    header, whole = Header(), FilePart.whole(file)
    entries = archives.entries(whole, header)
    if entries is None:
        return Header(flaws=[archives.cut_short(whole)])
    texts, budget = for_each(file, _header_text, entries), Budget()
    for entry, text in zip(entries, texts, strict=True):
        name, member = entry.name.removesuffix(".npy"), entry.member(text[:HEAD_BYTES])
        if text.startswith(npy.MAGIC):
            on_objects = partial(npy.add_objects, header, budget, name, name, entry)
            stop = npy.add_array(header, name, text, member, 0, entry.size, on_objects)
            if stop < entry.size and not header.flaws:
                reason = f"{name}: {counted(entry.size - stop, 'byte')} after its array, which numpy.load leaves out"
                header.skipped.append(Skipped(reason, has_numbers=True))
        elif name != entry.name:
            header.flaws.append(damage("It does not begin as an array does", name))
        else:
            is_binary = entry.size >= MIN_BINARY_BYTES and b"\0" in text
            header.skipped.append(Skipped(f"{name}: it is not an array", has_numbers=is_binary))
        if not header.tensors or header.tensors[-1].extents[0].source is not member:  # so no read will check it
            header.flaws += entry.check()
    if not (header.tensors or header.flaws or header.skipped):
        header.flaws.append(Flaw(Breach.NO_TENSORS, "The archive is well formed, but holds no arrays"))
    Names().tell_apart(header.tensors)
    return header


def _header_text(entry: archives.ZipMember) -> bytes:
    """Gives enough of a member to hold its array's header. Version 1 states that length after the magic and version."""
    head = entry.start(HEAD_BYTES)
    is_enough = head.startswith(npy.MAGIC + b"\1") and 10 + int.from_bytes(head[8:10], "little") <= len(head)
    return head if is_enough else entry.start(npy.MAX_HEADER_BYTES)


def write(out: BinaryIO, tensors: Sequence[Tensor], data: Data, metadata: Mapping[str, str]) -> None:
    with ZipFile(out, "w") as archive:
        for tensor in tensors:
            with archive.open(f"{tensor.name}.npy", "w", force_zip64=True) as member:
                npy.write(cast(BinaryIO, member), [tensor], data, metadata)
