"""NumPy's .npz format: a zip archive of .npy files, each plain or deflated."""

from binascii import crc32
from collections.abc import Mapping, Sequence
from typing import BinaryIO, cast

from tensorcheck.formats import npy
from tensorcheck.formats.base import Data, Format, Header, OpenFile, Skipped
from tensorcheck.records import Flaw
from tensorcheck.records.tensors import Tensor

NAME_LENGTH, NAME = slice(26, 28), 30  # in the header of an archive's first member


def recognises(start: bytes) -> bool:
    name = start[NAME : NAME + int.from_bytes(start[NAME_LENGTH], "little")]
    return start.startswith(b"PK\x03\x04") and name.endswith(b".npy")


def read_file(file: OpenFile, start: bytes) -> Header:
    from tensorcheck.formats import archives

    header = Header()
    for name, member, text in archives.members(file, header, npy.MAX_HEADER_BYTES):
        tensors = len(header.tensors)
        if text.startswith(npy.MAGIC):
            npy.add_array(header, name.removesuffix(".npy"), text, member, 0, member.size)
        elif name.endswith(".npy"):
            header.flaws.append(archives.damage("It does not begin as an array does", name.removesuffix(".npy")))
        else:
            header.skipped.append(Skipped(f"{name}: it is not an array"))
        if len(header.tensors) == tensors and len(text) == member.size and crc32(text) != member.crc:
            header.flaws.append(Flaw("checksum-mismatch", f"{name} does not have the CRC-32 that was saved with it"))
    if not (header.tensors or header.flaws or header.skipped):
        header.flaws.append(Flaw("no-tensors", "The archive is well formed, but holds no arrays"))
    return header


def write(out: BinaryIO, tensors: Sequence[Tensor], data: Data, metadata: Mapping[str, str]) -> None:
    from zipfile import ZipFile

    with ZipFile(out, "w") as archive:
        for tensor in tensors:
            with archive.open(f"{tensor.name}.npy", "w", force_zip64=True) as member:
                npy.write(cast(BinaryIO, member), [tensor], data, metadata)


FORMAT = Format("a .npz file", (".npz",), recognises, read_file, write)
