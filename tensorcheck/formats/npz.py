"""NumPy's .npz format: a zip archive of .npy files, each plain or deflated."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import BinaryIO, cast

from tensorcheck.formats import npy
from tensorcheck.formats.base import Data, Folder, Format, Header, Names, OpenFile, Skipped, damage, first_member
from tensorcheck.records import Flaw
from tensorcheck.records.tensors import Tensor

HEAD_BYTES = 256  # of a member, which hold the header of most arrays


def recognises(start: bytes) -> bool:
    return first_member(start).endswith(b".npy")


def read_file(file: OpenFile, start: bytes, folder: Folder) -> Header:
    from tensorcheck.formats import archives
    from tensorcheck.formats.npy_objects import Objects
    from tensorcheck.formats.parts import Part, for_each

    header, whole = Header(), Part.whole(file)
    if (entries := archives.entries(whole, header)) is None:
        return Header(flaws=[archives.cut_short(whole)])
    texts, objects = for_each(file, lambda entry: _with_the_header(entry.start), entries), Objects(header)
    for entry, text in zip(entries, texts, strict=True):
        name, member = entry.name.removesuffix(".npy"), entry.member(text[:HEAD_BYTES])
        if text.startswith(npy.MAGIC):
            npy.add_array(header, name, text, member, 0, entry.size, partial(objects.add, name, name, entry))
        elif name != entry.name:
            header.flaws.append(damage("It does not begin as an array does", name))
        else:
            header.skipped.append(Skipped(f"{name}: it is not an array"))
        if not header.tensors or header.tensors[-1].extents[0].source is not member:  # so no read will check it
            header.flaws += entry.check()
    if not (header.tensors or header.flaws or header.skipped):
        header.flaws.append(Flaw("no-tensors", "The archive is well formed, but holds no arrays"))
    Names().tell_apart(header.tensors)
    return header


def _with_the_header(first_bytes: Callable[[int], bytes]) -> bytes:
    """Version 1 gives its header's length in two bytes, after the magic and the version."""
    head = first_bytes(HEAD_BYTES)
    is_enough = head.startswith(npy.MAGIC + b"\1") and 10 + int.from_bytes(head[8:10], "little") <= len(head)
    return head if is_enough else first_bytes(npy.MAX_HEADER_BYTES)


def write(out: BinaryIO, tensors: Sequence[Tensor], data: Data, metadata: Mapping[str, str]) -> None:
    from zipfile import ZipFile

    with ZipFile(out, "w") as archive:
        for tensor in tensors:
            with archive.open(f"{tensor.name}.npy", "w", force_zip64=True) as member:
                npy.write(cast(BinaryIO, member), [tensor], data, metadata)


FORMAT = Format("a .npz file", (".npz",), recognises, read_file, write)
