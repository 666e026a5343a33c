"""Looks at the first members of an archive or a compressed file, to tell whether it holds weights."""

import bz2
import gzip
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from itertools import islice
from typing import IO

from tensorcheck.errors import LimitError
from tensorcheck.formats import foreign, npy, registry
from tensorcheck.formats.base import OpenFile
from tensorcheck.formats.parts import FilePart

MAX_MEMBERS = 100
MAX_INFLATED_BYTES = 16 << 20  # of a compressed tar archive, whose members can only be reached in turn
DAMAGE = tarfile.TarError, zipfile.BadZipFile, lzma.LZMAError, zlib.error, OSError, EOFError, ValueError, RuntimeError


def holds_weights(file: OpenFile) -> bool:
    """Whether an archive's first members hold weights. What is damaged, or past the budget, counts as none."""
    try:
        return any(_is_weights(name, start) for name, start in islice(_members(file), MAX_MEMBERS))
    except (*DAMAGE, LimitError):
        return False


def _is_weights(name: str, start: bytes) -> bool:
    """Whether a member holds weights. Plain arrays and pickles count as data, unless their keys say otherwise."""
    found = registry.format_of(start)
    if found in (npy.FORMAT, registry.NPZ, registry.PICKLE):
        return foreign.names_weights(name.encode() + b" " + start)
    return bool(found or registry.is_safetensors_name(name) or foreign.kind_of(start, name) in foreign.OF_WEIGHTS)


def _members(file: OpenFile) -> Iterator[tuple[str, bytes]]:
    """Gives the name and the first bytes of each. A compressed file that is no archive is its own one member."""
    stream, magic = FilePart.whole(file).stream(), bytes(file.read(0, 2))
    if magic == b"PK":
        archive = zipfile.ZipFile(stream)
        for info in archive.infolist():
            yield info.filename, b"" if foreign.is_spared(info.filename) else _start(archive.open(info))
        return
    inflate = {b"\x1f\x8b": gzip.open, b"BZ": bz2.open, b"\xfd7": lzma.open}.get(magic)
    plain: IO[bytes] = inflate(stream) if inflate else stream  # type: ignore[operator]
    yield "", _start(plain)
    plain.seek(0)
    with tarfile.open(fileobj=plain, mode="r:") as members:
        for member in members:
            yield member.name, _start(members.extractfile(member)) if member.isfile() else b""
            if inflate and member.offset_data + member.size > MAX_INFLATED_BYTES:
                return


def _start(stream: IO[bytes] | None) -> bytes:
    return stream.read(registry.SNIFF_BYTES) if stream else b""
